"""Waypoint chunks: their configuration, the plan that a pilot returns, and the expert's targets from any pose."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from flyvla.action_scale import OPENFLY_SCALE, ActionScale
from flyvla.config.limits import MAX_HORIZON
from flyvla.episode import Episode
from flyvla.errors import require, require_at_most, require_positive
from flyvla.geometry import Array, compute_arc_lengths, interpolate_path, to_body, wrap_angle
from flyvla.replies import Reply

# The distance in meters over which the expert returns to the path from a pose beside it.
REJOIN_DISTANCE = 36.0
STOP_THRESHOLD = 0.5


@dataclass
class WaypointConfig:
    """The `waypoints` section of a recipe."""

    horizon: int = 12  # waypoints per chunk
    spacing: float | None = 3.0  # meters of path between waypoints; None is one waypoint per step of the data
    execute: int = 4  # waypoints executed before the next decision
    # The meters and degrees of one discrete action. None is fitted in a recipe, and is OpenFly's value in a policy.
    action_length: float | None = None
    action_turn: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "horizon", "spacing", "execute", "action_length", "action_turn")
        require_at_most(self, "horizon", MAX_HORIZON)
        require(self.execute <= self.horizon, f"execute is {self.execute}, more than the horizon, {self.horizon}.")

    @property
    def action_scale(self) -> ActionScale:
        """The size of one discrete action, with OpenFly's values as defaults."""
        return ActionScale(self.action_length or OPENFLY_SCALE.length, self.action_turn or OPENFLY_SCALE.turn_degrees)


@dataclass(frozen=True)
class Plan:
    """The result of one decision, or of several along leading axes."""

    waypoints: Array  # [horizon, 4], in the body frame at the observation
    stop: Array  # [horizon], the probability that the episode has ended at each waypoint
    reply: Reply | None = None  # the completion of a reasoning head
    outputs: Mapping[str, Array] = field(default_factory=dict)  # the heads' named outputs, by "HEAD/NAME"

    def first(self, count: int) -> tuple[Array, bool]:
        """Return at most `count` waypoints to execute, and whether the episode ends at the last of them."""
        stop_indices = np.flatnonzero(self.stop[:count] > STOP_THRESHOLD)
        if len(stop_indices):
            return self.waypoints[: stop_indices[0] + 1], True
        return self.waypoints[:count], False


@dataclass(frozen=True)
class MotionPrototype:
    """The representative chunk of one cluster of the training data."""

    frequency: float
    path: list[list[float]]  # x, y and z of each waypoint


def compute_waypoint_progress(path: Array, config: WaypointConfig) -> Array:
    """Return the fractional number of waypoints passed at each pose of `path`, at the spacing of `config`."""
    return compute_arc_lengths(path) / config.spacing if config.spacing else np.arange(len(path), dtype=float)


def slice_episode(episode: Episode, step: int, progress: Array, horizon: int) -> tuple[Episode, int]:
    """Return the slice of `episode` that the expert's plan at `step` depends on, and the index of `step` in it.

    `progress` is `compute_waypoint_progress` of the full path. The cost of planning `horizon` waypoints on the slice
    is independent of the episode's length.
    """
    first_step = min(step, episode.stop)
    last_step = min(int(np.searchsorted(progress, progress[step] + horizon + 1)), len(progress) - 1)
    arrivals = np.array([min(episode.stop, last_step) - first_step])
    return replace(episode, poses=episode.poses[first_step : last_step + 1], arrivals=arrivals), step - first_step


def expert_plans(episode: Episode, steps: Array, poses: Array, config: WaypointConfig) -> Plan:
    """Return the expert's plan from each of `poses`, which lie at or beside these `steps` of the path of `episode`.

    `config` sets the number and the spacing of the waypoints.
    """
    path = episode.poses.copy()
    path[:, 3] = np.unwrap(path[:, 3])
    arc_lengths = compute_arc_lengths(path)
    progress = arc_lengths if config.spacing else np.arange(len(path), dtype=float)
    start_progress = progress[steps, None]
    stop_progress = progress[episode.stop]

    target_progress = start_progress + (config.spacing or 1) * np.arange(1, config.horizon + 1)
    clamped_progress = np.minimum(target_progress, np.maximum(start_progress, stop_progress))
    waypoints = interpolate_path(path, progress, clamped_progress)

    offset = poses - path[steps]
    offset[:, 3] = wrap_angle(offset[:, 3])
    distances = np.interp(clamped_progress, progress, arc_lengths) - arc_lengths[steps, None]
    waypoints[..., :3] += offset[:, None, :3] * np.maximum(0.0, 1 - distances / REJOIN_DISTANCE)[..., None]
    # The expert turns toward the path immediately. It keeps its heading only if it does not move.
    cross_track_error = to_body(path[steps] + offset, path[steps])[:, 1:2]
    rejoin_yaw = -np.arctan(cross_track_error / REJOIN_DISTANCE) * (distances <= REJOIN_DISTANCE)
    waypoints[..., 3] += np.where(distances > 0, rejoin_yaw, offset[:, 3:])
    return Plan(
        waypoints=to_body(waypoints, (path[steps] + offset)[:, None]),
        stop=(target_progress >= stop_progress - 1e-6).astype(float),
    )
