"""Open-loop evaluation: compare the policy's plans with the expert's at each recorded frame. It needs no world."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from flyvla.actions import ACTIONS, NO_ACTION, label_first_actions
from flyvla.config.evaluation import EvalConfig
from flyvla.console import track_progress
from flyvla.datamodules.reasoning.labels import compute_expert_actions
from flyvla.episode import Episode, Frames
from flyvla.errors import UserError
from flyvla.evaluation.dead_reckoning import integrate_plans
from flyvla.evaluation.metrics import (
    build_summary,
    estimate_mean,
    score_actions,
    summarize_by_scene,
    summarize_completions,
)
from flyvla.evaluation.reporting.sprite_sheet import (
    MAX_FRAME_COUNT,
    SpriteSheet,
    pack_sprite_sheet,
    select_frame_indices,
)
from flyvla.evaluation.result_cache import EpisodeResultCache
from flyvla.evaluation.rollout import derive_noise_seed
from flyvla.geometry import Array
from flyvla.replies import Reply
from flyvla.runtime.pilot import Pilot
from flyvla.runtime.reasoning import LANGUAGE_HEAD, WAYPOINT_HEAD
from flyvla.uav_flow_metrics import UAV_FLOW, compute_ndtw
from flyvla.waypoints import STOP_THRESHOLD, Plan, WaypointConfig, expert_plans


@dataclass(frozen=True)
class OpenLoopPrediction:
    """The policy's outputs on one recorded episode, as the result cache stores them."""

    sprite_sheet: SpriteSheet
    predicted: Plan  # stacked over the frames
    completions: list[Reply]  # one per frame, if the policy reasons


@dataclass(frozen=True)
class OpenLoopEpisodeResult(OpenLoopPrediction):
    """A prediction, with its episode and the expert's plan at each frame."""

    episode: Episode
    expected: Plan

    @property
    def displacement_errors(self) -> Array:
        """[frames, horizon]: the distance between each predicted waypoint and the expert's, in meters."""
        return np.linalg.norm((self.predicted.waypoints - self.expected.waypoints)[..., :3], axis=-1)

    @property
    def ade(self) -> float:
        """The average displacement error, in meters."""
        return float(self.displacement_errors.mean())

    @property
    def stop_accuracy(self) -> float:
        """The percentage of waypoints whose stop decision equals the expert's."""
        return 100 * float(np.mean((self.predicted.stop > STOP_THRESHOLD) == (self.expected.stop > STOP_THRESHOLD)))


@dataclass(frozen=True)
class OpenLoopResult:
    """A split's entry in metrics.json, and the results that it summarizes."""

    metrics: dict[str, Any]
    episode_results: list[OpenLoopEpisodeResult]
    error_curves: dict[str, Array]  # the mean error at each waypoint index, for the policy and for each control


def predict_open_loop(
    pilot: Pilot, split: str, episodes: Sequence[Episode], config: EvalConfig, result_cache: EpisodeResultCache
) -> list[OpenLoopEpisodeResult]:
    """Run `pilot` on every recorded frame of the `episodes` of `split`, with the seed and batch size of `config`.

    Predictions that are already in `result_cache` are not repeated. A dual head runs as its waypoint head,
    whose plans also carry the completions that the language head is scored on.
    """
    if pilot.reasoning:
        pilot = pilot.flown_by(WAYPOINT_HEAD)

    def compute_predictions(pending_episodes: list[Episode]) -> Iterator[OpenLoopPrediction]:
        batch_starts = range(0, len(pending_episodes), config.batch_size)
        for batch_start in track_progress(batch_starts, f"Evaluating {split} in open loop"):
            batch = pending_episodes[batch_start : batch_start + config.batch_size]
            yield from _predict_batch(pilot, batch, config.seed)

    predictions = result_cache.load_or_compute(
        pilot=pilot,
        episodes=episodes,
        get_cache_key=lambda episode: (config.seed, MAX_FRAME_COUNT, _get_frames(episode).fingerprint),
        result_type=OpenLoopPrediction,
        compute_results=compute_predictions,
    )
    results = []
    for episode, prediction in zip(episodes, predictions, strict=True):
        frames = _get_frames(episode)
        expected = expert_plans(episode, frames.steps, frames.poses, pilot.waypoints)
        results.append(OpenLoopEpisodeResult(**vars(prediction), episode=episode, expected=expected))
    return results


def evaluate_open_loop(
    pilot: Pilot, results: list[OpenLoopEpisodeResult], protocol: str | None = None
) -> OpenLoopResult:
    """Score the `results` of `predict_open_loop` for the active head of `pilot`, and two constant controls.

    If `protocol` is "uav_flow", the metrics include the nDTW of the integrated plans.
    """
    if pilot.reasoning and pilot.head == LANGUAGE_HEAD:
        build_plan = partial(pilot.reasoning.build_language_plan, horizon=pilot.waypoints.horizon)
        results = [
            replace(result, predicted=_stack_plans(list(map(build_plan, result.completions)))) for result in results
        ]
    # The straight control moves horizontally ahead by the expert's mean distance, and never stops.
    expert_distances = [np.linalg.norm(result.expected.waypoints[..., :3], axis=-1) for result in results]
    mean_distances = np.concatenate(expert_distances).mean(axis=0)
    straight = Plan(waypoints=mean_distances[:, None] * np.array([1.0, 0, 0, 0]), stop=np.zeros_like(mean_distances))
    stationary = Plan(waypoints=np.zeros_like(straight.waypoints), stop=straight.stop)
    summarize = partial(_summarize_results, config=pilot.waypoints, protocol=protocol)

    metrics, policy_curve = summarize(results)
    metrics["by_scene"] = summarize_by_scene(
        [(result.episode, result) for result in results], lambda scene_results: summarize(scene_results)[0]
    )
    controls = {}
    curves = {"policy": policy_curve}
    for name, constant_plan in {"straight": straight, "stationary": stationary}.items():
        controls[name], curves[name] = summarize([replace(result, predicted=constant_plan) for result in results])
    if pilot.reasoning:
        completions = [completion for result in results for completion in result.completions]
        metrics["replies"] = summarize_completions(completions)
        metrics["actions"] = _compute_action_metrics(pilot, results, pilot.reasoning.relabel)
    return OpenLoopResult(metrics={**metrics, "controls": controls}, episode_results=results, error_curves=curves)


