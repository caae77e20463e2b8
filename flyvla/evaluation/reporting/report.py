"""The self-contained report.html of an evaluation. Its maps are SVG in meters, with the y axis flipped to point up."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flyvla.config.evaluation import EvalConfig
from flyvla.episode import Episode
from flyvla.evaluation.closed_loop import ClosedLoopResult, ScoredRollout
from flyvla.evaluation.metrics import METRIC_HEADINGS
from flyvla.evaluation.open_loop import OpenLoopEpisodeResult, OpenLoopResult
from flyvla.evaluation.reporting.formatting import (
    MAX_LISTED_SCENES,
    build_action_rows,
    build_failure_rows,
    build_head_metric_rows,
    build_vqa_rows,
    format_baseline_comparison,
    format_flight_times,
    list_caveats,
)
from flyvla.evaluation.reporting.html import render_page
from flyvla.evaluation.reporting.plots import plot_error_curves, plot_prototypes
from flyvla.evaluation.reporting.sprite_sheet import SpriteSheet, select_frame_indices
from flyvla.evaluation.vqa import VqaPrediction
from flyvla.geometry import Array, to_world
from flyvla.protocols import DEFAULT_PROTOCOL, PROTOCOLS, ScoringProtocol
from flyvla.replies import Reply
from flyvla.vqa import TASKS
from flyvla.waypoints import MotionPrototype
from flyvla.worlds import TopDownMap

SplitResult = ClosedLoopResult | OpenLoopResult

UNPARSEABLE_CAPTION = "unparseable: holds position"
MAP_MARGIN_METERS = 32.0
VQA_EXAMPLES_PER_TASK = 4
MAX_VQA_IMAGE_SIZE = (512, 512)
TEMPLATE_FILTERS = (
    build_action_rows,
    build_failure_rows,
    build_head_metric_rows,
    build_vqa_rows,
    format_baseline_comparison,
    format_flight_times,
    list_caveats,
)


@dataclass(frozen=True)
class EpisodeCard:
    """The animation and the map of one episode."""

    episode: Episode
    outcome: str
    detail: str
    sprite_sheet: SpriteSheet
    paths: list[Array]  # the trajectory in closed loop, or the plan at each frame in open loop
    completions: Sequence[Reply]

    @property
    def captions(self) -> list[list[str]]:
        """The rationale and the action at each animated frame."""
        completions = [self.completions[index] for index in select_frame_indices(len(self.completions))]
        return [
            [completion.reasoning or "", completion.action]
            if completion.action
            else [completion.text, UNPARSEABLE_CAPTION]
            for completion in completions
        ]

    @property
    def view_box(self) -> list[float]:
        """The SVG viewBox of a square that contains the reference path, the goals and `paths`."""
        paths = (self.episode.reference_path, self.episode.goals, *self.paths)
        points = np.vstack([path[:, :2] for path in paths]) * (1, -1)
        lower_corner = points.min(axis=0)
        upper_corner = points.max(axis=0)
        side = (upper_corner - lower_corner).max() + 2 * MAP_MARGIN_METERS
        return np.round([*((lower_corner + upper_corner - side) / 2), side, side], 1).tolist()

    @property
    def markers(self) -> list[list[float]]:
        """The drone's x, y and yaw in degrees at each animated frame."""
        poses = self.sprite_sheet.poses
        return np.column_stack([poses[:, :2], np.degrees(poses[:, 3])]).round(1).tolist()


@dataclass(frozen=True)
class ReportSection:
    """The results of one split. A dual head has one section for each of its heads."""

    split: str
    head: str | None  # None unless the policy has a dual head
    metrics: dict[str, Any]
    cards: list[EpisodeCard]
    maps: dict[str, TopDownMap] = field(default_factory=dict)  # by scene, embedded once for all of its cards
    error_plot: bytes | None = None  # only in open loop

    @property
    def protocol(self) -> ScoringProtocol:
        """The protocol that sets the success radius on the maps."""
        return PROTOCOLS[self.metrics.get("protocol", DEFAULT_PROTOCOL)]


