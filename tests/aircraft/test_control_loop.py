"""Runs the control loop in real time against a mock vehicle on loopback."""

import json
import runpy
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flyvla.aircraft.camera import CapturedFrame
from flyvla.aircraft.control_loop import POLICY_STOPPED, ControlLoop
from flyvla.aircraft.guidance import FlightLimits
from flyvla.aircraft.mavlink import MavlinkConnection
from flyvla.camera import create_camera
from flyvla.errors import require
from flyvla.geometry import to_body
from flyvla.storage.manifest import BUNDLE
from flyvla.waypoints import Plan

MockVehicle = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "vehicle.py"))["MockVehicle"]
START_POSE = np.array([10.0, 20, 30, np.pi / 4])  # facing northwest
# Short, so that a mission takes only seconds.
STEP_METERS = 0.5
FLY_OPTIONS = ["--instruction=Fly.", "--fov=90", "--pitch=0", "--floor=5", "--ceiling=50", "--radius=99", "--speed=4"]
SETPOINT_TYPE = "SET_POSITION_TARGET_LOCAL_NED"
SET_MESSAGE_INTERVAL_COMMAND = 511


class MockPilot:
    """Plans straight ahead, and stops `stop_distance` meters from the start."""

    execute = 4
    max_committed = 3

    def __init__(self, stop_distance):
        self.stop_distance = stop_distance
        self.has_finite_output = True
        self.inference_enabled = threading.Event()
        self.inference_enabled.set()

    def step(self, mission, image, pose, committed, flown, camera):
        self.inference_enabled.wait()
        require(self.has_finite_output, "The policy's output is not finite.")
        prefix = to_body(committed, pose)
        suffix = (prefix[-1] if len(prefix) else 0) + np.arange(1, 13)[:, None] * np.array([STEP_METERS, 0, 0, 0])
        waypoints = np.vstack([prefix, suffix])[:12]
        distances = to_body(pose, START_POSE)[0] + waypoints[:, 0]
        return Plan(waypoints=waypoints, stop=distances > self.stop_distance - STEP_METERS / 2)


class MockCapture:
    """Returns a current frame, or one from `frozen_time` if that is set."""

    frozen_time = None

    @property
    def latest_frame(self):
        timestamp = self.frozen_time or time.monotonic()
        return CapturedFrame(np.zeros((2, 2, 3), np.uint8), arrival_time=timestamp, exposure_time=timestamp)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_logged_reason(events, fragment):
    return any(fragment in values.get("reason", "") for _, values in events)


@contextmanager
def start_mission(autopilot="px4", send_setpoints=True, linger=None, stop_distance=np.inf):
    """Run a control loop on a thread. With `send_setpoints`, wait until the vehicle has moved 1 m."""
    pilot = MockPilot(stop_distance)
    capture = MockCapture()
    events = []
    with (
        MockVehicle(autopilot, START_POSE, render_frame=None) as vehicle,
        MavlinkConnection(vehicle.link_address, baud=1) as connection,
        ThreadPoolExecutor() as pool,
    ):
        control_loop = ControlLoop(
            pilot=pilot,
            mission=None,
            capture=capture,
            camera_model=create_camera(90, 0, (2, 2)),
            connection=connection,
            limits=FlightLimits(floor=5, ceiling=50, radius=99, speed=4.0),
            log_event=lambda event, **values: events.append((event, values)),
            send_setpoints=send_setpoints,
        )
        end_reason = pool.submit(control_loop.run, linger)
        try:
            if send_setpoints:
                wait_until(lambda: has_logged_reason(events, "not armed in"))
                time.sleep(0.2)
                # Only PX4 needs setpoints before the mode switch, and they must hold the current position.
                assert bool(vehicle.setpoints) == (autopilot == "px4")
                assert all(np.allclose(setpoint, START_POSE[:3]) for _, setpoint, _ in vehicle.setpoints)
                vehicle.mode = "offboard"
                wait_until(lambda: to_body(vehicle.pose, START_POSE)[0] > 1)
            yield SimpleNamespace(vehicle=vehicle, pilot=pilot, capture=capture, end_reason=end_reason, events=events)
        finally:
            vehicle.is_connected = False
            pilot.inference_enabled.set()


def assert_holds_position(mission, reason):
    wait_until(lambda: has_logged_reason(mission.events, reason))
    time.sleep(0.2)
    start_index = len(mission.vehicle.setpoints)
    wait_until(lambda: len(mission.vehicle.setpoints) > start_index + 15)
    assert np.ptp([setpoint for _, setpoint, _ in mission.vehicle.setpoints[start_index:]], axis=0).max() == 0


def assert_resumes(mission):
    held_setpoint = mission.vehicle.setpoints[-1][1]
    wait_until(lambda: np.linalg.norm(mission.vehicle.setpoints[-1][1] - held_setpoint) > 1)


