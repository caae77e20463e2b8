"""Frame-accurate video decoding with PyAV."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from flyvla.errors import UserError
from flyvla.geometry import Array
from flyvla.storage.images import ImageDecodeError


@dataclass(frozen=True)
class VideoIndex:
    """The presentation timestamps of a video's frames and keyframes."""

    path: Path
    timestamps: Array  # [frames], ascending, in units of `time_base`
    time_base: float  # seconds
    keyframes: list[int]  # timestamps, ascending; empty if timestamps do not identify frames

    @property
    def seconds(self) -> Array:
        """The time of each frame in seconds. The intervals may vary."""
        return self.timestamps * self.time_base


def index_video(path: Path) -> VideoIndex:
    """List the frames of the video at `path` without decoding them."""
    with _open_video(path) as (container, stream):
        packets = [
            (packet.pts, packet.is_keyframe, packet.is_discard)
            for packet in container.demux(stream)
            if packet.pts is not None
        ]
        time_base = float(stream.time_base)
        reorders_frames = stream.codec_context.has_b_frames
    keyframes = sorted(pts for pts, is_keyframe, _ in packets if is_keyframe)
    # Frames before the first keyframe depend on data that the file does not contain.
    timestamps = [pts for pts, _, is_discard in packets if keyframes and pts >= keyframes[0] and not is_discard]
    if not timestamps:
        raise ImageDecodeError(f"{path} has no decodable frames with timestamps. Re-encode it with ffmpeg.")
    # AVI stores no presentation times, so FFmpeg numbers B-frames in decoding order.
    is_decoding_order = reorders_frames and timestamps == sorted(timestamps)
    is_seekable = not is_decoding_order and len(set(timestamps)) == len(timestamps)
    has_discarded_frames = any(is_discard for *_, is_discard in packets)
    return VideoIndex(
        path=path,
        timestamps=np.sort(timestamps),
        time_base=time_base,
        keyframes=keyframes if is_seekable or has_discarded_frames else [],
    )


def decode_video(video: VideoIndex, frame_indices: Sequence[int]) -> Iterator[Image.Image]:
    """Yield the frames of `video` at the strictly ascending `frame_indices`, as a player displays them."""
    with _open_video(video.path) as (container, stream):
        frames = _decode_frames(video, container, stream, frame_indices[0])
        for expected_index in frame_indices:
            index, frame = next((pair for pair in frames if pair[0] >= expected_index), (None, None))
            if index != expected_index:
                raise ImageDecodeError(f"{video.path} has no decodable frame at {video.seconds[expected_index]:.2f} s.")
            yield _convert_to_image(frame, float(stream.sample_aspect_ratio or 1))


def _decode_frames(video: VideoIndex, container: Any, stream: Any, first_index: int) -> Iterator[tuple[int, Any]]:
    """Yield (index, frame) in presentation order, starting at or before `first_index`."""
    if not video.keyframes:
        yield from enumerate(container.decode(stream))
        return
    keyframe_index = bisect.bisect(video.keyframes, video.timestamps[first_index]) - 1
    if keyframe_index > 1:
        # Demuxers that seek by decoding time can overshoot a presentation time, so seek one keyframe earlier.
        container.seek(video.keyframes[keyframe_index - 1], stream=stream)
    start = video.keyframes[keyframe_index]
    for packet in itertools.dropwhile(lambda packet: packet.pts != start, container.demux(stream)):
        for frame in packet.decode():
            if frame.pts is not None and frame.pts >= video.timestamps[0]:
                yield int(np.searchsorted(video.timestamps, frame.pts)), frame


def _convert_to_image(frame: Any, pixel_aspect_ratio: float) -> Image.Image:
    image = frame.to_image(width=round(frame.width * pixel_aspect_ratio), height=frame.height)
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is not None and np.linalg.det(np.frombuffer(display_matrix, np.int32).reshape(3, 3)[:2, :2]) < 0:
        # `frame.rotation` is the direction of the x axis, so the remaining reflection is that of y.
        image = ImageOps.flip(image)
    return image.rotate(frame.rotation, expand=True)


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        import av
    except ImportError as error:
        raise UserError(f"{path} requires PyAV. Install flyvla with its `video` extra.") from error
    try:
        with av.open(str(path.absolute())) as container:
            if not container.streams.video:
                raise ImageDecodeError(f"{path} has no video stream.")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise ImageDecodeError(f"{path} cannot be read as a video: {error.strerror}.") from error
