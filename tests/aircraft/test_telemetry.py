import numpy as np
import pytest
from pymavlink.dialects.v20 import common as mavlink

from flyvla.aircraft.telemetry import Telemetry


def create_position_message(time_boot_ms, x):
    return mavlink.MAVLink_local_position_ned_message(time_boot_ms, x=x, y=0, z=0, vx=0, vy=0, vz=0)


def create_attitude_message(time_boot_ms, yaw):
    return mavlink.MAVLink_attitude_message(
        time_boot_ms, roll=0, pitch=0, yaw=yaw, rollspeed=0, pitchspeed=0, yawspeed=0
    )


def test_reordered_and_nan_messages_are_ignored_but_restart_counts_as_reset():
    heartbeat = mavlink.MAVLink_heartbeat_message(
        type=mavlink.MAV_TYPE_QUADROTOR,
        autopilot=mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA,
        base_mode=0,
        custom_mode=0,
        system_status=0,
        mavlink_version=3,
    )
    telemetry = Telemetry(heartbeat, now=0.0)
    samples = [(1, 5000, 0.1, 3.1), (2, 5100, 0.2, -3.1), (3, 5050, 0.3, 0.0), (4, 5200, np.nan, np.nan)]
    for now, time_boot_ms, x, yaw in samples:
        telemetry.handle_message(create_position_message(time_boot_ms, x), now)
        telemetry.handle_message(create_attitude_message(time_boot_ms, yaw), now)
    assert not telemetry.estimator_was_reset
    assert telemetry.interpolate_pose(1.5)[0] == pytest.approx(0.15)
    assert not telemetry.is_fresh(now=4)
    telemetry.handle_message(create_attitude_message(time_boot_ms=10, yaw=-3.1), now=5)
    assert telemetry.estimator_was_reset
