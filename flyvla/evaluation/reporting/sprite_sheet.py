"""Packs an episode's frames into one WebP image, so that a long evaluation retains no uncompressed frames."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from flyvla.geometry import Array

MAX_FRAME_SIDE = 256
# Longer episodes are subsampled. WebP's limit of 16,383 pixels per side would allow 3,969 frames.
MAX_FRAME_COUNT = 256


@dataclass(frozen=True)
class SpriteSheet:
    """The frames that the report animates for one episode."""

    webp: bytes  # a grid of frames in row-major order
    column_count: int
    frame_size: tuple[int, int]  # width and height
    poses: Array  # [frames, 4], the pose at which each frame was captured


def select_frame_indices(frame_count: int) -> list[int]:
    """Return up to `MAX_FRAME_COUNT` evenly spaced indices below `frame_count`, including the first and the last."""
    return np.linspace(0, frame_count - 1, min(frame_count, MAX_FRAME_COUNT)).round().astype(int).tolist()


def pack_sprite_sheet(images: Sequence[Array], poses: Array) -> SpriteSheet:
    """Subsample, downscale and tile `images`, which were captured at `poses`."""
    indices = select_frame_indices(len(images))
    frames = [Image.fromarray(images[index]) for index in indices]
    for frame in frames:
        frame.thumbnail((MAX_FRAME_SIDE, MAX_FRAME_SIDE))
    width, height = frames[0].size
    column_count = math.ceil(math.sqrt(len(frames)))
    row_count = math.ceil(len(frames) / column_count)
    sheet = Image.new("RGB", (column_count * width, row_count * height))
    for index, frame in enumerate(frames):
        row, column = divmod(index, column_count)
        sheet.paste(frame, (column * width, row * height))
    return SpriteSheet(
        webp=encode_webp(sheet), column_count=column_count, frame_size=(width, height), poses=poses[indices]
    )


def encode_webp(image: Image.Image) -> bytes:
    """Return `image` as lossy WebP."""
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=85, method=2)
    return buffer.getvalue()
