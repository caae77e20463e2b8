"""The reward terms. Each is a function of one rollout with a magnitude of about 1, and penalties are negative."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flyvla.geometry import Array, compute_arc_lengths, project_onto_path, wrap_angle
from flyvla.protocols import Trajectory
from flyvla.stages.flow_rl.task_sampler import RolloutTask


@dataclass(frozen=True)
class Rollout:
    """A task, and the trajectory of one attempt at it."""

    task: RolloutTask
    flight: Trajectory

    @cached_property
    def along_track_distances(self) -> Array:
        """For each pose, the arc length in meters of the nearest point on the task's path."""
        return self._projection[0]

    @cached_property
    def cross_track_errors(self) -> Array:
        """For each pose, the distance in meters to the nearest point on the task's path."""
        return self._projection[1]

    @cached_property
    def success(self) -> bool:
        """Whether it passed the task's goals and ended at the last, and stopped if and only if the route ends there."""
        task = self.task
        has_arrived = replace(task.protocol, needs_stop=False).score(task.scored_episode, self.flight).success
        return has_arrived and self.flight.stopped == task.is_final

    @cached_property
    def _projection(self) -> tuple[Array, Array]:
        return project_onto_path(self.flight.poses, self.task.path)


def compute_progress_reward(rollout: Rollout) -> float:
    """Return the relative decrease in the remaining distance of `rollout`: back to the path, then along it."""
    path_length = compute_arc_lengths(rollout.task.path)[-1]
    remaining_distances = path_length - rollout.along_track_distances + rollout.cross_track_errors
    return float(1 - remaining_distances[-1] / remaining_distances[0])


def compute_outcome_reward(rollout: Rollout) -> float:
    """Return 1 if `rollout` succeeded, else 0."""
    return float(rollout.success)


def compute_margin_reward(rollout: Rollout, enough: float = 0.45) -> float:
    """Return how far inside the success radius `rollout` passed each goal or stopped at the last, summed over goals.

    Each margin is a fraction of the radius, and is capped at `enough`.
    """
    task = rollout.task
    distances = np.linalg.norm(rollout.flight.poses[None, :, :3] - task.episode.goals[task.goal_mask, None], axis=-1)
    goal_distances = distances.min(axis=1)
    if task.is_final:
        goal_distances[-1] = distances[-1, -1]
    return float(np.minimum(1 - goal_distances / task.protocol.radius, enough).sum())


def compute_heading_reward(rollout: Rollout) -> float:
    """Return the mean agreement of the yaw of `rollout` with the expert's: 1 if equal, and -1 if opposite.

    A rollout with fewer waypoints than the expert gets 0 for the missing ones.
    """
    path = rollout.task.path
    expert_yaws = np.interp(rollout.along_track_distances[1:], compute_arc_lengths(path), np.unwrap(path[:, 3]))
    agreement = 1 - np.abs(wrap_angle(rollout.flight.poses[1:, 3] - expert_yaws)) / (np.pi / 2)
    return float(agreement.sum() / max(len(agreement), rollout.task.expert_waypoint_count))


def compute_recovery_reward(rollout: Rollout) -> float:
    """Return the decrease in the cross-track error of `rollout` in success radii, or 0 for an unperturbed start."""
    is_perturbed = not np.array_equal(rollout.task.pose, rollout.task.path[0])
    errors = rollout.cross_track_errors
    return float(is_perturbed * (errors[0] - errors[-1]) / rollout.task.protocol.radius)


def compute_collision_penalty(rollout: Rollout) -> float:
    """Return -1 if `rollout` collided, else 0."""
    return -float(rollout.flight.collided)


def compute_invalid_stop_penalty(rollout: Rollout) -> float:
    """Return -1 if `rollout` stopped without success, else 0."""
    return -float(rollout.flight.stopped and not rollout.success)


def compute_length_penalty(rollout: Rollout) -> float:
    """Return minus the excess waypoint count of `rollout`, as a fraction of the expert's count."""
    return -max((len(rollout.flight.poses) - 1) / rollout.task.expert_waypoint_count - 1, 0.0)


def compute_deviation_penalty(rollout: Rollout) -> float:
    """Return minus the mean cross-track error of `rollout`, in success radii."""
    return -float(rollout.cross_track_errors.mean() / rollout.task.protocol.radius)


BUILT_IN: dict[str, Callable[..., float]] = {
    "progress": compute_progress_reward,
    "outcome": compute_outcome_reward,
    "margin": compute_margin_reward,
    "heading": compute_heading_reward,
    "recovery": compute_recovery_reward,
    "collision": compute_collision_penalty,
    "invalid_stop": compute_invalid_stop_penalty,
    "length": compute_length_penalty,
    "deviation": compute_deviation_penalty,
}
DEFAULT_WEIGHTS = dict.fromkeys(BUILT_IN, 1.0) | {"heading": 0.2, "recovery": 0.5, "length": 0.2}
