import math
from dataclasses import replace
from functools import cache
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyvla.episode import Camera, Episode, Landmark
from flyvla.evaluation.metrics import summarize_scores
from flyvla.protocols import PROTOCOLS, Trajectory, compute_aerialvln_ndtw


def make_poses(*points):
    return np.array([[x, y, 0, 0] for x, y in points], dtype=float)


CORNER_EPISODE = Episode(
    id="e",
    scene="scene",
    instruction="Fly.",
    camera=Camera(fov=1, pitch=0, width=8, height=8),
    poses=make_poses((0, 0), (100, 0), (100, 100)),
    goals=make_poses((100, 0), (100, 100))[:, :3],
    arrivals=np.array([1, 2]),
)


@pytest.mark.parametrize(
    ("points", "stopped", "collided", "outcome", "oracle"),
    [
        ([(0, 0), (100, 0), (100, 75)], True, False, "success", True),
        ([(0, 0), (100, 0), (100, 74)], True, False, "early stop", False),
        ([(0, 0), (100, 0), (100, 100)], False, False, "no stop", True),
        ([(0, 0), (100, 0), (100, 100)], False, True, "collision", True),
        ([(0, 0), (100, 100)], True, False, "skipped a landmark", False),
        ([(0, 0), (100, 100), (100, 0)], True, False, "early stop", False),
        ([(0, 0), (100, 0), (100, 100), (100, 200)], True, False, "stopped elsewhere", True),
    ],
)
def test_success_requires_goals_in_order_and_stop(points, stopped, collided, outcome, oracle):
    score = PROTOCOLS["openflyv2"].score(
        CORNER_EPISODE, Trajectory("e", make_poses(*points), stopped=stopped, collided=collided)
    )
    assert (score.outcome, score.success, score.oracle_success) == (outcome, outcome == "success", oracle)
    assert (score.spl > 0) == score.success


@pytest.mark.parametrize(
    ("points", "spl"), [([(0, 0), (-100, 0), (100, 0), (100, 100)], 0.5), ([(0, 0), (90, 10), (100, 90)], 1)]
)
def test_spl_is_reference_length_over_path_length_capped_at_one(points, spl):
    assert PROTOCOLS["openflyv2"].score(
        CORNER_EPISODE, Trajectory("e", make_poses(*points), stopped=True)
    ).spl == pytest.approx(spl)


def test_wrong_height_and_wrong_landmark_are_distinguished():
    landmarks = tuple(Landmark("red", "tower", "tall", x=x, y=y, top=60) for x, y in [(100, 0), (100, 100), (200, 0)])
    episode = replace(CORNER_EPISODE, landmarks=landmarks, route=(0, 1))
    too_high = CORNER_EPISODE.poses + np.outer([0, 26, 0], [0, 0, 1, 0])
    to_distractor = make_poses((0, 0), (100, 0), (180, 0))
    outcomes = [
        PROTOCOLS["openflyv2"].score(episode, Trajectory("e", poses, stopped=True)).outcome
        for poses in (too_high, to_distractor)
    ]
    assert outcomes == ["wrong height", "wrong landmark"]


def test_radius_boundary_and_action_budget_depend_on_protocol():
    on_boundary = Trajectory("e", make_poses((0, 0), (100, 0), (100, 80)), stopped=False)
    assert PROTOCOLS["freefly"].score(CORNER_EPISODE, on_boundary).success
    assert not PROTOCOLS["openfly"].score(CORNER_EPISODE, on_boundary).success
    for hover_count, success in ((98, True), (99, False)):
        trajectory = Trajectory("e", make_poses(*[(0, 0)] * (hover_count + 1), (100, 0), (100, 100)), stopped=True)
        assert PROTOCOLS["openfly"].score(CORNER_EPISODE, trajectory).success == success


POINT_LISTS = st.lists(st.tuples(*[st.integers(-40, 40)] * 3), min_size=1, max_size=7)


@given(POINT_LISTS, POINT_LISTS)
def test_ndtw_matches_naive_recurrence(positions, reference):
    deduplicated = [point for point, _ in groupby(positions)]

    @cache
    def compute_dtw(row, column):
        if row < 0 or column < 0:
            return 0 if row == column else math.inf
        return math.dist(deduplicated[row], reference[column]) + min(
            compute_dtw(row - 1, column), compute_dtw(row, column - 1), compute_dtw(row - 1, column - 1)
        )

    expected = math.exp(-compute_dtw(len(deduplicated) - 1, len(reference) - 1) / (20 * len(reference)))
    assert compute_aerialvln_ndtw(np.array(positions), np.array(reference), 20) == pytest.approx(expected)


def test_aerialvln_ignores_height_in_success_but_not_in_ndtw():
    too_high = Trajectory("e", CORNER_EPISODE.poses + np.array([0, 0, 40, 0]), stopped=False)
    too_short = Trajectory("e", CORNER_EPISODE.poses[:2], stopped=True)
    scores = [PROTOCOLS["aerialvln"].score(CORNER_EPISODE, trajectory) for trajectory in (too_high, too_short)]
    assert [(score.success, score.navigation_error) for score in scores] == [(True, 0), (False, 100)]
    summary = summarize_scores(scores)
    assert summary["ndtw"] == pytest.approx(50 * (math.exp(-2) + math.exp(-5 / 3)), abs=0.01)
    assert summary["sdtw"] == pytest.approx(50 * math.exp(-2), abs=0.01)
