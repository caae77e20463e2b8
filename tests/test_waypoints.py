import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flyvla.episode import Camera, Episode
from flyvla.geometry import to_world
from flyvla.waypoints import Plan, WaypointConfig, compute_waypoint_progress, expert_plans, slice_episode


def build_episode(poses, stop):
    return Episode(
        id="episode",
        scene="scene",
        instruction="Fly.",
        camera=Camera(fov=1, pitch=0, width=8, height=8),
        poses=poses,
        goals=poses[[stop], :3],
        arrivals=np.array([stop]),
    )


def compute_expert_plan(poses, step=0, pose=None, stop=None, **config):
    poses = np.array(poses, dtype=float)
    stop = len(poses) - 1 if stop is None else stop
    episode = build_episode(poses, stop)
    plans = expert_plans(
        episode, np.array([step]), np.array([poses[step] if pose is None else pose]), WaypointConfig(**config)
    )
    return Plan(waypoints=plans.waypoints[0], stop=plans.stop[0])


def build_northward_path(length, step=1):
    return [[0, y, 10, np.pi / 2] for y in range(0, length + 1, step)]


@given(st.sampled_from([1, 2, 5, 10]))
def test_waypoint_spacing_is_independent_of_pose_density(step):
    plan = compute_expert_plan(build_northward_path(10, step))
    np.testing.assert_allclose(plan.waypoints[:, 0], [3, 6, 9] + [10] * 9)
    np.testing.assert_allclose(plan.waypoints[:, 1:], 0, atol=1e-9)
    assert plan.stop.tolist() == [0] * 3 + [1] * 9
    assert (len(plan.first(12)[0]), plan.first(12)[1], plan.first(3)[1]) == (4, True, False)


def test_turn_in_place_across_yaw_wrap_is_small_left_turn():
    plan = compute_expert_plan([[0, 0, 0, 3.0], [0, 0, 0, -3.0], [0, 0, 3, -3.0]], spacing=None, horizon=2, execute=1)
    np.testing.assert_allclose(plan.waypoints, [[0, 0, 0, 2 * np.pi - 6], [0, 0, 3, 2 * np.pi - 6]], atol=1e-9)


@given(st.floats(-5, 5), st.floats(-3, 3))
def test_expert_rejoins_path_from_offset_pose(lateral_offset, yaw):
    pose = np.array([lateral_offset, 0, 12, yaw])
    world_waypoints = to_world(compute_expert_plan(build_northward_path(90), pose=pose).waypoints, pose)
    np.testing.assert_allclose(world_waypoints[-1, :3], [0, 36, 10], atol=1e-9)
    np.testing.assert_allclose(world_waypoints[5, :3], [lateral_offset / 2, 18, 11], atol=1e-9)


def test_expert_holds_position_and_stops_past_stop_step():
    plan = compute_expert_plan(build_northward_path(20), step=18, stop=15)
    assert plan.stop.all() and not plan.waypoints.any()


@given(st.integers(0, 2**16), st.sampled_from([None, 0.7, 3.0]), st.integers(0, 79))
def test_plan_on_slice_equals_plan_on_full_episode(seed, spacing, step):
    rng = np.random.default_rng(seed)
    # A third of the steps turn in place.
    moves = rng.normal(size=(80, 4)) * np.where(rng.random((80, 1)) < 0.33, [0, 0, 0, 1], 1)
    poses = moves.cumsum(0)
    config = WaypointConfig(spacing=spacing)
    episode = build_episode(poses, stop=int(rng.integers(60, 80)))
    pose = poses[[step]] + rng.normal(size=4)
    episode_slice, slice_step = slice_episode(episode, step, compute_waypoint_progress(poses, config), config.horizon)
    expected = expert_plans(episode, np.array([step]), pose, config)
    actual = expert_plans(episode_slice, np.array([slice_step]), pose, config)
    np.testing.assert_allclose(actual.waypoints, expected.waypoints, atol=1e-6)
    np.testing.assert_array_equal(actual.stop, expected.stop)
