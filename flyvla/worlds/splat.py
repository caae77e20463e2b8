"""A world from the `.ply` file of a 3D Gaussian splat, rendered by gsplat on CUDA."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from flyvla.episode import Camera
from flyvla.errors import UserError, require
from flyvla.geometry import Array
from flyvla.worlds import RenderOutput, World
from flyvla.worlds.asset_config import SceneAssetConfig
from flyvla.worlds.assets import report_parse_errors
from flyvla.worlds.ply import load_ply_fields, read_ply_header
from flyvla.worlds.point_cloud import PointCloud, find_finite_rows

SKY_COLOR = (0.83, 0.87, 0.91)
# The minimum opacity at which a Gaussian is an obstacle, and the minimum alpha at which a pixel has a finite depth.
OPACITY_THRESHOLD = 0.5
NEAR_PLANE_METERS = 0.1
COMPRESSED_SUFFIXES = (".spz", ".splat", ".ksplat", ".sog")
REQUIRED_PROPERTIES = {
    "means": ["x", "y", "z"],
    "rotations": [f"rot_{index}" for index in range(4)],
    "log_scales": [f"scale_{index}" for index in range(3)],
    "opacity_logits": ["opacity"],
    "coefficients": [f"f_dc_{index}" for index in range(3)],
}


@dataclass(frozen=True)
class Gaussians:
    """The parameters of a splat, in the file's frame."""

    means: Array  # [gaussians, 3]
    rotations: Array  # [gaussians, 4], quaternions in wxyz order
    scales: Array  # [gaussians, 3]
    opacities: Array  # [gaussians]
    harmonics: Array  # [gaussians, (degree + 1) ** 2, 3], spherical harmonics coefficients


class SplatWorld(World):
    """Renders the Gaussians of `config.file`, and uses the centers of the opaque ones as obstacles."""

    Config = SceneAssetConfig
    supports_depth = True

    def __init__(self, config: SceneAssetConfig) -> None:
        self.config = config
        self.identity = config.identity
        self.gaussians = read_gaussians(config.file)
        opaque_means = self.gaussians.means[self.gaussians.opacities >= OPACITY_THRESHOLD]
        require(len(opaque_means), f"{config.path} has no Gaussian with an opacity of {OPACITY_THRESHOLD} or more.")
        self._obstacles = PointCloud(config.transform_points(opaque_means))
        self.bounds = self._obstacles.bounds

    def __getstate__(self) -> dict[str, Any]:
        """Omit the CUDA tensors, which each process creates when it first renders."""
        return {name: value for name, value in vars(self).items() if name != "_gaussian_tensors"}

    def render(self, poses: Array, camera: Camera) -> RenderOutput:
        """Implement `World.render`."""
        torch, rasterization = _import_gsplat()
        view_matrices = _to_cuda(compute_view_matrices(poses, camera, self.config))
        intrinsics = _to_cuda(compute_intrinsics(camera)[None])
        images = []
        # One view per call, because memory grows with the number of visible Gaussians in each view.
        for view_matrix in view_matrices:
            color_and_depth, alpha, _ = rasterization(
                **self._gaussian_tensors,
                viewmats=view_matrix[None],
                Ks=intrinsics,
                width=camera.width,
                height=camera.height,
                sh_degree=math.isqrt(self.gaussians.harmonics.shape[1]) - 1,
                near_plane=NEAR_PLANE_METERS / self.config.scale,
                render_mode="RGB+ED",
            )
            images.append(torch.cat([color_and_depth, alpha], dim=-1))
        colors, z_depths, alphas = np.split(torch.cat(images).cpu().numpy(), [3, 4], axis=-1)
        colors = (255 * np.clip(colors + (1 - alphas) * SKY_COLOR, 0, 1)).round().astype(np.uint8)
        ray_depths = z_depths[..., 0] * self.config.scale * np.linalg.norm(camera.compute_rays(), axis=-1)
        return RenderOutput(colour=colors, depth=np.where(alphas[..., 0] >= OPACITY_THRESHOLD, ray_depths, np.inf))

    def clearance(self, points: Array, max_distance: float) -> Array:
        """Implement `World.clearance`, measured from the nearest center of an opaque Gaussian."""
        return self._obstacles.clearance(points, max_distance)

    @cached_property
    def _gaussian_tensors(self) -> dict[str, Any]:
        """The Gaussians, as keyword arguments of `gsplat.rasterization`."""
        return {
            "means": _to_cuda(self.gaussians.means),
            "quats": _to_cuda(self.gaussians.rotations),
            "scales": _to_cuda(self.gaussians.scales),
            "opacities": _to_cuda(self.gaussians.opacities),
            "colors": _to_cuda(self.gaussians.harmonics),
        }


