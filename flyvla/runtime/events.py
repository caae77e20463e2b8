"""Causal segmentation of a trajectory into motion events (OpenFlyV2 section 4.3).

An action is the motion over a fixed path length, so the observation rate does not change the events.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from flyvla.errors import require, require_positive
from flyvla.geometry import MIN_MOTION, Array, to_body, wrap_angle

T = TypeVar("T")

ACTION_SIZE = 4
MAX_SIZE = 256
# Meters between two observations. A larger displacement is an error in the position estimate.
MAX_DISPLACEMENT = 10_000.0


@dataclass
class EventConfig:
    """The `observation.events` section of a recipe."""

    stride: float = 12.0  # meters of path per action
    threshold: float = 0.15  # the distance between consecutive actions that ends an event
    min_length: int = 2  # actions per event
    max_length: int = 4
    count: int = 8  # event slots, the paper's M
    tokens: int = 4  # tokens per event, the paper's P

    def __post_init__(self) -> None:
        require_positive(self, "stride", "threshold", "min_length", "max_length", "count", "tokens")
        require(self.stride >= MIN_MOTION, f"stride is {self.stride}, expected at least {MIN_MOTION} m.")
        require(
            self.min_length <= self.max_length,
            f"min_length is {self.min_length}, more than max_length, {self.max_length}.",
        )
        for key, value in {"max_length": self.max_length, "count": self.count, "tokens": self.tokens}.items():
            require(value <= MAX_SIZE, f"{key} is {value}, and the limit is {MAX_SIZE}.")


@dataclass(frozen=True, eq=False)
class Event(Generic[T]):
    """A finished sequence of similar actions."""

    actions: Array  # [max_length, 4]: x, y and z in strides, in the body frame at each action's start, and yaw change
    length: int  # the remaining rows of `actions` are zero
    anchors: tuple[T, T]  # the first frames observed at or after its start and its end
    end: int  # the trajectory's action count at its end


class EventLog(Generic[T]):
    """The latest `config.count` events of a trajectory that starts at `pose` with `frame`.

    `T` represents a frame: its features in inference, and its index in training.
    """

    def __init__(self, config: EventConfig, pose: Array, frame: T) -> None:
        self._config = config
        self._pose = pose
        self._action_start_pose = pose
        self._distance_traveled = 0.0
        self._action_count = 0
        self._pending_actions: list[Array] = []
        self._start_frame = frame
        self._end_frame = frame
        self.events: deque[Event[T]] = deque(maxlen=config.count)

    def observe(self, pose: Array, frame: T) -> None:
        """Extend the trajectory to `pose`, where `frame` was captured, and append any events that end."""
        displacement = pose - self._pose
        distance = math.hypot(*displacement[:3])
        require(
            distance <= MAX_DISPLACEMENT,
            f"The pose moved {distance:,.0f} m since the last frame, expected at most {MAX_DISPLACEMENT:,.0f} m. "
            "Poses must be in meters.",
        )
        total_distance = self._distance_traveled + distance
        if distance < MIN_MOTION and self._action_end_distance > total_distance + 1e-6:
            return
        displacement[3] = wrap_angle(displacement[3])
        while self._action_end_distance <= total_distance + 1e-6:
            remaining_distance = self._action_end_distance - self._distance_traveled
            self._append_action(self._pose + displacement * remaining_distance / distance, frame)
        self._pose = pose
        self._distance_traveled = total_distance

    @property
    def ages(self) -> Array:
        """[count]: the number of actions since each event ended, newest last, preceded by -1 for each empty slot."""
        ages = [self._action_count - event.end for event in self.events]
        return np.array([-1] * (self._config.count - len(ages)) + ages)

    @property
    def _action_end_distance(self) -> float:
        return (self._action_count + 1) * self._config.stride

    def _append_action(self, end_pose: Array, frame: T) -> None:
        config = self._config
        action = to_body(end_pose, self._action_start_pose)
        action[:3] /= config.stride
        action[3] = wrap_angle(action[3])
        has_min_length = len(self._pending_actions) >= config.min_length
        if has_min_length and math.dist(action, self._pending_actions[-1]) > config.threshold:
            self._finish_event()
        self._pending_actions.append(action)
        self._action_start_pose = end_pose
        self._end_frame = frame
        self._action_count += 1
        if len(self._pending_actions) == config.max_length:
            self._finish_event()

    def _finish_event(self) -> None:
        length = len(self._pending_actions)
        actions = np.zeros((self._config.max_length, ACTION_SIZE), np.float32)
        actions[:length] = self._pending_actions
        anchors = (self._start_frame, self._end_frame)
        self.events.append(Event(actions=actions, length=length, anchors=anchors, end=self._action_count))
        self._pending_actions = []
        self._start_frame = self._end_frame