def _predict_batch(pilot: Pilot, episodes: Sequence[Episode], seed: int) -> list[OpenLoopPrediction]:
    episode_frames = [_get_frames(episode) for episode in episodes]
    missions = pilot.start_all(
        [episode.instruction for episode in episodes], [derive_noise_seed(seed, episode) for episode in episodes]
    )
    image_streams = [
        _prefetch_images(map(partial(pilot.preprocess, camera=episode.frame_camera), episode.pictures()))
        for episode in episodes
    ]
    # Retain only the frames that the report animates, so that memory does not grow with the episode length.
    animated_indices = [set(select_frame_indices(len(frames))) for frames in episode_frames]
    animated_images: list[dict[int, Array]] = [{} for _ in episodes]
    # The pose history follows the reference path, even where a frame was captured at a perturbed pose.
    path_segments = [
        np.split(episode.poses, frames.steps + 1) for episode, frames in zip(episodes, episode_frames, strict=True)
    ]
    episode_plans: list[list[Plan]] = [[] for _ in episodes]
    for frame_index in range(max(map(len, episode_frames))):
        rows = [row for row, frames in enumerate(episode_frames) if frame_index < len(frames)]
        images = [next(image_streams[row]) for row in rows]
        step_plans = pilot.step_all(
            missions=[missions[row] for row in rows],
            images=images,
            poses=np.array([episode_frames[row].poses[frame_index] for row in rows]),
            flown=[path_segments[row][frame_index] for row in rows],
        )
        for row, image, plan in zip(rows, images, step_plans, strict=True):
            episode_plans[row].append(plan)
            if frame_index in animated_indices[row]:
                animated_images[row][frame_index] = image
    return [
        OpenLoopPrediction(
            sprite_sheet=pack_sprite_sheet(list(images_by_index.values()), frames.poses[list(images_by_index)]),
            predicted=_stack_plans(plans),
            completions=[plan.reply for plan in plans if plan.reply],
        )
        for frames, images_by_index, plans in zip(episode_frames, animated_images, episode_plans, strict=True)
    ]


def _prefetch_images(images: Iterator[Array]) -> Iterator[Array]:
    """Decode `images` in blocks, so that a batch of short episodes does not keep all of its files open."""
    while block := list(islice(images, MAX_FRAME_COUNT)):
        yield from block


def _get_frames(episode: Episode) -> Frames:
    if not episode.frames:
        raise UserError(f"Episode {episode.id} has neither frames nor a world. Evaluation needs one of them.")
    return episode.frames


def _stack_plans(plans: Sequence[Plan]) -> Plan:
    return Plan(waypoints=np.stack([plan.waypoints for plan in plans]), stop=np.stack([plan.stop for plan in plans]))


def _compute_action_metrics(pilot: Pilot, results: Sequence[OpenLoopEpisodeResult], relabel: int) -> dict[str, Any]:
    """Score the language head by the action in its completion, and the waypoint head by its discretized waypoints."""
    parsed_actions = np.array(
        [
            ACTIONS.index(completion.action) if completion.action else NO_ACTION
            for result in results
            for completion in result.completions
        ]
    )
    scores = {}
    for label_set, window in {"original": 0, "relabelled": relabel}.items():
        expected = []
        waypoint_actions = []
        for result in results:
            frames = _get_frames(result.episode)
            expected += compute_expert_actions(
                result.episode, frames.steps, frames.poses, waypoints=pilot.waypoints, relabel=window
            ).tolist()
            waypoint_actions += label_first_actions(result.predicted, window, pilot.waypoints.action_scale).tolist()
        if pilot.head == LANGUAGE_HEAD:
            predicted = parsed_actions
        else:
            predicted = np.where(parsed_actions == NO_ACTION, NO_ACTION, waypoint_actions)
        scores[label_set] = score_actions(predicted, np.array(expected))
    return scores


def _summarize_results(
    results: Sequence[OpenLoopEpisodeResult], config: WaypointConfig, protocol: str | None
) -> tuple[dict[str, Any], Array]:
    """Return the metrics and the error curve. Each episode is one sample, because its frames are not independent."""
    errors = np.array([result.displacement_errors.mean(axis=0) for result in results])
    estimates = {
        "ade": estimate_mean(errors.mean(axis=1)),
        "fde": estimate_mean(errors[:, -1]),
        "stop_accuracy": estimate_mean([result.stop_accuracy for result in results]),
    }
    if protocol == UAV_FLOW:
        ndtws = [
            compute_ndtw(result.episode, integrate_plans(result.episode, result.predicted, config))
            for result in results
        ]
        if percentages := [100 * ndtw for ndtw in ndtws if ndtw is not None]:
            estimates["ndtw"] = estimate_mean(percentages)
    return build_summary(len(results), estimates), errors.mean(axis=0)
