"""The aircraft's pose history in flyvla's frame, with staleness checks and detection of estimator resets."""

import math
from collections import deque
from typing import Any

import numpy as np
from pymavlink.dialects.v20 import common as mavlink

from flyvla.geometry import Array, interpolate_path, wrap_angle

# MAVLink's local frame is north-east-down with clockwise yaw. These signs convert a pose in either direction.
NED_SIGNS = np.array([1.0, -1.0, -1.0, -1.0])
PX4_OFFBOARD_MODE = 6
ARDUCOPTER_GUIDED_MODE = 4
POSE_MESSAGE_TYPES = {"LOCAL_POSITION_NED", "ATTITUDE"}
MAX_MESSAGE_AGE_SECONDS = {"LOCAL_POSITION_NED": 0.5, "ATTITUDE": 0.5, "HEARTBEAT": 3.0}
# ArduPilot does not report estimator resets. They are detected as pose changes that the reported rates do not explain.
MAX_POSITION_JUMP_METERS = 1.0
MAX_YAW_JUMP_RADIANS = math.radians(15)
# A timestamp that goes back by less than this indicates a reordered message, and by more, an autopilot restart.
REORDER_WINDOW_MS = 1000
POSE_HISTORY_LENGTH = 500


class Telemetry:
    """The state that the autopilot has reported, starting from its first `heartbeat`, received at time `now`."""

    def __init__(self, heartbeat: Any, now: float) -> None:
        self.is_px4 = heartbeat.autopilot == mavlink.MAV_AUTOPILOT_PX4
        self.estimator_was_reset = False  # stays true until the caller clears it
        self._last_messages: dict[str, Any] = {}
        self._receive_times: dict[str, float] = {}
        self._pose_history: deque[Array] = deque(maxlen=POSE_HISTORY_LENGTH)  # rows of (time, x, y, z, yaw)
        self.handle_message(heartbeat, now)

    def handle_message(self, message: Any, now: float) -> None:
        """Update the state from `message`, received at time `now`. Reordered and non-finite poses are ignored."""
        message_type = message.get_type()
        previous = self._last_messages.get(message_type)
        if message_type == "ODOMETRY":
            self.estimator_was_reset |= bool(previous and previous.reset_counter != message.reset_counter)
        elif message_type in POSE_MESSAGE_TYPES:
            elapsed_ms = message.time_boot_ms - previous.time_boot_ms if previous else 1
            if -REORDER_WINDOW_MS < elapsed_ms <= 0 or not np.isfinite(_get_values_and_rates(message)).all():
                return
            if previous and (elapsed_ms < 0 or _has_jumped(previous, message, elapsed_ms / 1000)):
                self.estimator_was_reset = True
        elif message_type != "HEARTBEAT":
            return
        self._last_messages[message_type] = message
        self._receive_times[message_type] = now
        if message_type in POSE_MESSAGE_TYPES and POSE_MESSAGE_TYPES.issubset(self._last_messages):
            position = self._last_messages["LOCAL_POSITION_NED"]
            yaw = self._last_messages["ATTITUDE"].yaw
            self._pose_history.append(np.append(now, NED_SIGNS * (position.x, position.y, position.z, yaw)))

    def is_fresh(self, now: float) -> bool:
        """Return whether the position, attitude and heartbeat are all within their maximum age at time `now`."""
        return all(
            now - self._receive_times.get(message_type, -math.inf) <= max_age
            for message_type, max_age in MAX_MESSAGE_AGE_SECONDS.items()
        )

    @property
    def accepts_setpoints(self) -> bool:
        """Whether the aircraft is armed and in Offboard (PX4) or Guided (ArduPilot) mode."""
        heartbeat = self._last_messages["HEARTBEAT"]
        if self.is_px4:
            is_setpoint_mode = heartbeat.custom_mode >> 16 & 0xFF == PX4_OFFBOARD_MODE
        else:
            is_setpoint_mode = heartbeat.custom_mode == ARDUCOPTER_GUIDED_MODE
        return bool(is_setpoint_mode and heartbeat.base_mode & mavlink.MAV_MODE_FLAG_SAFETY_ARMED)

    @property
    def pose(self) -> Array:
        """The latest (x, y, z, yaw)."""
        return self._pose_history[-1][1:]

    def interpolate_pose(self, time: float) -> Array:
        """Return the pose at `time`, interpolated linearly from the history."""
        history = np.array(self._pose_history)
        history[:, 4] = np.unwrap(history[:, 4])
        return interpolate_path(history[:, 1:], history[:, 0], np.asarray(time))


def _get_values_and_rates(message: Any) -> Array:
    """Return two rows: the yaw or position in `message`, and its rate of change."""
    if message.get_type() == "ATTITUDE":
        return np.array([[message.yaw], [message.yawspeed]])
    return np.array([[message.x, message.y, message.z], [message.vx, message.vy, message.vz]])


def _has_jumped(previous: Any, message: Any, elapsed_seconds: float) -> bool:
    previous_values, previous_rates = _get_values_and_rates(previous)
    values, rates = _get_values_and_rates(message)
    residual = values - previous_values - (previous_rates + rates) / 2 * elapsed_seconds
    if message.get_type() == "ATTITUDE":
        return bool(abs(wrap_angle(residual[0])) > MAX_YAW_JUMP_RADIANS)
    return bool(np.linalg.norm(residual) > MAX_POSITION_JUMP_METERS)
