"""Each row of a pose table is matched with the correct image or video frame."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from flyvla.datamodules.readers.flights import FlightLogReader
from flyvla.datamodules.readers.splits import SplitConfig

FRAME_COUNT = 24


@pytest.fixture
def flight_directory(write_flights, tmp_path):
    directory = write_flights(tmp_path, ["oak"], FRAME_COUNT) / "oak"
    for path in directory.glob("*.png"):
        path.unlink()
    return directory


def scan_flight(directory):
    return FlightLogReader(SplitConfig(str(directory.parent), held_out={})).scan_split("train")


def create_frame(index):
    """The top left quarter encodes `index`, and the rest is white."""
    image = Image.new("RGB", (64, 32), "white")
    image.paste((8 * index,) * 3, (0, 0, 32, 16))
    return image


def read_index(image):
    return round(image.getpixel((8, 8))[0] / 8)


def write_video(path, container_format=None, parameters="", configure=lambda stream: None):
    with av.open(path, "w", container_format) as container:
        options = {"x264-params": f"keyint=6:min-keyint=6:scenecut=0:bframes=3:b-adapt=0:qp=5{parameters}"}
        stream = container.add_stream("libx264", 30, width=64, height=32, options=options)
        configure(stream)
        for index in range(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_image(create_frame(index))))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    "format_name",
    [
        lambda index: f"{1700000000 + index / 4}",
        lambda index: f"{round(1700000000.013 + index * 0.0333, 4)}",
        lambda index: f"IMG_{120000 + index // 2}{' (1)' * (index % 2)}",
        lambda index: f"clip1.{index}",
    ],
)
def test_images_are_sorted_by_numbers_in_file_names(flight_directory, format_name):
    for index in range(FRAME_COUNT):
        create_frame(index).save(flight_directory / f"{format_name(index)}.png")
    (episode,) = scan_flight(flight_directory).episodes
    assert list(map(read_index, episode.pictures())) == list(range(FRAME_COUNT))


def test_images_with_duplicate_numbers_are_rejected(flight_directory):
    for name in [*range(FRAME_COUNT - 1), "07"]:
        create_frame(0).save(flight_directory / f"{name}.png")
    assert "7.png has the same number" in scan_flight(flight_directory).format_summary()


@pytest.mark.parametrize(
    ("container_format", "parameters"),
    [("mp4", ""), ("mp4", ":open-gop=1"), ("avi", ""), ("mpegts", ""), ("matroska", ":open-gop=1")],
)
def test_video_frames_match_rows_in_sequential_and_random_access(flight_directory, container_format, parameters):
    write_video(flight_directory / "clip.mp4", container_format, parameters)
    (episode,) = scan_flight(flight_directory).episodes
    expected = list(range(FRAME_COUNT))
    assert list(map(read_index, episode.pictures())) == expected
    assert [read_index(episode.load_image(index)) for index in expected] == expected


def test_anamorphic_video_has_display_size(flight_directory):
    def set_pixel_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    write_video(flight_directory / "clip.mp4", configure=set_pixel_aspect_ratio)
    (episode,) = scan_flight(flight_directory).episodes
    assert (episode.camera.width, episode.camera.height) == episode.load_image(3).size == (96, 32)


@pytest.mark.parametrize("rotation", [0, 90])
def test_mirrored_video_follows_display_matrix(flight_directory, rotation):
    write_video(
        flight_directory / "clip.mp4", configure=lambda stream: stream.set_display_rotation(rotation, hflip=True)
    )
    (episode,) = scan_flight(flight_directory).episodes
    expected = np.fliplr(np.rot90(create_frame(0), rotation // 90))
    np.testing.assert_allclose(np.asarray(episode.load_image(0), float), expected, atol=20)


def test_decoder_version_invalidates_cached_frames(flight_directory, tmp_path_factory, monkeypatch):
    write_video(flight_directory / "clip.mp4")
    config = SplitConfig(str(flight_directory.parent), held_out={}, cache=str(tmp_path_factory.mktemp("cache")))
    with monkeypatch.context() as patch:
        patch.setattr("flyvla.datamodules.frame_loaders.VIDEO_DECODER_VERSION", 1)
        patch.setattr("flyvla.datamodules.video._convert_to_image", lambda *_: create_frame(0))
        assert read_index(FlightLogReader(config).read("train")[0].load_image(5)) == 0
    assert read_index(FlightLogReader(config).read("train")[0].load_image(5)) == 5
