"""The landmark table of a user's site, and per-pixel landmark ids computed from depth."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from flyvla.episode import Camera, Landmark
from flyvla.errors import require
from flyvla.geometry import Array
from flyvla.storage.csv_reader import read_table
from flyvla.worlds import RenderOutput, World

DEFAULT_RADIUS = 10.0
# Landmark ids are uint8, and 0 is the background.
MAX_LANDMARKS = 255


class SegmentedWorld(World):
    """Adds `landmark_ids` to the output of `world`, which must support depth.

    A pixel gets the id of the horizontally nearest of `landmarks`, if it is within that landmark's radius.
    """

    def __init__(self, world: World, landmarks: Sequence[Landmark]) -> None:
        self._world = world
        self._landmark_tree = KDTree([(landmark.x, landmark.y) for landmark in landmarks])
        self._radii = np.array([landmark.radius for landmark in landmarks])
        self.identity = world.identity and (world.identity, landmarks)

    def render(self, poses: Array, camera: Camera) -> RenderOutput:
        """Implement `World.render`."""
        output = self._world.render(poses, camera)
        assert output.depth is not None
        landmark_ids = np.zeros(output.depth.shape, np.uint8)
        rays = camera.compute_rays()
        rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
        for pose, depth, frame_ids in zip(poses, output.depth, landmark_ids, strict=True):
            is_hit = np.isfinite(depth)
            points = pose[:3] + depth[is_hit, None] * rays[is_hit] @ camera.compute_axes(pose[3])
            distances, nearest_indices = self._landmark_tree.query(points[:, :2])
            frame_ids[is_hit] = (nearest_indices + 1) * (distances <= self._radii[nearest_indices])
        return replace(output, landmark_ids=landmark_ids)


def read_landmarks(path: Path, world: World) -> tuple[Landmark, ...]:
    """Read the CSV file `path`, and check that each landmark is near a surface of `world`, if it has geometry."""
    table = read_table(
        path, {"name": ["name", "landmark"], "x": ["x"], "y": ["y"], "top": ["top", "z"]}, {"radius": ["radius"]}
    )
    require(2 <= len(table) <= MAX_LANDMARKS, f"{path} has {len(table)} landmarks, expected 2 to {MAX_LANDMARKS}.")
    tops = np.column_stack([table.parse_numbers(column) for column in ("x", "y", "top")])
    require(
        len(tops) == 2 or not np.allclose(tops[-1], tops[:-1].sum(axis=0)),
        f"{table.format_location(len(tops) - 1)}: x, y and top are the sums of the rows above. "
        "Remove the row of totals.",
    )
    radii = table.parse_numbers("radius", DEFAULT_RADIUS) if "radius" in table else np.full(len(table), DEFAULT_RADIUS)
    landmarks: dict[str, Landmark] = {}
    for row_index, (raw_name, top, radius) in enumerate(zip(table.columns["name"], tops, radii.tolist(), strict=True)):
        name = " ".join(raw_name.split())
        location = table.format_location(row_index)
        require(name, f"{location}: the name is empty.")
        require(
            all(unicodedata.category(character) != "Cc" for character in name),
            f"{location}: the name {name!r} has a control character. Remove it.",
        )
        require(
            name.casefold() not in landmarks,
            f'{location}: "{name}" is there twice, so instructions would be ambiguous. Use unique names.',
        )
        require(radius > 0, f"{location}: radius is {radius:g}, expected a positive number.")
        if world.bounds is not None:
            min_corner, max_corner = world.bounds.round(1).tolist()
            require(
                not world.is_clear(top, 2 * max(radius, DEFAULT_RADIUS)),
                f'{location}: the top of "{name}" is not near any surface. The world extends from {min_corner} to '
                f"{max_corner}, in meters with z up. Check the table, and the world's `up` and `scale`.",
            )
        x, y, z = map(float, top)
        landmarks[name.casefold()] = Landmark(colour="", shape="", size="", x=x, y=y, top=z, name=name, radius=radius)
    return tuple(landmarks.values())
