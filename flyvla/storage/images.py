"""Image decoding, conversion to 8 bits per channel, and resizing."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from flyvla.errors import UserError, require

MAX_SIDE = 2048
# The minimum range of a 16-bit or float image, as a fraction of full scale. 12-bit data in 16 bits is just below it.
MIN_CONTRAST = 1 / 16


class ImageDecodeError(UserError):
    """One image is invalid. Episodes that do not use it may still be valid."""


def open_image(
    source: Path | IO[bytes],
    name: str | None = None,
    formats: tuple[str, ...] | None = None,
    max_pixels: float = math.inf,
) -> Image.Image:
    """Decode the file or stream `source`, apply its EXIF orientation, and convert it to 8 bits per channel.

    Errors refer to the image as `name`, by default its path. `formats` restricts Pillow's decoders.
    An image with more than `max_pixels` pixels is rejected before it is decoded.
    """
    name = str(name or source)
    try:
        with Image.open(source, formats=formats) as image:
            pixel_count = image.width * image.height
            require(pixel_count <= max_pixels, f"{name} has {pixel_count:,} pixels, expected at most {max_pixels:,}.")
            return normalize_image(image, name)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ImageDecodeError(f"{name} cannot be read as an image: {_format_cause(error)}.") from error


def normalize_image(image: Image.Image, name: str = "The image") -> Image.Image:
    """Return `image` with its EXIF orientation applied and 8 bits per channel, without modifying it.

    Errors refer to the image as `name`.
    """
    _load_pixels(image)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    return _convert_to_8_bits(image, name) if image.mode.startswith(("I", "F")) else image


def resize_image(image: Image.Image, size: Sequence[int]) -> Image.Image:
    """Return `image` as RGB at `size`, which is `(width, height)`. Another aspect ratio is stretched, not cropped."""
    width, height = size
    image = normalize_image(image)
    rgb_image = image if image.mode == "RGB" else image.convert("RGB")
    # `reducing_gap` first averages blocks of pixels, down to twice the target size, which is faster for a large image.
    return rgb_image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2.0)


def require_rgb_array(frame: np.ndarray) -> None:
    """Raise a UserError unless `frame` is a non-empty uint8 array of shape `[height, width, 3]`."""
    require(
        frame.dtype == np.uint8 and frame.shape[2:] == (3,) and frame.size,
        f"The frame is {frame.dtype} of shape {frame.shape}, expected RGB bytes: uint8 [height, width, 3].",
    )


def require_image_size(size: list[int]) -> None:
    """Raise a UserError unless `size` is `[width, height]`, each from 1 to `MAX_SIDE`."""
    require(
        len(size) == 2 and all(0 < side <= MAX_SIDE for side in size),
        f"image_size is {size}, expected [width, height] of at most {MAX_SIDE}.",
    )


def _format_cause(error: Exception) -> str:
    if isinstance(error, Image.UnidentifiedImageError):
        return "the data is corrupt or in an unknown format"
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def _load_pixels(image: Image.Image) -> None:
    """Load `image` without memory mapping.

    Pillow memory-maps an uncompressed TIFF that has a `filename`, with the wrong stride if it is rotated.
    """
    if isinstance(image, ImageFile.ImageFile):
        filename = image.filename
        image.filename = ""
        try:
            image.load()
        finally:
            image.filename = filename


def _convert_to_8_bits(image: Image.Image, name: str) -> Image.Image:
    """Scale by the full range of `image.mode`. Min-max scaling would differ between frames, and `convert` clips."""
    pixels = np.asarray(image)
    full_scale = 1 if image.mode == "F" else 65535
    minimum = float(pixels.min())
    maximum = float(pixels.max())
    description = f"{name} has pixel values from {minimum:g} to {maximum:g}"
    remedy = "Convert all images to 8 bits with one fixed scale, for training and for inference."
    if not 0 <= minimum <= maximum <= full_scale:
        raise ImageDecodeError(f"{description}, expected 0 to {full_scale}. {remedy}")
    if 0 < maximum - minimum < MIN_CONTRAST * full_scale:
        raise ImageDecodeError(
            f"{description} on a scale of 0 to {full_scale}, so it is nearly blank at 8 bits. {remedy}"
        )
    return Image.fromarray((np.rint(pixels * 255) if image.mode == "F" else pixels >> 8).astype(np.uint8))
