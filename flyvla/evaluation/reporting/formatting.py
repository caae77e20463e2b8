"""Table rows and sentences that both the terminal output and the HTML report build from a split's metrics."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from flyvla.actions import ACTIONS
from flyvla.evaluation.metrics import METRIC_HEADINGS, format_estimate
from flyvla.protocols import FAILURES, PROTOCOLS

# The terminal omits the per-scene rows of a split with more scenes, and the report collapses them.
MAX_LISTED_SCENES = 12


@dataclass(frozen=True)
class VqaRow:
    """One metric of a VQA task or subtask."""

    name: str  # indented for a subtask
    metric_heading: str
    question_count: int
    value: float
    interval: list[float] | None
    constant_value: float | None  # of the best constant answer


def build_vqa_rows(task_metrics: dict[str, Any]) -> Iterator[VqaRow]:
    """Yield the rows of `task_metrics`, the result of `score_predictions`. Subtasks follow their task."""
    for task, result in task_metrics.items():
        subtask_results = {f"  {subtask}": metrics for subtask, metrics in result.get("kinds", {}).items()}
        for name, metrics in {task: result, **subtask_results}.items():
            for key, interval in metrics["intervals"].items():
                yield VqaRow(
                    name=name,
                    metric_heading=METRIC_HEADINGS[key],
                    question_count=metrics["questions"],
                    value=metrics[key],
                    interval=interval,
                    constant_value=metrics["constant"].get(key),
                )


def build_failure_rows(metrics: dict[str, Any]) -> tuple[list[str], dict[str, list[int]]]:
    """Return the failure categories that occur in `metrics`, and their counts for the baseline and the policy."""
    summaries = {"baseline": metrics["controls"].get("baseline", {}), "policy": metrics}
    outcomes = {name: summary["outcomes"] for name, summary in summaries.items() if "outcomes" in summary}
    categories = [category for category in FAILURES if any(category in counts for counts in outcomes.values())]
    rows = {name: [counts.get(category, 0) for category in categories] for name, counts in outcomes.items()}
    return categories, rows


def build_action_rows(action_metrics: dict[str, Any]) -> tuple[list[str], list[tuple[str, list[float | None]]]]:
    """Return the headings and the rows of `action_metrics`, which has a `score_actions` result per label set."""
    classes = [action for action in ACTIONS if any(action in scores["recall"] for scores in action_metrics.values())]
    rows = [
        (name, [row["accuracy"], row["mean_recall"], *map(row["recall"].get, classes)])
        for label_set, scores in action_metrics.items()
        for name, row in {
            f"{label_set} labels": scores,
            "  always straight": scores["always_straight"],
            "  majority class": scores["majority_class"],
        }.items()
    ]
    return ["Accuracy %", "Mean recall %", *classes], rows


def select_head_summaries(head_entries: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the navigation summaries in `head_entries`, a split's `heads`. A dual head has one for each mode."""
    return {head: entry for head, entry in head_entries.items() if _is_summary(entry)}


def build_head_metric_rows(head_entries: Mapping[str, dict[str, Any]]) -> list[tuple[str, str, str]]:
    """Return (head, metric name, formatted value) for the custom metrics in `head_entries`, a split's `heads`."""
    return [
        # The scale of a custom metric is unknown, so it is rounded to significant digits instead of decimals.
        (head, name, "" if value is None else f"{value:.5g}")
        for head, entry in head_entries.items()
        for name, value in _select_custom_metrics(entry).items()
    ]


def list_caveats(metrics: dict[str, Any]) -> list[str]:
    """Return one sentence for each limitation of a split's `metrics`."""
    caveats = []
    if excluded_counts := metrics.get("left_out"):
        counts = ", ".join(f"{count:,} for {reason}" for reason, count in excluded_counts.items())
        caveats.append(f"Excluded episodes: {counts}.")
    if not metrics.get("collisions_checked", True):
        protocol = PROTOCOLS[metrics["protocol"]]
        cause = "a world has no collision test" if protocol.checks_collisions else f"{protocol.name} ignores them"
        caveats.append(f"Collisions were not checked: {cause}, so trajectories may pass through obstacles.")
    return caveats


def format_baseline_comparison(paired: dict[str, Any]) -> str:
    """Return a sentence that summarizes `paired`, the result of `compare_successes`."""
    failures_removed = paired["failures_removed"]
    sentence = (
        f"Against the baseline, SR changes by {format_estimate(paired['gain'], paired['interval'], '+.1f')} points: "
        f"{paired['mended']} episodes improved and {paired['broken']} regressed."
    )
    if failures_removed and failures_removed > 0:
        sentence += f" The policy has {failures_removed:.0f}% fewer failures."
    return sentence


def format_flight_times(metrics: dict[str, Any]) -> str:
    """Return a sentence with the mean flight time and hover time in `metrics`."""
    return (
        f"The mean flight time is {metrics['flight_time']:.1f} waypoint periods, "
        f"of which the drone hovers for {metrics['hover_time']:.1f}."
    )


def _is_summary(entry: Mapping[str, Any]) -> bool:
    # A custom metric can have any name, including "episodes" or "intervals", but its value is never a dict.
    return isinstance(entry.get("intervals"), dict)


def _select_custom_metrics(entry: dict[str, Any]) -> dict[str, Any]:
    if not _is_summary(entry):
        return entry
    # If a custom head has the name of a dual head's mode, its metrics are merged into that mode's summary.
    navigation_keys = {*entry["intervals"], "flight_time", "hover_time"}
    return {name: value for name, value in entry.items() if isinstance(value, float) and name not in navigation_keys}
