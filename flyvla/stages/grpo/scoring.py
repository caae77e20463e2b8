"""Builds a recipe's reward functions, and calls them with trl's signature."""

import asyncio
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import TrainerState

from flyvla.actions import ACTIONS
from flyvla.datamodules.dataset import FrameReference
from flyvla.datamodules.reasoning.ground_truth import build_ground_truth_rationale
from flyvla.datamodules.reasoning.labels import compute_expert_actions
from flyvla.errors import UserError, require
from flyvla.head import IGNORE_INDEX
from flyvla.policy.model import Policy
from flyvla.replies import format_completion, parse_completion
from flyvla.runtime.decoding import TRUNCATION_MARKER
from flyvla.stages.grpo.rewards import BUILT_IN, GroundingReward
from flyvla.stages.reward_spec import RewardSpec, wrap_reward_errors
from flyvla.waypoints import WaypointConfig

MetricValues = dict[str, list[float]]


@dataclass(frozen=True)
class RewardFunction:
    """A weighted reward function whose results are checked."""

    name: str
    function: Callable[..., Any]
    weight: float

    @staticmethod
    def from_spec(spec: RewardSpec) -> "RewardFunction":
        """Build the reward of `spec`. Its arguments go to a class or a factory, which returns the function."""
        location = f"rewards.{spec.name}: {spec.path}"
        # trl passes every column by name, so a reward function is recognized by its `**kwargs`.
        parameters = inspect.signature(spec.function).parameters.values()
        takes_columns = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        if takes_columns and not inspect.isclass(spec.function):
            require(not spec.arguments, f"{location} takes no settings but `weight`, got {list(spec.arguments)}.")
            return RewardFunction(spec.name, spec.function, spec.weight)
        try:
            return RewardFunction(spec.name, spec.function(**spec.arguments), spec.weight)
        except (TypeError, ValueError, UserError) as error:
            raise UserError(f"{location} does not make a reward from {spec.arguments}: {error}") from error

    def __call__(self, columns: Mapping[str, Any]) -> list[float]:
        """Return a score for each row of `columns`, or NaN where the function returns None."""
        with wrap_reward_errors(self.name):
            result = self.function(**columns)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
            scores = [None if score is None else float(score) for score in result]
        expected_count = len(columns["completions"])
        require(
            len(scores) == expected_count,
            f'The reward "{self.name}" returned {len(scores)} scores for {expected_count} completions.',
        )
        require(
            all(score is None or math.isfinite(score) for score in scores),
            f'The reward "{self.name}" returned a score that is not finite. To skip a completion, return None.',
        )
        return [math.nan if score is None else score for score in scores]


class RewardEvaluator:
    """Scores the completions of `policy` with the rewards in `sections`. `thinking` says if they have a rationale."""

    def __init__(self, sections: Mapping[str, Any], policy: Policy, thinking: bool) -> None:
        self.rewards = list(map(RewardFunction.from_spec, RewardSpec.parse_sections(sections, BUILT_IN)))
        functions = [reward.function for reward in self.rewards]
        self.rerankers = [
            function.reranker for function in functions if isinstance(function, GroundingReward) and function.reranker
        ]
        self.preprocessor = policy.preprocessor
        self.waypoints = policy.config.waypoints
        self.thinking = thinking
        self.trainer_state = TrainerState()

    def compute_rewards(
        self, frames: Sequence[FrameReference], completion_ids: Tensor
    ) -> tuple[Float[Tensor, "groups completions"], MetricValues]:
        """Return the weighted sum of the rewards, which is NaN where none applies, and the values to log.

        `completion_ids` has an equal number of consecutive rows for each of `frames`.
        """
        id_lists = [[token_id for token_id in row if token_id != IGNORE_INDEX] for row in completion_ids.tolist()]
        metric_values: MetricValues = defaultdict(list)
        columns = self._build_columns(frames, id_lists, metric_values)
        scores = torch.tensor([reward(columns) for reward in self.rewards])
        total = (scores * torch.tensor([reward.weight for reward in self.rewards])[:, None]).nansum(0)
        total[scores.isnan().all(0)] = torch.nan
        scores_by_name = {f"reward/{reward.name}": row for reward, row in zip(self.rewards, scores, strict=True)}
        for name, row in {"reward": total, **scores_by_name}.items():
            metric_values[name] += row[~row.isnan()].tolist()
        metric_values["reply_tokens"] += map(len, id_lists)
        return total.view(len(frames), -1).to(completion_ids.device), metric_values

    def check_rewards(self, frame: FrameReference) -> None:
        """Score the expert's completion for `frame`, so that a broken reward function fails before training."""
        assert frame.label
        text = format_completion(frame.label.rationale, frame.label.action)
        self.compute_rewards([frame], torch.tensor([self.preprocessor.tokenize_completion(text)]))

    def _build_columns(
        self, frames: Sequence[FrameReference], id_lists: list[list[int]], metric_values: MetricValues
    ) -> dict[str, Any]:
        texts = list(map(self._decode_completion, id_lists))
        group_size = len(id_lists) // len(frames)
        rows = [row for frame in frames for row in [_build_row(frame, self.waypoints)] * group_size]
        return {
            **{key: [row[key] for row in rows] for key in rows[0]},
            "completions": [[{"role": "assistant", "content": text}] for text in texts],
            "completion_ids": id_lists,
            "reply": [parse_completion(text, self.thinking, ACTIONS) for text in texts],
            "trainer_state": self.trainer_state,
            "log_metric": lambda name, value: metric_values[name].append(float(value)),
            # trl adds these to its table of completions, which flyvla does not keep.
            "log_extra": lambda column, values: None,
        }

    def _decode_completion(self, token_ids: list[int]) -> str:
        decode = self.preprocessor.tokenizer.decode
        if token_ids[-1:] == self.preprocessor.answer_end_ids:
            return decode(token_ids[:-1]).strip()
        return decode(token_ids).strip() + TRUNCATION_MARKER


def _build_row(frame: FrameReference, waypoints: WaypointConfig) -> dict[str, Any]:
    episode = frame.episode
    label = frame.label
    assert label and episode.frames
    step = episode.frames.steps[frame.frame]
    pose = episode.frames.poses[frame.frame]
    (original_action,) = compute_expert_actions(episode, step[None], pose[None], waypoints, relabel=0)
    return {
        "prompts": [{"role": "user", "content": episode.instruction}],
        "instruction": episode.instruction,
        "image": frame.load_image(),
        "episode": episode,
        "frame": frame.frame,
        "action": label.action,
        "original_action": ACTIONS[original_action],
        "rationale": label.rationale,
        "truth": build_ground_truth_rationale(episode, step, pose, label.action) if episode.route else None,
    }
