"""The four rewards of FreeFly-Thinking. Each has trl's signature: it takes the columns it needs as keywords."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image
from trl.rewards import get_soft_overlong_punishment

from flyvla.datamodules.reasoning.ground_truth import compute_agreement
from flyvla.errors import require
from flyvla.replies import Reply
from flyvla.stages.grpo.reranker import Reranker


def compute_format_reward(reply: Sequence[Reply], **_: Any) -> list[float]:
    """Return 1 for each well-formed completion in `reply`, and 0 for the others.

    trl's `think_format_reward` is not equivalent: it ignores the action, and always requires <think> tags.
    """
    return [float(completion.action is not None) for completion in reply]


@dataclass
class ActionReward:
    """Rewards the expert's action."""

    relabelled: bool = True  # compare with the relabeled action that SFT trained on, instead of the original one

    def __call__(
        self, reply: Sequence[Reply], action: Sequence[str], original_action: Sequence[str], **_: Any
    ) -> list[float]:
        """Return 1 where `reply` has the expected `action` (`original_action` unless `relabelled`), else 0."""
        expected_actions = action if self.relabelled else original_action
        return [
            float(completion.action == expected) for completion, expected in zip(reply, expected_actions, strict=True)
        ]


class GroundingReward:
    """Rewards a rationale that matches its frame.

    `reranker` names the model that scores it, on images of at most `image_size` squared pixels. If it is None, the
    score is the agreement with the ground-truth rationale.
    """

    def __init__(self, reranker: str | None = None, image_size: int = 512) -> None:
        self.reranker = Reranker(reranker, image_size) if reranker else None

    def __call__(
        self,
        reply: Sequence[Reply],
        image: Sequence[Image],
        instruction: Sequence[str],
        rationale: Sequence[str | None],
        truth: Sequence[str | None],
        **_: Any,
    ) -> Sequence[float | None]:
        """Score `reply` from 0 to 1: against `image` and `instruction` with a reranker, otherwise against `truth`.

        Without a reranker, the scores are None if the data have no `rationale`.
        """
        if self.reranker:
            return self.reranker(image, instruction, [completion.reasoning for completion in reply])
        if not any(rationale):
            return [None] * len(reply)
        # `compute_agreement` extracts facts only from the wording of the ground-truth template.
        require(
            truth == rationale, "these rationales have no ground truth. Name a `reranker`, or set the reward to null."
        )
        return [
            compute_agreement(completion.reasoning or "", str(ground_truth))
            for completion, ground_truth in zip(reply, truth, strict=True)
        ]


@dataclass
class LengthReward:
    """Rewards the ratio of a rationale's word count to the expert's.

    The reward rises linearly to 1 at the ratio `best`, and then falls linearly, through 0 at `limit`, to -1.
    """

    best: float = 1.2
    limit: float = 1.5

    def __post_init__(self) -> None:
        require(0 < self.best < self.limit, f"best ({self.best}) must be above 0 and below limit ({self.limit}).")

    def __call__(self, reply: Sequence[Reply], rationale: Sequence[str | None], **_: Any) -> list[float | None]:
        """Score each completion in `reply` against the expert's `rationale`, or return None where there is none."""
        return [
            self._compute_score(completion, len(reference.split())) if reference else None
            for completion, reference in zip(reply, rationale, strict=True)
        ]

    def _compute_score(self, completion: Reply, reference_length: int) -> float:
        # A completion that is truncated at the token limit has no parsed rationale, but must still be penalized.
        words = (completion.reasoning or completion.text).split()
        best_length = self.best * reference_length
        # The falling segment is trl's overlong penalty (DAPO, equation 13) on words, mapped from [-1, 0] to [-1, 1].
        ramp_length = 2 * (self.limit - self.best) * reference_length
        # trl annotates the lengths as int. Its formula also holds for floats, and rounding would change the reward.
        compute_penalties = get_soft_overlong_punishment(
            max_completion_len=best_length + ramp_length,  # type: ignore[arg-type]
            soft_punish_cache=ramp_length,  # type: ignore[arg-type]
        )
        (penalty,) = compute_penalties([words])
        score = min(len(words) / best_length, 1 + 2 * penalty)
        return score if completion.reasoning else min(score, 0.0)


BUILT_IN = {
    "format": compute_format_reward,
    "action": ActionReward,
    "grounding": GroundingReward,
    "length": LengthReward,
}
