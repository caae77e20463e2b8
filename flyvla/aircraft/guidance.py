"""Converts plans to position setpoints within a geofence. Does no I/O and reads no clock, so it is easy to test."""

import math
from dataclasses import dataclass

import numpy as np

from flyvla.errors import require, require_positive
from flyvla.geometry import Array, interpolate_path, to_world, wrap_angle
from flyvla.waypoints import Plan

# The travel time by which a setpoint may lead the aircraft. It bounds the distance flown after setpoints cease.
MAX_SETPOINT_LEAD_SECONDS = 1.0
MAX_YAW_RATE = math.radians(90)
# A waypoint counts as reached when the aircraft is within this fraction of a step of it,
ARRIVAL_TOLERANCE = 0.25
# or when the setpoint has been at the end of the route for this long.
SETTLE_TIMEOUT_SECONDS = 2.0
MIN_STEP_SECONDS = 0.01


@dataclass(frozen=True)
class FlightLimits:
    """A cylindrical geofence in meters, and the maximum speed in meters per second."""

    floor: float
    ceiling: float
    radius: float
    speed: float

    def __post_init__(self) -> None:
        require_positive(self, "radius", "speed")
        require(
            -math.inf < self.floor < self.ceiling < math.inf,
            f"The floor ({self.floor}) must be below the ceiling ({self.ceiling}), and both must be finite.",
        )

    def clamp_poses(self, poses: Array, center: Array) -> Array:
        """Return the poses nearest to `poses` inside the geofence around `center`.

        The geofence is convex, so the segments between the returned poses are inside it too.
        """
        offsets = poses[:, :2] - center[:2]
        offsets = offsets * self.radius / np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), self.radius)
        return np.column_stack([center[:2] + offsets, poses[:, 2].clip(self.floor, self.ceiling), poses[:, 3]])


class SetpointGenerator:
    """Moves a setpoint through the first `execute_count` waypoints of a plan, and then `committed_count` more.

    The next plan is needed after `execute_count` waypoints, and starts with the committed ones. The geofence of
    `limits` is centered on the initial `pose`.
    """

    def __init__(self, limits: FlightLimits, pose: Array, execute_count: int, committed_count: int) -> None:
        self.limits = limits
        self.center = pose
        self._execute_count = execute_count
        self._committed_count = committed_count
        self.hold_position(pose)

    def hold_position(self, pose: Array) -> None:
        """Discard the current plan, and move the setpoint to `pose`."""
        self._route = self.limits.clamp_poses(pose[None], self.center)
        # Progress is a fractional index into the route.
        self._setpoint_progress = 0.0
        self._aircraft_progress = 0.0
        self._settle_seconds = 0.0
        self._replan_index = 0
        self._ends_with_stop = False

    def follow_plan(self, plan: Plan, origin: Array) -> bool:
        """Replace the route with `plan`, whose frame was exposed at the pose `origin`.

        Return whether the geofence changed any waypoint.
        """
        committed_count = len(self.committed)
        plan = Plan(waypoints=plan.waypoints, stop=np.append(np.zeros(committed_count), plan.stop[committed_count:]))
        waypoints, self._ends_with_stop = plan.first(self._execute_count + self._committed_count)
        requested_poses = to_world(waypoints, origin)
        clamped_poses = self.limits.clamp_poses(requested_poses, self.center)
        # The new route starts at a waypoint of the previous route, so that the setpoint does not jump.
        self._route = np.vstack([self._route[self._replan_index], clamped_poses])
        self._route[:, 3] = np.unwrap(self._route[:, 3])
        self._setpoint_progress = max(self._setpoint_progress - self._replan_index, 0.0)
        self._aircraft_progress = max(self._aircraft_progress - self._replan_index, 0.0)
        self._replan_index = min(self._execute_count, len(clamped_poses))
        self._settle_seconds = 0.0
        return not np.allclose(requested_poses, clamped_poses, rtol=0, atol=1e-6)

    @property
    def committed(self) -> Array:
        """The committed waypoints, in the world frame."""
        return self._route[self._replan_index + 1 :]

    @property
    def needs_plan(self) -> bool:
        """Whether the next plan should be requested now."""
        return not self._ends_with_stop and self._has_reached(self._replan_index)

    @property
    def is_exhausted(self) -> bool:
        """Whether the setpoint is at the end of the route."""
        return self._setpoint_progress == len(self._route) - 1

    @property
    def has_arrived(self) -> bool:
        """Whether the aircraft has reached the waypoint at which the policy stops."""
        return self._ends_with_stop and self._has_reached(len(self._route) - 1)

    def advance_setpoint(self, pose: Array, elapsed_seconds: float) -> Array:
        """Return the setpoint `elapsed_seconds` after the previous one, for an aircraft at `pose`."""
        indices = np.arange(len(self._route))
        step_seconds = np.maximum(self._compute_travel_seconds(np.diff(self._route, axis=0)), MIN_STEP_SECONDS)
        route_times = np.append(0.0, step_seconds.cumsum())
        next_time = np.interp(self._setpoint_progress, indices, route_times) + elapsed_seconds
        next_progress = float(np.interp(next_time, route_times, indices))
        if self._compute_travel_seconds(self._compute_offsets(next_progress, pose)) <= MAX_SETPOINT_LEAD_SECONDS:
            self._setpoint_progress = next_progress
        self._settle_seconds = self._settle_seconds + elapsed_seconds if self.is_exhausted else 0.0
        # The search runs backward from the setpoint, so that ties resolve to the later point of the route.
        candidates = np.linspace(self._setpoint_progress, self._aircraft_progress, 32)
        nearest_index = self._compute_travel_seconds(self._compute_offsets(candidates, pose)).argmin()
        self._aircraft_progress = float(candidates[nearest_index])

        # The lead is also limited when wind pushes the aircraft away from the route.
        lead = self._compute_offsets(self._setpoint_progress, pose)
        setpoint = pose + lead / max(float(self._compute_travel_seconds(lead)) / MAX_SETPOINT_LEAD_SECONDS, 1.0)
        return np.append(setpoint[:3], wrap_angle(setpoint[3]))

    def _has_reached(self, index: int) -> bool:
        return self._aircraft_progress >= index - ARRIVAL_TOLERANCE or self._settle_seconds >= SETTLE_TIMEOUT_SECONDS

    def _compute_offsets(self, progress: float | Array, pose: Array) -> Array:
        """Return the offsets from `pose` to the route's poses at `progress`, with wrapped yaw."""
        offsets = interpolate_path(self._route, np.arange(len(self._route)), np.asarray(progress)) - pose
        offsets[..., 3] = wrap_angle(offsets[..., 3])
        return offsets

    def _compute_travel_seconds(self, offsets: Array) -> Array:
        """Return the Euclidean norm of the translation time and the rotation time of `offsets`."""
        translation_seconds = np.linalg.norm(offsets[..., :3], axis=-1) / self.limits.speed
        return np.hypot(translation_seconds, offsets[..., 3] / MAX_YAW_RATE)