def render_report(
    title: str,
    results: Mapping[tuple[str, str | None], SplitResult],
    config: EvalConfig,
    vqa_predictions: Mapping[str, Sequence[VqaPrediction]],
    prototypes: Sequence[MotionPrototype],
    question_splits: Mapping[str, dict[str, Any]],
    head_metrics: Mapping[str, Mapping[str, dict[str, float]]] | None = None,
) -> str:
    """Return the HTML of report.html.

    Args:
        title: The page heading.
        results: The result of each (split, head). The head is None unless the policy has a dual head.
        config: The evaluation settings. `report_flights` limits the number of episode cards per section.
        vqa_predictions: The VQA predictions by split, from which examples are shown.
        prototypes: The motion prototypes to plot, if any.
        question_splits: The VQA metrics of the splits that have no episodes.
        head_metrics: The metrics that heads report, as {split: {head: {metric name: value}}}.
    """
    sections = [
        _build_section(split, head, result, max_card_count=config.report_flights)
        for (split, head), result in results.items()
    ]
    return render_page(
        "report.html",
        filters=TEMPLATE_FILTERS,
        title=title,
        sections=sections,
        config=config,
        question_splits=question_splits,
        head_metrics=head_metrics or {},
        headings=METRIC_HEADINGS,
        max_listed_scenes=MAX_LISTED_SCENES,
        vqa_examples={split: _select_vqa_examples(predictions) for split, predictions in vqa_predictions.items()},
        prototype_plot=plot_prototypes(prototypes) if prototypes else None,
    )


def _build_section(split: str, head: str | None, result: SplitResult, max_card_count: int) -> ReportSection:
    if isinstance(result, OpenLoopResult):
        worst_results = sorted(result.episode_results, key=lambda episode_result: -episode_result.ade)[:max_card_count]
        return ReportSection(
            split=split,
            head=head,
            metrics=result.metrics,
            cards=list(map(_build_open_loop_card, worst_results)),
            error_plot=plot_error_curves(result.error_curves),
        )
    failures_first = sorted(result.rollouts, key=lambda rollout: rollout.score.success)
    rollouts = sorted(failures_first[:max_card_count], key=lambda rollout: rollout.episode.id)
    worlds = {rollout.episode.scene: rollout.world for rollout in rollouts}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        maps = dict(zip(worlds, pool.map(lambda world: world.map(), worlds.values()), strict=True))
    return ReportSection(
        split=split,
        head=head,
        metrics=result.metrics,
        cards=list(map(_build_rollout_card, rollouts)),
        maps={scene: top_down_map for scene, top_down_map in maps.items() if top_down_map},
    )


def _build_rollout_card(rollout: ScoredRollout) -> EpisodeCard:
    return EpisodeCard(
        episode=rollout.episode,
        outcome=rollout.score.outcome,
        detail=f"ended {rollout.score.navigation_error:.0f} m from the goal",
        sprite_sheet=rollout.sprite_sheet,
        paths=[rollout.flight.poses],
        completions=rollout.completions,
    )


def _build_open_loop_card(result: OpenLoopEpisodeResult) -> EpisodeCard:
    origins = result.sprite_sheet.poses[:, None]
    waypoints = result.predicted.waypoints[select_frame_indices(len(result.predicted.waypoints))]
    return EpisodeCard(
        episode=result.episode,
        outcome="open loop",
        detail=f"ADE {result.ade:.1f} m",
        sprite_sheet=result.sprite_sheet,
        paths=list(np.concatenate([origins, to_world(waypoints, origins)], axis=1)),
        completions=result.completions,
    )


def _select_vqa_examples(predictions: Sequence[VqaPrediction]) -> list[tuple[VqaPrediction, Array]]:
    """Return the first `VQA_EXAMPLES_PER_TASK` of `predictions` for each task, with thumbnails of their images."""
    examples = []
    for task in TASKS:
        task_predictions = [prediction for prediction in predictions if prediction.conversation.task == task]
        for prediction in task_predictions[:VQA_EXAMPLES_PER_TASK]:
            image = prediction.conversation.load_image().convert("RGB")
            image.thumbnail(MAX_VQA_IMAGE_SIZE)
            examples.append((prediction, np.array(image)))
    return examples
