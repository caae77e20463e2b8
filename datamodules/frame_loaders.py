"""Lazy image sequences backed by files, Parquet, video or a renderer.

Each has an `identity`, whose repr changes when its images change, and which enters cache keys.
"""

import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet

from flyvla.datamodules.video import VideoIndex, decode_video
from flyvla.episode import Camera, Frames
from flyvla.geometry import Array
from flyvla.storage.cache import get_file_fingerprint
from flyvla.storage.images import ImageDecodeError, open_image
from flyvla.worlds import RenderOutput, World

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".avi", ".webm", ".m4v", ".ts", ".mts")
# Increment it when decoding changes, to invalidate cached frames.
VIDEO_DECODER_VERSION = 2


@dataclass(frozen=True)
class FileImages:
    """Images with one file per frame."""

    directory: str
    file_names: Sequence[str]  # relative to `directory`

    @property
    def identity(self) -> object:
        """The name and fingerprint of each file."""
        return [(name, get_file_fingerprint(Path(self.directory, name))) for name in self.file_names]

    def __getitem__(self, index: int) -> Image.Image:
        return open_image(Path(self.directory, self.file_names[index]))


@dataclass(frozen=True)
class ParquetImages:
    """Images in the `image` column of Parquet files, in the encoding of the `datasets` library."""

    paths: Sequence[str]
    locations: Array  # [frames, 2], an index into `paths` and a row of that file

    @property
    def identity(self) -> object:
        """The file fingerprints and the locations."""
        return list(map(get_file_fingerprint, self.paths)), self.locations.tolist()

    def __getitem__(self, index: int) -> Image.Image:
        return next(self._read_images(self.locations[[index]]))

    def __iter__(self) -> Iterator[Image.Image]:
        return self._read_images(self.locations)

    def _read_images(self, locations: Array) -> Iterator[Image.Image]:
        for file_index, file_locations in itertools.groupby(locations.tolist(), lambda location: location[0]):
            path = self.paths[file_index]
            loaded_group = None
            try:
                with parquet.ParquetFile(path) as file:
                    row_counts = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
                    group_starts = np.cumsum([0, *row_counts])
                    for _, row in file_locations:
                        group = int(np.searchsorted(group_starts, row, "right")) - 1
                        if group != loaded_group:
                            cells = file.read_row_group(group, columns=["image"])["image"]
                            loaded_group = group
                        cell = cells[row - group_starts[group]].as_py()
                        encoded = cell["bytes"] if isinstance(cell, dict) else cell
                        yield open_image(io.BytesIO(encoded or b""), f"Row {row} of {path}")
            except (OSError, pyarrow.ArrowException) as error:
                raise ImageDecodeError(f"{path} cannot be read: {error}") from error


@dataclass(frozen=True)
class VideoImages:
    """Selected frames of a video."""

    video: VideoIndex
    frame_indices: Array  # [frames], ascending

    @property
    def identity(self) -> object:
        """The decoder version, the file fingerprint and the frame indices."""
        return VIDEO_DECODER_VERSION, get_file_fingerprint(self.video.path), self.frame_indices.tolist()

    def __getitem__(self, index: int) -> Image.Image:
        (image,) = decode_video(self.video, [self.frame_indices[index]])
        return image

    def __iter__(self) -> Iterator[Image.Image]:
        return decode_video(self.video, self.frame_indices.tolist())


@dataclass(frozen=True)
class RenderedImages:
    """Images that `world` renders at `poses` on access."""

    world: World
    poses: Array
    camera: Camera
    layer: str = "colour"  # a field of `RenderOutput`

    @property
    def identity(self) -> object:
        """The identity of the world. The episode's fingerprints cover the poses and the camera."""
        return self.world.identity

    def __getitem__(self, index: int) -> Image.Image:
        output = _render_pose(self.world, tuple(self.poses[index]), self.camera)
        return Image.fromarray(getattr(output, self.layer)[0])


def create_rendered_frames(
    world: World, steps: Array, poses: Array, camera: Camera, with_landmark_ids: bool = False
) -> Frames:
    """Return frames for `steps` that `world` renders lazily at `poses` through `camera`.

    With `with_landmark_ids`, they also have segmentation images.
    """
    landmark_ids = RenderedImages(world, poses, camera, layer="landmark_ids") if with_landmark_ids else None
    return Frames(steps=steps, poses=poses, images=RenderedImages(world, poses, camera), landmark_ids=landmark_ids)


# The layers of one pose are requested consecutively, and several threads do so at once.
@lru_cache(maxsize=32)
def _render_pose(world: World, pose: tuple[float, ...], camera: Camera) -> RenderOutput:
    return world.render(np.array([pose]), camera)
