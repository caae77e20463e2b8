"""A world from a PLY, OBJ or glTF mesh file, with colors or textures."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from flyvla.errors import require
from flyvla.worlds.asset_config import GLTF_SUFFIXES, SceneAssetConfig
from flyvla.worlds.assets import AssetResolver, Primitive, report_parse_errors
from flyvla.worlds.gltf import read_gltf
from flyvla.worlds.obj import read_obj
from flyvla.worlds.ply import read_ply
from flyvla.worlds.rendering.kernels import TEXTURED
from flyvla.worlds.rendering.mesh import MeshWorld
from flyvla.worlds.rendering.primitives import create_colored_mesh
from flyvla.worlds.rendering.textures import build_texture_atlas

READERS = {".ply": read_ply, ".obj": read_obj, **dict.fromkeys(GLTF_SUFFIXES, read_gltf)}


@dataclass
class MeshFileConfig(SceneAssetConfig):
    """The settings of the `mesh` world."""

    # The direction toward the sun. None disables shading.
    sun: list[float] | None = field(default_factory=lambda: [0.4, -0.5, 0.8])

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.sun is None or (len(self.sun) == 3 and 0 < np.linalg.norm(self.sun) < np.inf),
            f"sun is {self.sun}, expected a nonzero vector of three numbers, or null.",
        )


class MeshFileWorld(MeshWorld):
    """A `MeshWorld` without landmarks, read from `config.file`."""

    Config = MeshFileConfig

    def __init__(self, config: MeshFileConfig) -> None:
        primitives, fingerprint = _read_mesh(config.file)
        triangles = config.transform_points(np.concatenate([primitive.triangles for primitive in primitives]))
        require(np.isfinite(triangles).all(), f"{config.path} has a vertex with a NaN or infinite coordinate.")
        min_corner = triangles.min(axis=(0, 1))
        max_corner = triangles.max(axis=(0, 1))
        require((min_corner < max_corner).any(), f"{config.path} has zero extent: all its vertices are equal.")
        texture_atlas = build_texture_atlas([primitive.material for primitive in primitives], triangles)
        require(np.isfinite(texture_atlas.uvs).all(), f"{config.path} has a NaN or infinite texture coordinate.")
        super().__init__(
            mesh=create_colored_mesh(triangles, color=np.ones(3), shader_id=TEXTURED),
            landmarks=(),
            half_width=(max_corner - min_corner)[:2].max() / 2,
            sun_direction=None if config.sun is None else np.array(config.sun),
            center=(min_corner + max_corner) / 2,
            texture_atlas=texture_atlas,
        )
        self.identity = (config.identity, fingerprint) if fingerprint else config.identity


def _read_mesh(file: Path) -> tuple[list[Primitive], list[tuple[str, object]]]:
    """Return the primitives of `file`, and the fingerprint of the files that it references."""
    suffix = file.suffix.lower()
    with report_parse_errors(file, "a mesh"):
        require(suffix in READERS, f"{file} has an unsupported mesh format, expected one of {', '.join(READERS)}.")
        resolver = AssetResolver(file)
        primitives = READERS[suffix](file, resolver)
    require(primitives, f"{file} has no triangles. If it contains Gaussians, set the world's type to splat.")
    return primitives, sorted(resolver.fingerprint.items())
