import numpy as np
import pytest
from PIL import ExifTags, Image

from flyvla.errors import UserError
from flyvla.storage.images import open_image, resize_image

RAMP = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (32, 1))


@pytest.mark.parametrize(
    ("pixels", "suffix"),
    [
        (RAMP, "png"),
        (RAMP, "tif"),
        (RAMP.astype(np.uint16) * 257, "png"),
        (RAMP.astype(np.int32) * 257, "tif"),
        (RAMP.astype(np.float32) / 255, "tif"),
    ],
)
def test_pillow_image_and_its_file_give_same_pixels(tmp_path, pixels, suffix):
    path = tmp_path / f"frame.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif)
    with Image.open(path) as image:
        # `image` is used twice to detect mutation, and the result is resized again to detect a second rotation.
        for source in (image, image, open_image(path), resize_image(image, (64, 32))):
            np.testing.assert_array_equal(np.asarray(resize_image(source, (64, 32)))[..., 0], RAMP)


@pytest.mark.parametrize(
    ("minimum", "maximum", "dtype", "message"),
    [
        (0, 1023, np.uint16, "0 to 1023 .* nearly blank"),
        (0, 4095, np.uint16, "nearly blank"),
        (7450, 7650, np.uint16, "nearly blank"),
        (0, 255, np.float32, "expected 0 to 1"),
        (0, np.nan, np.float32, "expected 0 to 1"),
        (-5, 60000, np.int32, "expected 0 to 65535"),
    ],
)
def test_out_of_range_or_low_contrast_image_is_rejected(tmp_path, minimum, maximum, dtype, message):
    Image.fromarray(np.linspace(minimum, maximum, 128).astype(dtype)[None]).save(tmp_path / "frame.tif")
    with pytest.raises(UserError, match=rf"frame\.tif .*{message}"):
        open_image(tmp_path / "frame.tif")


def test_open_image_converts_bit_depth_and_applies_exif_orientation(tmp_path):
    ramp = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    Image.fromarray(ramp.astype(np.uint16) * 257).save(tmp_path / "16-bit.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(ramp)).save(tmp_path / "rotated.png", exif=exif)
    for name in ("16-bit.png", "rotated.png"):
        np.testing.assert_array_equal(open_image(tmp_path / name), ramp)


def test_truncated_image_error_names_file(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "truncated.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "truncated.png").read_bytes()[:500])
    with pytest.raises(UserError, match=r"truncated\.png cannot be read"):
        open_image(tmp_path / "truncated.png")
