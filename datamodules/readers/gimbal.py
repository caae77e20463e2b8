"""Reprojection of frames from a tilting gimbal to the fixed camera of an episode."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL.Image import Image

from flyvla.camera import find_view, reproject_image
from flyvla.episode import Camera, ImageSequence, get_image_identity, iterate_images
from flyvla.errors import UserError
from flyvla.geometry import Array

# Pitches within this range count as constant.
PITCH_TOLERANCE = math.radians(1)
# The smallest usable view, as a fraction of the image's width and height.
MIN_VIEW_SCALE = 0.5


@dataclass(frozen=True)
class StabilizedImages:
    """Images that were taken at varying `pitches`, reprojected to `view` on access."""

    images: ImageSequence
    camera: Camera  # its pitch is replaced by each of `pitches`
    pitches: Array  # [frames]
    view: Camera

    @property
    def identity(self) -> object:
        """The identity of `images` and the reprojection parameters, or None if `images` has no identity."""
        source_identity = get_image_identity(self.images)
        return source_identity and (source_identity, self.camera, self.pitches.tolist(), self.view)

    def __getitem__(self, index: int) -> Image:
        return self._reproject_image(self.images[index], self.pitches[index])

    def __iter__(self) -> Iterator[Image]:
        return map(self._reproject_image, iterate_images(self.images, len(self.pitches)), self.pitches)

    def _reproject_image(self, image: Image, pitch: float) -> Image:
        size = self.view.width, self.view.height
        return reproject_image(image, replace(self.camera, pitch=float(pitch)), self.view, size)


def stabilize_pitch(
    images: ImageSequence, camera: Camera, pitches: Array, table_path: Path
) -> tuple[ImageSequence, Camera]:
    """Reproject `images`, taken by `camera` at `pitches`, to the widest fixed view that all of them cover.

    Return the images and that view. `table_path` is named in the error if the pitch range is too large.
    """
    min_pitch = float(pitches.min())
    max_pitch = float(pitches.max())
    centered = replace(camera, pitch=(min_pitch + max_pitch) / 2)
    if max_pitch - min_pitch <= PITCH_TOLERANCE:
        return images, centered
    for scale in np.linspace(1, MIN_VIEW_SCALE, 51):
        view = replace(centered, fov=2 * math.atan(scale * math.tan(camera.fov / 2)))
        if all(find_view(replace(camera, pitch=pitch), [view]) for pitch in (min_pitch, max_pitch)):
            return StabilizedImages(images=images, camera=camera, pitches=pitches, view=view), view
    raise UserError(
        f"{table_path}: gimbal_pitch ranges from {math.degrees(min_pitch):.0f} to {math.degrees(max_pitch):.0f} "
        "degrees, so the frames overlap by less than half. Split the flight where the gimbal tilts."
    )
