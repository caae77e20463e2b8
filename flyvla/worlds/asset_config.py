"""The path, up axis and scale of a scene file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import MISSING
from scipy.spatial.transform import Rotation

from flyvla.errors import require, require_positive
from flyvla.geometry import Array
from flyvla.storage.cache import get_file_fingerprint

AXES = {
    sign + name: float(f"{sign}1") * axis for name, axis in zip("xyz", np.eye(3), strict=True) for sign in ("", "-")
}
GLTF_SUFFIXES = (".glb", ".gltf")


@dataclass
class SceneAssetConfig:
    """A mesh, splat or point cloud file, and the transform from its frame to the world frame."""

    path: str = MISSING
    up: Any = None  # an axis such as z or -y, or a vector; optional only for glTF, which specifies y
    scale: float = 1.0  # meters per unit of the file

    def __post_init__(self) -> None:
        require_positive(self, "scale")
        if self.up is None and self.file.suffix.lower() in GLTF_SUFFIXES:
            self.up = "y"
        if isinstance(self.up, str):
            self.up = self.up.lower().removeprefix("+")
        is_vector = (
            isinstance(self.up, list) and len(self.up) == 3 and all(type(value) in (int, float) for value in self.up)
        )
        require(
            0 < np.linalg.norm(self.up) < np.inf if is_vector else isinstance(self.up, str) and self.up in AXES,
            f"up is {self.up}, expected the up axis of {self.path}: {', '.join(AXES)}, or a vector of three numbers.",
        )

    @property
    def file(self) -> Path:
        """`path`, with `~` expanded."""
        return Path(self.path).expanduser()

    @property
    def identity(self) -> object:
        """A cache key, whose repr changes with these settings and with the file."""
        return self, get_file_fingerprint(self.file)

    @property
    def rotation(self) -> Array:
        """The matrix of the smallest rotation that maps `up` to +z."""
        up = AXES[self.up] if isinstance(self.up, str) else self.up
        return Rotation.align_vectors([AXES["z"]], [up])[0].as_matrix()

    def transform_points(self, points: Array) -> Array:
        """Convert `points` from the file's frame to the world frame."""
        return self.scale * np.asarray(points, float) @ self.rotation.T
