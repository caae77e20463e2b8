import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from flyvla.camera import create_camera, crop_camera, find_view, fit_image, reproject_image
from flyvla.episode import Camera
from flyvla.errors import UserError
from flyvla.storage.images import resize_image
from flyvla.worlds.city import build_city

VIEW = Camera(np.pi / 2, 0.0, 128, 64)


@pytest.mark.parametrize(("fov", "pitch", "size"), [(110, -10, (320, 240)), (90, 0, (320, 180)), (120, 0, (400, 300))])
def test_reprojected_image_matches_rendering_of_view(fov, pitch, size):
    world = build_city(0)
    pose = np.array([[0.0, 0, 35, 0.4]])
    frame = Image.fromarray(world.render(pose, create_camera(fov, pitch, size)).colour[0])
    expected = world.render(pose, VIEW).colour[0].astype(float)

    def compute_error(declared_fov):
        image = fit_image(frame, create_camera(declared_fov, pitch, size), [VIEW], (128, 64))
        return np.abs(np.array(image) - expected).mean()

    assert compute_error(fov) < 6 and compute_error(fov + 10) > 2 * compute_error(fov)


@given(st.floats(90, 130), st.floats(-15, 15), st.floats(0.15, 0.85), st.floats(0.2, 0.8))
def test_reprojected_point_matches_projection_of_view(fov, pitch, x, y):
    camera = create_camera(fov, pitch, (640, 480))
    assume(find_view(camera, [VIEW]))
    direction = np.array([(x - 0.5) * VIEW.width, (y - 0.5) * VIEW.height, VIEW.focal_length]) @ VIEW.compute_axes()
    image = Image.new("RGB", (640, 480))
    ImageDraw.Draw(image).circle(tuple(camera.project(direction) * image.size - 0.5), 6, fill="white")
    weights = np.array(reproject_image(image, camera, VIEW, (128, 64)))[..., 0].astype(float)
    centroid = [np.average(index + 0.5, weights=weights) for index in np.indices(weights.shape)]
    np.testing.assert_allclose(centroid, [y * 64, x * 128], atol=0.6)


@pytest.mark.parametrize(("fov", "pitch", "size"), [(70, 0, (640, 480)), (100, -45, (640, 480)), (90, 0, (640, 200))])
def test_camera_that_does_not_cover_view_is_rejected(fov, pitch, size):
    with pytest.raises(UserError, match="trained with: 90 by 53 degrees at a pitch of 0"):
        fit_image(Image.new("RGB", size), create_camera(fov, pitch, size), [VIEW], (128, 64))


@pytest.mark.parametrize("size", [(640, 360), (640, 480), (480, 640), (900, 200)])
def test_crop_without_camera_preserves_pixel_aspect_ratio(size):
    image = Image.new("RGB", size)
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), 80, fill="white")
    left, top, right, bottom = fit_image(image, None, [VIEW], (128, 64)).point(lambda value: value // 128).getbbox()
    assert abs((right - left) - (bottom - top)) <= 1


def test_policy_trained_on_stretched_images_gets_stretched_input():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(180, 320, 3), dtype=np.uint8))
    views = [Camera(np.pi / 2, 0.0, 640, 480), Camera(np.pi / 2, 0.0, 1920, 1080)]
    for camera in (None, create_camera(90, 0, image.size)):
        assert fit_image(image, camera, views, (64, 64)) == resize_image(image, (64, 64))


def test_crop_preserves_focal_length():
    cropped = crop_camera(Camera(np.pi / 2, -0.2, 1920, 1080), 1.0)
    assert (cropped.width, cropped.height, cropped.pitch) == (1080, 1080, -0.2) and math.isclose(
        cropped.focal_length, 960
    )


def test_rotated_16_bit_image_is_normalized_before_cropping(tmp_path):
    ramp = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (32, 1))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(ramp).astype(np.uint16) * 257).save(tmp_path / "frame.png", exif=exif)
    with Image.open(tmp_path / "frame.png") as image:
        assert fit_image(image, None, [], (16, 16)) == fit_image(Image.fromarray(ramp), None, [], (16, 16))
