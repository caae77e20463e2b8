"""Collision geometry from a point cloud."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from flyvla.console import console
from flyvla.errors import require
from flyvla.geometry import Array
from flyvla.worlds import DRONE_RADIUS
from flyvla.worlds.asset_config import SceneAssetConfig
from flyvla.worlds.assets import report_parse_errors
from flyvla.worlds.ply import load_ply_fields

SPACING_SAMPLE_COUNT = 10_000


class PointCloud:
    """Obstacles that are spheres of `radius` meters around `points`."""

    def __init__(self, points: Array, radius: float = 0.0, identity: object = None) -> None:
        self._tree = KDTree(points)
        self.radius = radius
        self.identity = identity
        self.bounds = np.array([self._tree.mins, self._tree.maxes])

    def clearance(self, points: Array, max_distance: float) -> Array:
        """Implement `World.clearance`."""
        distances, nearest_indices = self._tree.query(points, distance_upper_bound=max_distance + self.radius)
        distances = np.asarray(distances)[..., None]
        offsets = points - self._tree.data[np.minimum(nearest_indices, self._tree.n - 1)]
        # Inside a sphere the vector is short but nonzero, so that route planning still gets a direction.
        factors = np.maximum(1 - self.radius / np.maximum(distances, 1e-9), 1e-6)
        return np.where(np.isfinite(distances), offsets * factors, [0.0, 0.0, 2 * max_distance])

    def estimate_spacing(self) -> float:
        """Return the median distance in meters from a point to its nearest neighbor."""
        sample = self._tree.data[:: 1 + self._tree.n // SPACING_SAMPLE_COUNT]
        return float(np.median(self._tree.query(sample, k=[2])[0]))


def read_point_cloud(config: SceneAssetConfig) -> PointCloud:
    """Read the PCD or PLY `config.file`, with spheres so large that the drone cannot pass between neighbors."""
    file = config.file
    with report_parse_errors(file, "a point cloud"):
        points = _read_pcd(file) if file.suffix.lower() == ".pcd" else load_ply_fields(file).get("vertices", [])
    require(len(points), f"{file} has no points.")
    points = np.unique(points[find_finite_rows([points], file, "points")], axis=0)
    require(len(points) > 1, f"{file} has only one distinct point.")
    cloud = PointCloud(config.transform_points(points), identity=config.identity)
    # The worst case crosses the center of a grid cell, halfway between two of the samples of `World.collides`.
    worst_distance = np.hypot(cloud.estimate_spacing() / np.sqrt(2), DRONE_RADIUS / 2)
    cloud.radius = max(float(worst_distance) - DRONE_RADIUS, 0.0)
    return cloud


def find_finite_rows(arrays: Sequence[Array], file: Path, row_name: str) -> Array:
    """Return a mask of the rows that are finite in all `arrays`, and print how many `row_name` of `file` are not."""
    is_finite = np.all([np.isfinite(values).reshape(len(values), -1).all(axis=1) for values in arrays], axis=0)
    require(is_finite.any(), f"{file}: all its {row_name} have a NaN or infinite value.")
    if dropped_count := int((~is_finite).sum()):
        console.print(f"{file}: dropped {dropped_count:,} of {len(is_finite):,} {row_name} with a NaN or infinity.")
    return is_finite


def _read_pcd(file: Path) -> Array:
    # Imported here because it loads pydantic, which splats do not need.
    import pypcd4

    cloud = pypcd4.PointCloud.from_path(file)
    points = cloud.numpy(("x", "y", "z"))
    require(
        len(points) == cloud.metadata.points,
        f"{file} is truncated: it has {len(points):,} of {cloud.metadata.points:,} points.",
    )
    return points
