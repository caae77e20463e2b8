"""Smooth, collision-free paths that pass each goal in order and stop in front of the last."""

from dataclasses import dataclass

import numpy as np

from flyvla.geometry import Array, compute_heading_vector, resample_path
from flyvla.worlds import World

STEP_LENGTH = 3.0
# Distances from a goal, in meters. A goal lies on the vertical axis of its landmark.
APPROACH_DISTANCE = 42.0  # the path heads straight for the landmark up to this distance
PASS_DISTANCE = 15.0
STOP_DISTANCE = 18.5
MAX_GOAL_DISTANCE = 21.0  # leaves a margin to the success radius
# Distances from the nearest surface, in meters.
TARGET_CLEARANCE = 7.0
MIN_CLEARANCE = 4.0


@dataclass(frozen=True)
class PlannedPath:
    """The result of `plan_path`."""

    points: Array  # [steps, 3]
    arrivals: Array  # [goals], the step at which each goal is reached


def plan_path(world: World, start: Array, goals: Array) -> PlannedPath | None:
    """Return a path through `world` from the point `start` past all `goals`, or None if no safe path is found."""
    corners = [start]
    for index, goal in enumerate(goals):
        incoming = _normalize_horizontal(goal - corners[-1])
        if index + 1 < len(goals):
            inside_of_turn = _normalize_horizontal(_normalize_horizontal(goals[index + 1] - goal) - incoming)
            corners += [goal - APPROACH_DISTANCE * incoming, goal + PASS_DISTANCE * inside_of_turn]
        else:
            corners.append(goal - STOP_DISTANCE * incoming)
    points = resample_path(_smooth_path(world, resample_path(np.array(corners), STEP_LENGTH)), STEP_LENGTH)

    distances = np.linalg.norm(points - goals[:, None], axis=-1)
    arrivals = np.append(distances[:-1].argmin(axis=1), len(points) - 1)
    reaches_goals_in_order = (np.diff(arrivals) > 0).all() and (distances.min(axis=1) <= MAX_GOAL_DISTANCE).all()
    if reaches_goals_in_order and world.is_clear(points, MIN_CLEARANCE).all():
        return PlannedPath(points=points, arrivals=arrivals)
    return None


def append_stop_pose(world: World, poses: Array, stop_distance: float) -> Array:
    """Append a pose `stop_distance` from the last goal to `poses`, if it is closer to the goal and clear in `world`."""
    stop_pose = poses[-1] + np.append((STOP_DISTANCE - stop_distance) * compute_heading_vector(poses[-1, 3]), 0)
    if stop_distance < STOP_DISTANCE and world.is_clear(stop_pose[:3], MIN_CLEARANCE / 2):
        return np.vstack([poses, stop_pose])
    return poses


def _smooth_path(world: World, points: Array) -> Array:
    """Apply the elastic band method in place: average neighboring `points`, and repel them from nearby surfaces."""
    for _ in range(6):
        for _ in range(2):
            points[1:-1] = (points[:-2] + 2 * points[1:-1] + points[2:]) / 4
        surface_offsets = world.clearance(points[1:-1], TARGET_CLEARANCE)
        distances = np.linalg.norm(surface_offsets, axis=-1, keepdims=True)
        repulsion = surface_offsets / np.maximum(distances, 1e-6) * np.maximum(TARGET_CLEARANCE - distances, 0)
        points[1:-1, :2] += repulsion[:, :2]
    return points


def _normalize_horizontal(vector: Array) -> Array:
    return np.array([vector[0], vector[1], 0.0]) / np.hypot(vector[0], vector[1])
