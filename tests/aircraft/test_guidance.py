import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyvla.aircraft.guidance import FlightLimits, SetpointGenerator
from flyvla.errors import UserError
from flyvla.geometry import to_body
from flyvla.waypoints import Plan

START_POSE = np.array([5.0, -3, 20, 3.0])
TICK_SECONDS = 0.05
LIMITS = FlightLimits(floor=10, ceiling=30, radius=40, speed=6)
FORWARD_STEPS = np.tile([3.0, 0, 0, 0], (12, 1))


def create_generator(committed_count, limits=LIMITS):
    return SetpointGenerator(limits, START_POSE, execute_count=4, committed_count=committed_count)


def simulate_flight(generator, predict_steps, tick_count, latency_ticks=4, wind=0):
    """Return the poses and setpoints of an aircraft with a proportional controller.

    Each plan consists of the steps from `predict_steps()`, and arrives `latency_ticks` after its request. `wind` is
    added to the pose at each tick.
    """
    pose = START_POSE
    pending_plan = plan_origin = arrival_tick = None
    poses = []
    setpoints = []
    for tick in range(tick_count):
        if pending_plan is not None and tick >= arrival_tick:
            generator.follow_plan(pending_plan, plan_origin)
            pending_plan = None
        elif pending_plan is None and generator.needs_plan:
            prefix = to_body(generator.committed, pose)
            suffix = (prefix[-1] if len(prefix) else 0) + np.cumsum(predict_steps(), axis=0)
            pending_plan = Plan(waypoints=np.vstack([prefix, suffix])[:12], stop=np.zeros(12))
            plan_origin = pose
            arrival_tick = tick + latency_ticks
        setpoint = generator.advance_setpoint(pose, TICK_SECONDS)
        poses.append(pose)
        setpoints.append(setpoint)
        error = setpoint - pose
        error[3] = np.angle(np.exp(1j * error[3]))
        pose = pose + 1.5 * TICK_SECONDS * error + wind
    return np.array(poses), np.array(setpoints)


@given(
    seed=st.integers(0, 10**6),
    committed_count=st.integers(0, 3),
    latency_ticks=st.integers(1, 40),
    step_scale=st.sampled_from([3.0, 300.0]),
)
def test_setpoints_stay_within_limits_for_random_plans(seed, committed_count, latency_ticks, step_scale):
    rng = np.random.default_rng(seed)
    drift = rng.normal(size=4)

    def sample_steps():
        return (rng.normal(size=(12, 4)) + drift) * (step_scale, step_scale, step_scale, 0.5)

    generator = create_generator(committed_count)
    poses, setpoints = simulate_flight(generator, sample_steps, tick_count=200, latency_ticks=latency_ticks)
    assert np.linalg.norm((setpoints - poses)[:, :3], axis=1).max() <= LIMITS.speed + 1e-6
    assert np.linalg.norm(np.diff(setpoints[:, :3], axis=0), axis=1).max() <= LIMITS.speed * TICK_SECONDS + 1e-6
    assert np.linalg.norm((setpoints - START_POSE)[:, :2], axis=1).max() <= LIMITS.radius + 1e-6
    assert LIMITS.floor - 1e-6 <= setpoints[:, 2].min() and setpoints[:, 2].max() <= LIMITS.ceiling + 1e-6


def test_committed_waypoints_keep_aircraft_moving_during_inference():
    def measure_min_speed(committed_count):
        generator = create_generator(committed_count, FlightLimits(floor=10, ceiling=30, radius=1000, speed=6))
        poses, _ = simulate_flight(generator, lambda: FORWARD_STEPS, tick_count=600, latency_ticks=8)
        return np.linalg.norm(np.diff(poses[100:, :3], axis=0), axis=1).min() / TICK_SECONDS

    assert measure_min_speed(committed_count=3) > 5.5
    assert measure_min_speed(committed_count=0) < 1.5


def test_waypoints_are_relative_to_exposure_pose_and_stop_is_held():
    generator = create_generator(committed_count=3)
    exposure_pose = START_POSE + np.array([1, 0, 0, np.pi / 2 - START_POSE[3]])
    generator.follow_plan(Plan(waypoints=np.cumsum(FORWARD_STEPS, axis=0), stop=np.arange(12) >= 4), exposure_pose)
    poses, setpoints = simulate_flight(generator, predict_steps=None, tick_count=300)
    np.testing.assert_allclose(setpoints[-100:], [exposure_pose + np.array([0, 15, 0, 0])] * 100, atol=1e-9)
    assert generator.has_arrived and not generator.needs_plan
    assert np.allclose(poses[-1, :3], setpoints[-1, :3], atol=0.01)


def test_yaw_rate_is_limited():
    turn_steps = np.tile([0, 0, 0, 0.5], (12, 1))
    _, setpoints = simulate_flight(create_generator(committed_count=0), lambda: turn_steps, tick_count=200)
    yaw_changes = np.diff(np.unwrap(setpoints[:, 3]))
    assert yaw_changes.max() <= np.radians(90) * TICK_SECONDS + 1e-9 and yaw_changes.sum() > 4


def test_setpoint_lead_is_limited_in_wind():
    generator = create_generator(committed_count=3)
    poses, setpoints = simulate_flight(generator, lambda: FORWARD_STEPS, tick_count=60, wind=np.array([0, 1.0, 0, 0]))
    assert np.linalg.norm((setpoints - poses)[:, :3], axis=1).max() == pytest.approx(LIMITS.speed, abs=0.1)


@pytest.mark.parametrize(
    "overrides", [{"floor": 30}, {"ceiling": np.inf}, {"floor": np.nan}, {"radius": 0}, {"speed": np.nan}]
)
def test_invalid_limits_are_rejected(overrides):
    with pytest.raises(UserError):
        FlightLimits(**{"floor": 0, "ceiling": 10, "radius": 5, "speed": 5} | overrides)
