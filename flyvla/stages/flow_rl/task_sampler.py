"""Samples tasks: short segments of the training routes that start before a turn, a climb or the stop."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from flyvla.episode import Episode
from flyvla.errors import require, require_choice, require_fraction, require_positive
from flyvla.geometry import Array, compute_arc_lengths, interpolate_path, to_world, wrap_angle
from flyvla.protocols import ScoringProtocol
from flyvla.stages.flow_rl.scenes import get_simulator_key
from flyvla.waypoints import WaypointConfig, compute_waypoint_progress
from flyvla.worlds import World

TURN = "turn"
CLIMB = "climb"
STOP = "stop"
START_TYPES = (TURN, CLIMB, STOP)
# A step precedes a turn or a climb if the heading or the slope changes by the minimum angle within the lookahead.
LOOKAHEAD_DECISIONS = 2
MIN_TURN_ANGLE = np.radians(20)
MIN_CLIMB_ANGLE = np.radians(8)
# The decisions that a rollout gets in addition to the expert's, if it has to stop.
EXTRA_STOP_DECISIONS = 2

# By start type, one entry per maneuver: its episode, and the steps at which a task for it can start.
StartPoints = dict[str, list[tuple[Episode, Array]]]


@dataclass
class StartStateConfig:
    """The `starts` section of a flow RL stage."""

    shares: dict[str, float] = field(default_factory=lambda: {TURN: 0.5, CLIMB: 0.25, STOP: 0.25})  # by start type
    decisions: int = 6  # the length of a task, in decisions of the expert
    perturbed_share: float = 0.5  # fraction of the turn and climb starts
    displacement: list[float] = field(default_factory=lambda: [0.0, 5.0, 2.0, 0.6])  # maximum, in the body frame

    def __post_init__(self) -> None:
        require_positive(self, "decisions")
        require_fraction(self, "perturbed_share")
        for start_type, weight in self.shares.items():
            require_choice("start type", start_type, START_TYPES)
            require(0 <= weight < math.inf, f"shares.{start_type} is {weight}, expected 0 or more.")
        require(
            len(self.displacement) == 4 and all(0 <= maximum < math.inf for maximum in self.displacement),
            f"displacement is {self.displacement}, expected four numbers of 0 or more: meters forward, left and up, "
            "and radians of yaw.",
        )


@dataclass(frozen=True, eq=False)
class RolloutTask:
    """A segment of an episode's route, and the pose from which a rollout attempts it."""

    start_type: str
    episode: Episode  # the full route
    start: int  # `start` and `end` are inclusive indices into `episode.poses`
    end: int
    pose: Array  # the initial pose, which is the pose at `start`, possibly perturbed
    expert_waypoint_count: float
    max_steps: int  # the waypoint limit of a rollout
    protocol: ScoringProtocol

    @property
    def is_final(self) -> bool:
        """Whether the segment reaches the end of the route, so that success requires a stop."""
        return self.end == self.episode.stop

    @property
    def path(self) -> Array:
        """The expert's poses in the segment."""
        return self.episode.poses[self.start : self.end + 1]

    @property
    def goal_mask(self) -> Array:
        """For each goal of the route, whether the expert reaches it in the segment."""
        return (self.episode.arrivals > self.start) & (self.episode.arrivals <= self.end)

    @cached_property
    def scored_episode(self) -> Episode:
        """The segment as an episode: its remaining goals, then the expert's last position unless `is_final`."""
        episode = self.episode
        is_reached_at_start = np.linalg.norm(episode.goals - self.path[0, :3], axis=1) <= self.protocol.radius
        is_remaining = self.goal_mask & ~is_reached_at_start
        goals = episode.goals[is_remaining]
        arrivals = episode.arrivals[is_remaining]
        if not self.is_final:
            goals = np.vstack([goals, self.path[-1, :3]])
            arrivals = np.append(arrivals, self.end)
        return replace(episode, start=self.start, goals=goals, arrivals=arrivals, route=(), landmarks=())


