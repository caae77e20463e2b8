"""The frame history and the robot state of a mission.

Both advance with measured motion, not with calls, so the observation rate does not change them. Training replays an
episode through the same class.
"""

from collections import deque
from typing import Generic, TypeVar

import numpy as np

from flyvla.geometry import MIN_MOTION, Array
from flyvla.runtime.preprocessor import ObservationConfig
from flyvla.waypoints import WaypointConfig

T = TypeVar("T")

STATE_SIZE = 5
HEIGHT_SCALE = 30.0


def limit_execute(waypoints: WaypointConfig, observation: ObservationConfig) -> int:
    """Return `waypoints.execute`, lowered so that a frame is observed every `observation.history_spacing` meters.

    A mission observes one frame per decision, so rarer decisions would space its past frames wider than in training.
    """
    if not observation.past_frames:
        return waypoints.execute
    step_length = waypoints.spacing or observation.action_spacing or waypoints.action_scale.length
    return max(1, min(waypoints.execute, int(observation.history_spacing / step_length + 1e-6)))


class ObservationHistory(Generic[T]):
    """The `config.past_frames` keyframes and the robot state of a trajectory that starts at `pose` with `frame`.

    `T` represents a frame: its features in inference, and its index in training.
    """

    def __init__(self, config: ObservationConfig, pose: Array, frame: T) -> None:
        self._spacing = config.history_spacing
        self._start_pose = pose
        self._last_motion_pose = pose
        self._pose = pose
        self._distance_traveled = 0.0
        self._last_motion = (0.0, 0.0)
        self._current_frame = frame
        self._segment_index = 0
        self._keyframe = frame
        self._past_frames = deque([frame] * config.past_frames, maxlen=config.past_frames)

    def observe(self, pose: Array, frame: T) -> None:
        """Extend the trajectory to `pose`, where `frame` was captured."""
        self._pose = pose
        self._current_frame = frame
        displacement = pose - self._last_motion_pose
        horizontal_distance = float(np.hypot(displacement[0], displacement[1]))
        distance = float(np.hypot(horizontal_distance, displacement[2]))
        total_distance = self._distance_traveled + distance
        if distance >= MIN_MOTION:
            self._last_motion_pose = pose
            self._distance_traveled = total_distance
            # The horizontal direction is omitted, because a policy would learn to copy it and ignore the image.
            self._last_motion = (horizontal_distance / distance, displacement[2] / distance)
        segment_index = int(total_distance / self._spacing + 1e-6)
        if segment_index > self._segment_index:
            self._past_frames.append(self._keyframe)
            self._segment_index = segment_index
            self._keyframe = frame

    @property
    def frames(self) -> list[T]:
        """The first frame of each earlier segment of `history_spacing` meters, oldest first, then the current frame."""
        return [*self._past_frames, self._current_frame]

    @property
    def state(self) -> Array:
        """The horizontal and vertical fractions of the last motion, then height and heading relative to the start."""
        height, heading = (self._pose - self._start_pose)[2:]
        return np.array([*self._last_motion, height / HEIGHT_SCALE, np.sin(heading), np.cos(heading)], np.float32)
