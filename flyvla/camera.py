"""Reprojection between pinhole cameras, shared by training, evaluation and flight.

A policy's view is the camera whose whole image, resized, is the model's input. A `Camera` describes geometry only:
an image from it may have been resized to any resolution.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from PIL import Image

from flyvla.episode import Camera
from flyvla.errors import UserError, require
from flyvla.geometry import Array
from flyvla.storage.images import normalize_image, resize_image

# A view may extend this fraction of the image size past an edge, whose pixels are then repeated.
MAX_OVERHANG = 0.02
# In normalized image coordinates. It absorbs sizes that were rounded to whole pixels, such as 854 by 480 for 16:9.
GEOMETRY_TOLERANCE = 1e-3
# A perspective transform does not filter, so it samples this many pixels per output pixel, which are then averaged.
SUPERSAMPLING = 3
UNIT_CORNERS = np.array([[0.0, 0, 1], [1, 0, 1], [0, 1, 1], [1, 1, 1]])


def create_camera(fov: float, pitch: float, size: Sequence[int]) -> Camera:
    """Return a camera from its horizontal `fov` and upward `pitch` in degrees, and its `size`, (width, height)."""
    require(
        1 <= fov < 180 and abs(pitch) <= 90,
        f"--fov must be 1 to 179 degrees, and --pitch -90 to 90. Got --fov {fov:g} and --pitch {pitch:g}.",
    )
    width, height = size
    return Camera(fov=math.radians(fov), pitch=math.radians(pitch), width=width, height=height)


def create_optional_camera(fov: float | None, pitch: float, size: Sequence[int]) -> Camera | None:
    """Return `create_camera(fov, pitch, size)`, or None if `fov` is None."""
    require(fov is not None or pitch == 0, "--pitch needs --fov, the horizontal field of view.")
    return None if fov is None else create_camera(fov, pitch, size)


def crop_camera(camera: Camera, aspect_ratio: float) -> Camera:
    """Return the largest centered crop of `camera` whose width over height is `aspect_ratio`."""
    width = min(camera.width, round(camera.height * aspect_ratio))
    height = min(camera.height, round(camera.width / aspect_ratio))
    fov = camera.fov if width == camera.width else 2 * math.atan(width / 2 / camera.focal_length)
    return replace(camera, fov=fov, width=max(width, 1), height=max(height, 1))


@lru_cache(maxsize=4096)
def has_same_geometry(camera: Camera, view: Camera) -> bool:
    """Return whether `camera` and `view` see the same rays, at any resolution."""
    return bool(np.abs(_project_corners(camera, view) - UNIT_CORNERS[:, :2]).max() <= GEOMETRY_TOLERANCE)


def find_view(camera: Camera, views: Sequence[Camera]) -> Camera | None:
    """Return the best of `views` that `camera` covers, or None: by equal geometry, nearest pitch, then largest area."""
    covered = [view for view in views if _covers_view(camera, view)]

    def compute_sort_key(view: Camera) -> tuple[bool, float, float]:
        area = view.width * view.height / view.focal_length**2
        return not has_same_geometry(camera, view), abs(view.pitch - camera.pitch), -area

    return min(covered, key=compute_sort_key, default=None)


def require_view(camera: Camera, views: Sequence[Camera]) -> Camera:
    """Return `find_view(camera, views)`, or raise a UserError if `camera` covers none of `views`."""
    if view := find_view(camera, views):
        return view
    raise UserError(
        f"The camera sees {describe_camera(camera)}, which does not cover what the policy was trained with: "
        f"{'; '.join(map(describe_camera, views))}. Use a wider lens, tilt it, or fine-tune with this camera."
    )


def describe_camera(camera: Camera) -> str:
    """Return the fields of view and the pitch of `camera` in degrees, as text."""
    vertical_fov = 2 * math.atan(camera.height / 2 / camera.focal_length)
    horizontal, vertical, pitch = map(math.degrees, (camera.fov, vertical_fov, camera.pitch))
    return f"{horizontal:.0f} by {vertical:.0f} degrees at a pitch of {pitch:.0f}"


def fit_image(image: Image.Image, camera: Camera | None, views: Sequence[Camera], size: Sequence[int]) -> Image.Image:
    """Return the model input of `size` for `image` from `camera`.

    Without `camera`, the image is cropped to the nearest aspect ratio among `views`. An image that already has
    `size` is treated as a model input. A policy without `views` is untrained, and gets square pixels.
    """
    image = normalize_image(image)
    if camera and views:
        return reproject_image(image, camera, require_view(camera, views), size)
    if image.size == tuple(size):
        return resize_image(image, size)
    # A centered crop does not depend on the field of view.
    camera = camera or Camera(fov=math.pi / 2, pitch=0.0, width=image.width, height=image.height)
    ratios = [view.width / view.height for view in views] or [size[0] / size[1]]
    nearest = min(ratios, key=lambda ratio: abs(math.log(ratio * camera.height / camera.width)))
    return reproject_image(image, camera, crop_camera(camera, nearest), size)


def reproject_image(image: Image.Image, camera: Camera, view: Camera, size: Sequence[int]) -> Image.Image:
    """Reproject `image` from `camera` to `view`, and return it in RGB at `size`. `camera` must cover `view`."""
    if has_same_geometry(camera, view):
        return resize_image(image, size)
    image = image if image.mode == "RGB" else image.convert("RGB")
    width, height = size
    corners = _project_corners(camera, view)
    if camera.pitch == view.pitch and np.abs(corners - 0.5).max() <= 0.5 + GEOMETRY_TOLERANCE:
        box = (corners[[0, 3]].clip(0, 1) * image.size).round(6).ravel().tolist()
        return image.resize((width, height), Image.Resampling.BICUBIC, tuple(box), reducing_gap=2.0)
    sampled_size = width * SUPERSAMPLING, height * SUPERSAMPLING
    factors = np.maximum(np.ptp(corners, axis=0) * image.size // sampled_size, 1).astype(int).tolist()
    reduced = image.resize((image.width // factors[0], image.height // factors[1]), Image.Resampling.BOX)
    warped = warp_image(reduced, camera=camera, view=view, size=sampled_size, resample=Image.Resampling.BICUBIC)
    return resize_image(warped, size)


def warp_image(
    image: Image.Image, camera: Camera, view: Camera, size: Sequence[int], resample: Image.Resampling
) -> Image.Image:
    """Sample `image` from `camera` with the filter `resample`, once for each pixel of `view` at `size`."""
    margin = math.ceil(MAX_OVERHANG * max(image.size)) + 2
    pixels = np.asarray(image)
    padded = Image.fromarray(np.pad(pixels, [(margin, margin)] * 2 + [(0, 0)] * (pixels.ndim - 2), mode="edge"))
    to_padded = np.array([[image.width, 0, margin], [0, image.height, margin], [0, 0, 1]])
    matrix = to_padded @ _compute_homography(camera, view) / (size[0], size[1], 1)
    coefficients = (matrix / matrix[2, 2]).ravel()[:8].tolist()
    return padded.transform((size[0], size[1]), Image.Transform.PERSPECTIVE, coefficients, resample)


@lru_cache(maxsize=4096)
def _covers_view(camera: Camera, view: Camera) -> bool:
    return bool(np.abs(_project_corners(camera, view) - 0.5).max() <= 0.5 + MAX_OVERHANG)


def _project_corners(camera: Camera, view: Camera) -> Array:
    """Return the corners of `view` in normalized coordinates of `camera`, or NaN for those behind it."""
    return camera.project(UNIT_CORNERS @ _compute_ray_matrix(view).T)


def _compute_homography(camera: Camera, view: Camera) -> Array:
    """Return the matrix from normalized coordinates of `view` to those of `camera`."""
    return np.linalg.solve(_compute_ray_matrix(camera), _compute_ray_matrix(view))


def _compute_ray_matrix(camera: Camera) -> Array:
    """Return the matrix from homogeneous normalized image coordinates to directions in the body frame."""
    centered = [
        [camera.width, 0, -camera.width / 2],
        [0, camera.height, -camera.height / 2],
        [0, 0, camera.focal_length],
    ]
    return camera.compute_axes().T @ np.array(centered)