@pytest.mark.parametrize("autopilot", ["px4", "ardupilot"])
def test_mission_ends_at_stop_waypoint_and_sends_no_other_commands(autopilot):
    with start_mission(autopilot, linger=0.5, stop_distance=5.0) as mission:
        assert mission.end_reason.result(30) == POLICY_STOPPED
    messages = [message for _, message in mission.vehicle.received_messages]
    target = next(message for message in reversed(messages) if message.get_type() == SETPOINT_TYPE)
    assert (target.x, target.y, target.z, target.yaw) == pytest.approx(
        (10 + 5 / 2**0.5, -20 - 5 / 2**0.5, -30, -np.pi / 4), abs=0.01
    )
    assert (target.type_mask, target.coordinate_frame, target.target_system) == (0b100111111000, 1, 7)
    assert {message.get_type() for message in messages} == {"HEARTBEAT", "COMMAND_LONG", SETPOINT_TYPE}
    commands = {message.command for message in messages if message.get_type() == "COMMAND_LONG"}
    assert commands == {SET_MESSAGE_INTERVAL_COMMAND}


def test_stale_frame_and_late_chunk_hold_temporarily_and_non_finite_output_holds_permanently():
    with start_mission() as mission:
        mission.capture.frozen_time = time.monotonic()
        assert_holds_position(mission, "the frame is stale")
        mission.capture.frozen_time = None
        assert_resumes(mission)

        mission.events.clear()
        mission.pilot.inference_enabled.clear()
        wait_until(lambda: has_logged_reason(mission.events, "the chunk is late"))
        time.sleep(1.0)
        assert_holds_position(mission, "the chunk is late")
        mission.pilot.inference_enabled.set()
        assert_resumes(mission)

        mission.pilot.has_finite_output = False
        assert_holds_position(mission, "not finite")
        assert not mission.end_reason.done()


@pytest.mark.parametrize(
    ("autopilot", "fault", "expected_reason"),
    [
        ("px4", {"is_connected": False}, "the pose is stale"),
        ("px4", {"mode": "manual"}, "the mode has changed"),
        ("ardupilot", {"is_armed": False}, "the mode has changed"),
        ("px4", {"reset_counter": 1}, "the estimator was reset"),
        ("ardupilot", {"pose": START_POSE + np.array([0, 0, 3, 0])}, "the estimator was reset"),
    ],
)
def test_fault_stops_setpoints_permanently(autopilot, fault, expected_reason):
    with start_mission(autopilot) as mission:

        def inject_fault_and_check_ended():
            vars(mission.vehicle).update(fault)
            time.sleep(0.1)
            return mission.end_reason.done()

        wait_until(inject_fault_and_check_ended)
        assert mission.end_reason.result() == expected_reason
        vars(mission.vehicle).update(is_connected=True, mode="offboard", is_armed=True)
        setpoint_count = len(mission.vehicle.setpoints)
        time.sleep(0.3)
        assert len(mission.vehicle.setpoints) <= setpoint_count + 1


def test_plans_are_only_logged_without_send_setpoints():
    with start_mission(send_setpoints=False) as mission:
        mission.vehicle.mode = "offboard"
        wait_until(lambda: sum(event == "plan" for event, _ in mission.events) >= 2)
    assert not mission.vehicle.setpoints


def render_gray_frame(_):
    return np.full((64, 128, 3), 128, np.uint8)


def get_fly_options(vehicle):
    return [*FLY_OPTIONS, f"--link={vehicle.link_address}", f"--camera={vehicle.camera_url}"]


def test_fly_command_needs_only_bundle_requirements(bundle, tmp_path):
    blocked_modules = [
        "torch",
        "lightning",
        "transformers",
        "warp",
        "omegaconf",
        "scipy",
        "yaml",
        "jaxtyping",
        "datasets",
    ]
    program = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); import flyvla.cli; flyvla.cli.main()"
    log_path = tmp_path / "log.jsonl"
    with MockVehicle("ardupilot", START_POSE, render_gray_frame) as vehicle:
        vehicle.mode = "offboard"
        options = [*get_fly_options(vehicle), f"--log={log_path}", "--send"]
        with subprocess.Popen([sys.executable, "-c", program, "fly", bundle, *options]) as process:
            try:
                wait_until(lambda: vehicle.setpoints)
                wait_until(lambda: np.linalg.norm((vehicle.pose - START_POSE)[:3]) > 1)
            finally:
                vehicle.is_connected = False
    records = list(map(json.loads, log_path.read_text().splitlines()))
    assert {"settings", "plan", "setpoint"} <= {record["event"] for record in records}
    assert (records[-1]["reason"], process.returncode) == ("the pose is stale", 1)


@pytest.mark.parametrize(
    ("manifest_overrides", "option", "message"),
    [
        ({"trained_steps": 0}, "--send", "untrained policy"),
        ({"tolerance": {"metres": 1e-12, "tokens": 0}}, "--send", "fails its parity check"),
        ({}, "--fov=60", "does not cover"),
        ({}, "--floor=60", "below the ceiling"),
        ({}, f"--log={__file__}", "never overwritten"),
    ],
)
def test_fly_command_validates_before_connecting(bundle, copy_directory, run_cli, manifest_overrides, option, message):
    directory = copy_directory(bundle)
    manifest_path = directory / BUNDLE.index_file
    manifest = json.loads(manifest_path.read_text()) | manifest_overrides
    del manifest["checksum"]
    manifest_path.unlink()
    BUNDLE.write_manifest(directory, manifest)
    with MockVehicle("px4", START_POSE, render_gray_frame) as vehicle:
        assert message in run_cli("fly", directory, *get_fly_options(vehicle), option, status=2)
    assert not vehicle.received_messages
