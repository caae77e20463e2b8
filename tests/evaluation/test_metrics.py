import re

import numpy as np
import pytest

from flyvla.evaluation.metrics import compare_successes, summarize_scores
from flyvla.evaluation.reporting.formatting import format_baseline_comparison
from flyvla.protocols import EpisodeScore


def make_score(success, navigation_error):
    return EpisodeScore(success=success, oracle_success=success, spl=0.0, navigation_error=navigation_error, outcome="")


def test_intervals_match_closed_forms():
    errors = np.random.default_rng(0).normal(50, 10, 100)
    intervals = summarize_scores([make_score(index < 80, error) for index, error in enumerate(errors)])["intervals"]
    assert intervals["sr"] == [71.12, 86.66]
    assert intervals["ne"] == pytest.approx(errors.mean() + np.array([-1.96, 1.96]) * errors.std() / 10, abs=0.2)


def test_single_episode_has_no_interval(run_eval, write_flights, tmp_path):
    root = write_flights(tmp_path / "flights", "ab")
    data_override = f"data={{source: flights, root: {root}, held_out: {{unseen: [a], val: null}}}}"
    metrics, output = run_eval(data_override, "questions=null")
    assert metrics["unseen"]["intervals"] == {"ade": None, "fde": None, "stop_accuracy": None}
    for text in (output, (tmp_path / "out/report.html").read_text()):
        assert not re.search(r"\d\.\d to \d+\.\d", text)


def test_equal_values_have_wilson_interval_but_no_bootstrap_interval():
    intervals = summarize_scores([make_score(False, error) for error in (30.0, 40.0, 50.0)])["intervals"]
    assert intervals["spl"] is None and intervals["sr"] == [0, 56.15] and intervals["ne"] == [30, 50]
    paired = compare_successes([True, False], [True, False])
    assert paired["interval"] is None and "by +0.0 points:" in format_baseline_comparison(paired)


def test_paired_comparison_counts_improvements_and_regressions():
    paired = compare_successes(before=[False] * 10 + [True] * 10, after=[True] * 6 + [False] * 5 + [True] * 9)
    assert [paired[key] for key in ("mended", "broken", "gain", "failures_removed")] == [6, 1, 25, 50]
    assert paired["p"] == pytest.approx(2 * (1 + 7) / 2**7)
    assert paired["interval"][0] < 25 < paired["interval"][1]
    assert compare_successes([True], [True])["failures_removed"] is None
