"""Mesh primitives for the procedural city. Triangles have the shape [faces, 3 corners, 3]."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from flyvla.geometry import Array
from flyvla.worlds.rendering.kernels import PLAIN
from flyvla.worlds.rendering.mesh import TriangleMesh

Profile = Sequence[tuple[float, float]]  # (radius, height), from bottom to top

SQUARE_CORNERS = np.array([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])


def create_colored_mesh(
    triangles: Array, color: ArrayLike, shader_id: int = PLAIN, landmark_id: int = 0
) -> TriangleMesh:
    """Return a mesh in which all `triangles` have the same `color`, `shader_id` and `landmark_id`."""
    face_count = len(triangles)
    return TriangleMesh(
        triangles=triangles,
        colors=np.tile(color, (face_count, 1)),
        shader_ids=np.full(face_count, shader_id),
        landmark_ids=np.full(face_count, landmark_id),
    )


def create_rectangle(center: Array, half_size: ArrayLike, height: float) -> Array:
    """Return the triangles of a horizontal rectangle at `height`, which extends `half_size` from `center`."""
    corners = _create_ring(center + SQUARE_CORNERS * half_size, height)
    return corners[[[0, 1, 2], [0, 2, 3]]]


def create_walls(center: Array, half_size: ArrayLike, height: float) -> Array:
    """Return the triangles of four walls from z = 0 to `height`, at `half_size` from `center`."""
    outline = center + SQUARE_CORNERS * half_size
    return _connect_rings(np.stack([_create_ring(outline, 0.0), _create_ring(outline, height)]))


def revolve_profile(center: Array, profile: Profile, side_count: int, yaw: float = 0.0) -> Array:
    """Return the triangles of `profile` revolved about the vertical axis at `center`.

    The cross-section is a regular polygon with `side_count` sides, rotated by `yaw` radians.
    """
    angles = yaw + np.arange(side_count) * 2 * np.pi / side_count
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return _connect_rings(np.stack([_create_ring(center + circle * radius, height) for radius, height in profile]))


def _create_ring(outline: Array, height: float) -> Array:
    return np.column_stack([outline, np.full(len(outline), height)])


def _connect_rings(rings: Array) -> Array:
    next_vertices = np.roll(rings, -1, axis=1)
    lower = np.stack([rings[:-1], next_vertices[:-1], next_vertices[1:]], axis=2)
    upper = np.stack([rings[:-1], next_vertices[1:], rings[1:]], axis=2)
    triangles = np.concatenate([lower, upper]).reshape(-1, 3, 3)
    # A ring of radius zero produces degenerate triangles, which have no normal.
    return triangles[(triangles != triangles[:, [1, 2, 0]]).any(axis=2).all(axis=1)]
