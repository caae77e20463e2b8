from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyvla.errors import UserError
from flyvla.geometry import compute_heading_vector, to_world
from flyvla.runtime.events import EventConfig, EventLog

CONFIG = EventConfig(stride=10, threshold=0.2, min_length=2, max_length=5, count=50)
TURNS = st.lists(st.sampled_from([0.0, 0.0, 0.05, 0.6, -0.6, 1.5]), min_size=1, max_size=40)


def build_path(turns):
    """Return poses that advance one stride after each of `turns`."""
    yaws = np.cumsum([0, *turns])
    return np.column_stack([10 * compute_heading_vector(yaws).cumsum(0), yaws])


def build_event_log(poses, config=CONFIG):
    log = EventLog(config, poses[0], 0)
    for frame, pose in enumerate(poses):
        log.observe(pose, frame)
    return log


def test_events_end_at_motion_change_or_max_length_and_respect_min_length():
    # The turn begins with the eighth action. Its end, one action later, is too soon for another boundary.
    log = build_event_log(build_path([0] * 7 + [0.6] + [0] * 7))
    assert [(event.length, event.anchors) for event in log.events] == [(5, (0, 5)), (2, (5, 7)), (5, (7, 12))]
    assert log.ages[-4:].tolist() == [-1, 10, 8, 3]
    np.testing.assert_allclose(log.events[2].actions[:2], [[np.cos(0.6), np.sin(0.6), 0, 0.6], [1, 0, 0, 0]], atol=1e-6)


@given(TURNS, st.integers(1, 6))
def test_events_partition_trajectory_and_only_latest_are_retained(turns, count):
    log = build_event_log(build_path(turns))
    assert [event.end for event in log.events] == np.cumsum([event.length for event in log.events]).tolist()
    assert all(2 <= event.length <= 5 and not event.actions[event.length :].any() for event in log.events)
    assert len(turns) - sum(event.length for event in log.events) < 5
    short_log = build_event_log(build_path(turns), replace(CONFIG, count=count))
    assert short_log.ages.tolist() == log.ages[-count:].tolist() and short_log.ages.max() < count * 5


@given(TURNS, TURNS)
def test_later_actions_do_not_change_events(past, future):
    before = build_event_log(build_path(past)).events
    after = build_event_log(build_path(past + future)).events
    assert len(after) >= len(before)
    for expected, actual in zip(before, after, strict=False):
        assert expected.anchors == actual.anchors and np.array_equal(expected.actions, actual.actions)


@given(TURNS, st.sampled_from([2, 7, 100]), st.floats(-3, 3))
def test_events_are_invariant_to_observation_rate_and_origin(turns, rate, yaw):
    poses = build_path(turns)
    dense_poses = np.vstack([poses[:1], np.linspace(poses[:-1], poses[1:], rate + 1, axis=1)[:, 1:].reshape(-1, 4)])
    sparse_log = build_event_log(poses)
    dense_log = build_event_log(to_world(dense_poses, np.array([500, -70, 30, yaw])))
    assert dense_log.ages.tolist() == sparse_log.ages.tolist()
    for sparse_event, dense_event in zip(sparse_log.events, dense_log.events, strict=True):
        assert dense_event.anchors == tuple(rate * anchor for anchor in sparse_event.anchors)
        np.testing.assert_allclose(dense_event.actions, sparse_event.actions, atol=1e-5)


def test_boundary_between_two_frames_is_anchored_to_later_frame():
    assert [event.anchors for event in build_event_log(build_path([0] * 12)[::3]).events] == [(0, 2), (2, 4)]


def test_hovering_creates_no_events_and_turn_in_place_appears_in_next_action():
    assert not build_event_log(np.random.default_rng(0).uniform(-0.1, 0.1, (5000, 4))).events
    poses = build_path([0, 0, 0, 1, 0, 0, 0, 0])
    log = build_event_log(np.insert(poses, 4, poses[3] + (0, 0, 0, 1), axis=0))
    assert log.events[1].actions[0, 3] == pytest.approx(1)


def test_position_jump_is_rejected():
    with pytest.raises(UserError, match="in meters"):
        build_event_log(np.array([[0, 0, 0, 0], [1e12, 0, 0, 0]]))
