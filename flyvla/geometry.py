"""Coordinate transforms and path operations.

Units are meters and radians, z is up, and yaw is counterclockwise. In the body frame, x is forward and y is left.
A pose is `[x, y, z, yaw]`, and a path is an array of poses.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# In meters. A shorter horizontal step, such as the drift during a climb, does not determine a heading.
MIN_HEADING_STEP = 0.5
# In meters. Smaller motion is noise in the position estimate of a hovering aircraft.
MIN_MOTION = 0.5
# Multiplying by these converts a pose to or from AirSim's frame, in which y is right and z is down.
AIRSIM_SIGNS = np.array([1.0, -1.0, -1.0, -1.0])


def wrap_angle(angle: Any) -> Any:
    """Return `angle` wrapped to [-pi, pi)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def compute_bearing(offset: Array) -> Array:
    """Return the yaw that points along the horizontal component of `offset`."""
    return np.arctan2(offset[..., 1], offset[..., 0])


def compute_heading_vector(yaw: Any) -> Array:
    """Return the horizontal unit vector that points along `yaw`."""
    return np.stack([np.cos(yaw), np.sin(yaw), np.zeros_like(yaw)], axis=-1)


def to_body(poses: Array, origin: Array) -> Array:
    """Transform `poses` from the world frame to the body frame of the pose `origin`."""
    return _rotate_positions(poses - origin, -origin[..., 3])


def to_world(poses: Array, origin: Array) -> Array:
    """Transform `poses` from the body frame of the pose `origin` to the world frame."""
    return _rotate_positions(poses, origin[..., 3]) + origin


def compute_arc_lengths(path: Array) -> Array:
    """Return the cumulative distance along `path` at each of its points."""
    segment_lengths = np.linalg.norm(np.diff(path[:, :3], axis=0), axis=-1)
    return np.concatenate([[0.0], np.cumsum(segment_lengths)])


def interpolate_path(path: Array, progress: Array, query_progress: Array) -> Array:
    """Interpolate `path`, parameterized by `progress`, at `query_progress`.

    Queries are clamped to the ends of the path. Yaw must be unwrapped.
    """
    return np.stack([np.interp(query_progress, progress, column) for column in path.T], axis=-1)


def project_onto_path(points: Array, path: Array) -> tuple[Array, Array]:
    """Return, for each of `points`, the arc length of the nearest point on `path` and the distance to that point."""
    offsets = points[:, None, :3] - path[:-1, :3]
    segments = np.diff(path[:, :3], axis=0)
    lengths = np.linalg.norm(segments, axis=-1)
    fractions = np.clip((offsets * segments).sum(-1) / np.maximum(lengths**2, 1e-12), 0, 1)
    distances = np.linalg.norm(offsets - fractions[..., None] * segments, axis=-1)
    nearest = np.arange(len(points)), distances.argmin(axis=1)
    return (compute_arc_lengths(path)[:-1] + fractions * lengths)[nearest], distances[nearest]


def resample_path(path: Array, spacing: float) -> Array:
    """Return evenly spaced points on `path` that include both ends and are at most `spacing` apart."""
    arc_lengths = compute_arc_lengths(path)
    point_count = int(np.ceil(arc_lengths[-1] / spacing)) + 1
    return interpolate_path(path, arc_lengths, np.linspace(0.0, arc_lengths[-1], point_count))


def find_moving_steps(path: Array, min_distance: float, min_turn: float) -> Array:
    """Return the indices of the poses of `path` that remain after stationary poses are dropped.

    A pose is retained if it is `min_distance` meters or `min_turn` radians from the previous retained pose. The first
    and last poses are always retained.
    """
    poses = path.tolist()
    steps = [0]
    for step, pose in enumerate(poses):
        previous = poses[steps[-1]]
        if math.dist(pose[:3], previous[:3]) >= min_distance or abs(wrap_angle(pose[3] - previous[3])) >= min_turn:
            steps.append(step)
    return np.unique([*steps, len(poses) - 1])


def add_headings(points: Array, origin: Array) -> Array:
    """Return poses for `points`, which are visited in order from the pose `origin`.

    Yaw follows each horizontal step of at least `MIN_HEADING_STEP`, and otherwise keeps its previous value.
    """
    segments = np.diff(points, axis=0, prepend=origin[None, :3])
    headings = np.concatenate([origin[3:], compute_bearing(segments)])
    is_moving = np.hypot(segments[:, 0], segments[:, 1]) >= MIN_HEADING_STEP
    heading_indices = np.maximum.accumulate(np.where(is_moving, np.arange(1, len(points) + 1), 0))
    return np.column_stack([points, headings[heading_indices]])


def _rotate_positions(poses: Array, angle: Array) -> Array:
    cos = np.cos(angle)
    sin = np.sin(angle)
    x = poses[..., 0]
    y = poses[..., 1]
    return np.stack([cos * x - sin * y, sin * x + cos * y, poses[..., 2], poses[..., 3]], axis=-1)
