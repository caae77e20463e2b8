"""Aggregate metrics (SR, OSR, SPL, NE, nDTW and action accuracy), with 95% confidence intervals."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from flyvla.actions import ACTIONS, STRAIGHT
from flyvla.episode import Episode
from flyvla.geometry import Array
from flyvla.protocols import EpisodeScore
from flyvla.replies import Reply

T = TypeVar("T")
Estimate = tuple[float, list[float] | None]  # a value and its 95% interval, or None if the sample gives no interval

BOOTSTRAP_RESAMPLE_COUNT = 2000
BOOTSTRAP_BATCH_SIZE = 100
METRIC_HEADINGS = {
    "sr": "SR %",
    "osr": "OSR %",
    "spl": "SPL %",
    "ne": "NE m",
    "ndtw": "nDTW %",
    "sdtw": "SDTW %",
    "ade": "ADE m",
    "fde": "FDE m",
    "stop_accuracy": "Stop accuracy %",
    "accuracy": "Accuracy %",
    "attribute_accuracy": "Attributes %",
    "judge": "Judge score (0-10)",
    "relative_error": "Relative error %",
    "mae": "MAE m",
    "acc_at_0.5": "Acc@0.5 %",
}


def summarize_scores(scores: Sequence[EpisodeScore]) -> dict[str, Any]:
    """Aggregate `scores`. Rates are percentages. SR and OSR get Wilson intervals, and means get bootstrap intervals."""
    estimates = {
        "sr": estimate_rate([score.success for score in scores]),
        "osr": estimate_rate([score.oracle_success for score in scores]),
        "spl": estimate_mean([100 * score.spl for score in scores]),
        "ne": estimate_mean([score.navigation_error for score in scores]),
    }
    if ndtw_and_success := [(100 * score.ndtw, score.success) for score in scores if score.ndtw is not None]:
        estimates["ndtw"] = estimate_mean([ndtw for ndtw, _ in ndtw_and_success])
        estimates["sdtw"] = estimate_mean([ndtw * success for ndtw, success in ndtw_and_success])
    return {
        **build_summary(len(scores), estimates),
        "outcomes": dict(Counter(score.outcome for score in scores).most_common()),
    }


def summarize_by_scene(results: Iterable[tuple[Episode, T]], summarize: Callable[[list[T]], Any]) -> dict[str, Any]:
    """Group the (episode, result) pairs in `results` by scene, and apply `summarize` to each group."""
    results_by_scene: dict[str, list[T]] = {}
    for episode, result in results:
        results_by_scene.setdefault(episode.scene, []).append(result)
    return {scene: summarize(scene_results) for scene, scene_results in results_by_scene.items()}


def compare_successes(before: Sequence[bool], after: Sequence[bool]) -> dict[str, Any]:
    """Compare two policies' successes, `before` and `after`, on the same episodes. `p` is McNemar's exact test."""
    changes = np.subtract(after, before, dtype=int)
    improved_count = int((changes > 0).sum())
    regressed_count = int((changes < 0).sum())
    changed_count = improved_count + regressed_count
    failure_count = len(before) - int(sum(before))
    failures_removed = round(100 * (improved_count - regressed_count) / failure_count, 2) if failure_count else None
    gain, interval = estimate_mean(100 * changes)
    return {
        "gain": gain,
        "interval": interval,
        "mended": improved_count,
        "broken": regressed_count,
        "failures_removed": failures_removed,
        "p": float(stats.binomtest(improved_count, changed_count).pvalue) if changed_count else 1.0,
    }


def summarize_completions(completions: Sequence[Reply]) -> dict[str, Any]:
    """Return the number of `completions`, the number that are unparseable, and the percentage that are well formed."""
    unparseable_count = sum(completion.action is None for completion in completions)
    well_formed_percent = round(100 - 100 * unparseable_count / len(completions), 2)
    return {"count": len(completions), "unparseable": unparseable_count, "well_formed": well_formed_percent}


def score_actions(predicted: Array, expected: Array) -> dict[str, Any]:
    """Return the accuracy and per-class recall of the action indices `predicted` against `expected`, in percent.

    The result includes two constant baselines: always straight, and the majority class.
    """

    def compute_scores(actions: Array) -> dict[str, Any]:
        recall = {
            ACTIONS[action]: 100 * np.mean(actions[expected == action] == action) for action in np.unique(expected)
        }
        overall = {"accuracy": 100 * np.mean(actions == expected), "mean_recall": np.mean(list(recall.values()))}
        return {**_round_values(overall), "recall": _round_values(recall)}

    class_counts = {ACTIONS[action]: count for action, count in sorted(Counter(expected.tolist()).items())}
    return {
        **compute_scores(predicted),
        "samples": class_counts,
        "always_straight": compute_scores(np.full_like(expected, STRAIGHT)),
        "majority_class": compute_scores(np.full_like(expected, np.bincount(expected).argmax())),
    }


def build_summary(episode_count: int, estimates: dict[str, Estimate]) -> dict[str, Any]:
    """Return `episode_count` and `estimates` in the layout of metrics.json, with the intervals under one key."""
    return {
        "episodes": episode_count,
        **{name: value for name, (value, _) in estimates.items()},
        "intervals": {name: interval for name, (_, interval) in estimates.items()},
    }


def estimate_mean(values: ArrayLike) -> Estimate:
    """Return the mean of `values` and its percentile bootstrap interval. The resampling has a fixed seed."""
    rng = np.random.default_rng(0)
    sample = np.array(values)
    means = [
        rng.choice(sample, (BOOTSTRAP_BATCH_SIZE, len(sample))).mean(axis=1)
        for _ in range(BOOTSTRAP_RESAMPLE_COUNT // BOOTSTRAP_BATCH_SIZE)
    ]
    low, high = np.percentile(means, [2.5, 97.5])
    return _round_estimate(sample.mean(), low=low, high=high, sample_count=len(sample))


def estimate_rate(outcomes: Sequence[bool]) -> Estimate:
    """Return the percentage of `outcomes` that are true, and its Wilson interval."""
    low, high = stats.binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    percentage = 100 * sum(outcomes) / len(outcomes)
    return _round_estimate(percentage, low=100 * low, high=100 * high, sample_count=len(outcomes))


def format_estimate(value: float, interval: Sequence[float] | None, spec: str = ".1f") -> str:
    """Format `value` and its `interval`, if any, with the format specifier `spec`: "80.0 (71.1 to 86.7)"."""
    return f"{value:{spec}}" + (f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval else "")


def _round_values(values: dict[str, Any]) -> dict[str, float]:
    return {name: round(float(value), 2) for name, value in values.items()}


def _round_estimate(value: float, low: float, high: float, sample_count: int) -> Estimate:
    low = round(float(low), 2)
    high = round(float(high), 2)
    # A bootstrap of equal values has zero width, which would imply certainty.
    return round(float(value), 2), [low, high] if sample_count > 1 and low < high else None