class TaskSampler:
    """Samples tasks from `episodes` according to `config`.

    Perturbed starts are checked for collisions in `worlds`. `waypoints` sets the length of a decision, and `protocol`
    sets the success radius.
    """

    def __init__(
        self,
        config: StartStateConfig,
        episodes: Sequence[Episode],
        worlds: Mapping[str, World],
        waypoints: WaypointConfig,
        protocol: ScoringProtocol,
    ) -> None:
        self.config = config
        self.worlds = worlds
        self.waypoints = waypoints
        self.protocol = protocol
        start_points: StartPoints = {start_type: [] for start_type in START_TYPES if config.shares.get(start_type)}
        for episode in episodes:
            for start_type, mask in self._compute_start_masks(episode).items():
                steps = np.flatnonzero(mask)
                if start_type in start_points and len(steps):
                    contiguous_runs = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
                    start_points[start_type] += [(episode, run) for run in contiguous_runs]
        self._set_start_points(start_points)
        require(
            self.start_points,
            f"No training route has a start of a type in starts.shares={config.shares}. Add another start type.",
        )

    def group_by_simulator(self) -> dict[str, "TaskSampler"]:
        """Partition the start points by `get_simulator_key`, and return one sampler per key."""
        points_by_simulator: dict[str, StartPoints] = defaultdict(lambda: defaultdict(list))
        for start_type, points in self.start_points.items():
            for episode, steps in points:
                points_by_simulator[get_simulator_key(episode, self.worlds)][start_type].append((episode, steps))
        samplers = {key: copy.copy(self) for key in points_by_simulator}
        for key, sampler in samplers.items():
            sampler._set_start_points(points_by_simulator[key])
        return samplers

    def sample(self, rng: Generator) -> RolloutTask:
        """Return a task drawn from `rng`."""
        type_weights = np.array([self.config.shares[start_type] for start_type in self.start_points])
        start_type = list(self.start_points)[rng.choice(len(type_weights), p=type_weights / type_weights.sum())]
        points = self.start_points[start_type]
        episode, steps = points[rng.choice(len(points), p=self._probabilities[start_type])]
        start = int(rng.choice(steps))
        start_pose = episode.poses[start]
        # The first pose of a route is the origin of the robot state, so it is never perturbed.
        if start_type != STOP and start and rng.random() < self.config.perturbed_share:
            start_pose = self._perturb_pose(episode, start_pose, rng)

        progress = compute_waypoint_progress(episode.poses, self.waypoints)
        execute = self.waypoints.execute
        task_length = self.config.decisions * execute
        remaining_length = progress[episode.stop] - progress[start]
        # A task that would end just before the stop is extended to it. Otherwise a correct stop would count as early.
        if remaining_length <= task_length + execute:
            end = episode.stop
            expert_waypoint_count = remaining_length
            max_steps = math.ceil(remaining_length) + EXTRA_STOP_DECISIONS * execute
        else:
            end = int(np.searchsorted(progress, progress[start] + task_length))
            expert_waypoint_count = task_length
            max_steps = task_length
        return RolloutTask(
            start_type=start_type,
            episode=episode,
            start=start,
            end=end,
            pose=start_pose,
            expert_waypoint_count=expert_waypoint_count,
            max_steps=max_steps,
            protocol=self.protocol,
        )

    def _set_start_points(self, start_points: StartPoints) -> None:
        self.start_points = {start_type: points for start_type, points in start_points.items() if points}
        weights_by_type = {
            start_type: np.array([episode.weight for episode, _ in points])
            for start_type, points in self.start_points.items()
        }
        # None selects the uniform distribution.
        self._probabilities = {
            start_type: weights / weights.sum() if np.ptp(weights) else None
            for start_type, weights in weights_by_type.items()
        }
        self.total_weight = float(sum(weights.sum() for weights in weights_by_type.values()))

    def _perturb_pose(self, episode: Episode, pose: Array, rng: Generator) -> Array:
        """Return a random displacement of `pose`, or `pose` itself if that collides or reaches the last goal."""
        perturbed_pose = to_world(rng.uniform(-1, 1, 4) * self.config.displacement, pose)
        collides = self.worlds[episode.scene].collides(pose[None, :3], perturbed_pose[None, :3])[0]
        return pose if collides or not self._is_outside_goal_radius(episode, perturbed_pose) else perturbed_pose

    def _compute_start_masks(self, episode: Episode) -> dict[str, Array]:
        """Return, by start type, whether a task can start at each step of `episode`."""
        path = episode.poses[: episode.stop + 1].copy()
        path[:, 3] = np.unwrap(path[:, 3])
        execute = self.waypoints.execute
        progress = compute_waypoint_progress(path, self.waypoints)
        future_poses = interpolate_path(path, progress, progress + LOOKAHEAD_DECISIONS * execute)
        past_poses = interpolate_path(path, progress, progress - LOOKAHEAD_DECISIONS * execute)
        arc_lengths = compute_arc_lengths(path)
        is_valid = (np.arange(len(path)) >= episode.start) & self._is_outside_goal_radius(episode, path)
        is_valid &= arc_lengths < arc_lengths[-1]
        slope_changes = _compute_slopes(future_poses - path) - _compute_slopes(path - past_poses)
        return {
            TURN: is_valid & (np.abs(wrap_angle(future_poses[:, 3] - path[:, 3])) > MIN_TURN_ANGLE),
            CLIMB: is_valid & (np.abs(slope_changes) > MIN_CLIMB_ANGLE),
            STOP: is_valid & (progress[-1] - progress <= self.config.decisions * execute),
        }

    def _is_outside_goal_radius(self, episode: Episode, poses: Array) -> Array:
        """Return which `poses` are outside the last goal's success radius. Inside it, an immediate stop succeeds."""
        return np.linalg.norm(poses[..., :3] - episode.goals[-1], axis=-1) > self.protocol.radius


def _compute_slopes(displacements: Array) -> Array:
    return np.arctan2(displacements[:, 2], np.hypot(displacements[:, 0], displacements[:, 1]))