def read_gaussians(path: Path) -> Gaussians:
    """Read the uncompressed PLY file `path`, and drop the Gaussians that have a NaN or infinite value."""
    with report_parse_errors(path, "a PLY file of Gaussians"):
        is_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES or b"packed_position" in read_ply_header(path)
        require(not is_compressed, f"{path} is a compressed splat. Convert it with `splat-transform IN OUT.ply`.")
        vertices = load_ply_fields(path)["elements"]["vertex"]
    properties = vertices["properties"]
    missing_names = [name for names in REQUIRED_PROPERTIES.values() for name in names if name not in properties]
    require(not missing_names, f"{path} is not a Gaussian splat: it has no {', '.join(missing_names)} property.")
    rest_count = sum(name.startswith("f_rest_") for name in properties)
    require(rest_count in (0, 9, 24, 45), f"{path} has {rest_count} f_rest properties, expected 0, 9, 24 or 45.")

    def stack_columns(names: list[str]) -> Array:
        return np.column_stack([vertices["data"][name] for name in names])

    means = stack_columns(REQUIRED_PROPERTIES["means"])
    rotations = stack_columns(REQUIRED_PROPERTIES["rotations"])
    with np.errstate(over="ignore"):
        scales = np.exp(stack_columns(REQUIRED_PROPERTIES["log_scales"]))
        opacities = expit(stack_columns(REQUIRED_PROPERTIES["opacity_logits"])[:, 0])
    rest_names = [f"f_rest_{index}" for index in range(rest_count)]
    coefficients = stack_columns(REQUIRED_PROPERTIES["coefficients"] + rest_names)
    # The f_rest properties are channel-major: all red coefficients, then all green, then all blue.
    higher_orders = coefficients[:, 3:].reshape(len(coefficients), 3, -1).swapaxes(1, 2)
    harmonics = np.concatenate([coefficients[:, None, :3], higher_orders], axis=1)
    is_finite = find_finite_rows([means, rotations, scales, opacities, harmonics], path, "Gaussians")
    return Gaussians(
        means=means[is_finite],
        rotations=rotations[is_finite],
        scales=scales[is_finite],
        opacities=opacities[is_finite],
        harmonics=harmonics[is_finite],
    )


def compute_view_matrices(poses: Array, camera: Camera, config: SceneAssetConfig) -> Array:
    """Return the [poses, 4, 4] transforms from the frame of `config.file` to that of `camera` at `poses`.

    The camera frame is OpenCV's: x right, y down and z forward. The camera is transformed instead of the scene,
    because rotating the scene would require rotating its spherical harmonics.
    """
    matrices = np.tile(np.eye(4), (len(poses), 1, 1))
    for matrix, pose in zip(matrices, poses, strict=True):
        axes = camera.compute_axes(pose[3])
        matrix[:3, :3] = axes @ config.rotation
        matrix[:3, 3] = -axes @ pose[:3] / config.scale
    return matrices


def compute_intrinsics(camera: Camera) -> Array:
    """Return the 3x3 pinhole intrinsics matrix of `camera`."""
    focal_length = camera.focal_length
    return np.array([[focal_length, 0, camera.width / 2], [0, focal_length, camera.height / 2], [0, 0, 1]])


def _to_cuda(values: Array) -> Any:
    import torch

    return torch.tensor(values, dtype=torch.float32, device="cuda")


def _import_gsplat() -> tuple[Any, Any]:
    """Return the `torch` module and `gsplat.rasterization`."""
    import torch

    require(
        torch.cuda.is_available(),
        "Rendering a splat requires a CUDA device, and none is available. Use a mesh of the site instead.",
    )
    try:
        from gsplat import rasterization
    except ImportError as error:
        raise UserError("Rendering a splat requires gsplat. Install flyvla with its `splat` extra.") from error
    return torch, rasterization
