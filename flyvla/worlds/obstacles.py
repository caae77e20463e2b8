"""The collision geometry of a simulator's scene, from a mesh or a point cloud."""

import re
from dataclasses import asdict

from flyvla.worlds.asset_config import SceneAssetConfig
from flyvla.worlds.assets import report_parse_errors
from flyvla.worlds.mesh_file import MeshFileConfig, MeshFileWorld
from flyvla.worlds.ply import read_ply_header
from flyvla.worlds.point_cloud import PointCloud, read_point_cloud


def read_obstacles(config: SceneAssetConfig) -> MeshFileWorld | PointCloud:
    """Read `config.file` as a point cloud if it is PCD or a PLY without faces, and otherwise as a mesh."""
    suffix = config.file.suffix.lower()
    with report_parse_errors(config.file, "obstacles"):
        is_point_cloud = suffix == ".pcd" or (
            suffix == ".ply" and not re.search(rb"element\s+face\s+0*[1-9]", read_ply_header(config.file))
        )
    return read_point_cloud(config) if is_point_cloud else MeshFileWorld(MeshFileConfig(**asdict(config)))
