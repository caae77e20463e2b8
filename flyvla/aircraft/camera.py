"""Video capture from the aircraft's camera."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2

from flyvla.errors import UserError
from flyvla.geometry import Array

FIRST_FRAME_TIMEOUT_SECONDS = 20.0
RETRY_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class CapturedFrame:
    """A camera frame with its `time.monotonic` timestamps."""

    image: Array  # BGR
    arrival_time: float
    exposure_time: float

    def to_rgb(self) -> Array:
        """Return the image in RGB channel order."""
        return cv2.cvtColor(self.image, cv2.COLOR_BGR2RGB)


class VideoCapture:
    """A context manager that reads frames continuously on a thread, so that none go stale in OpenCV's queue.

    `source` is an OpenCV device index, a video file or a stream URL. `delay` is the time in seconds from a frame's
    exposure to its arrival.
    """

    latest_frame: CapturedFrame

    def __init__(self, source: str, delay: float) -> None:
        self._source = source
        self._delay = delay
        self._has_frame = threading.Event()
        self._closed = threading.Event()
        self._reader_thread = threading.Thread(target=self._read_frames, daemon=True)

    def __enter__(self) -> "VideoCapture":
        self._reader_thread.start()
        deadline = time.monotonic() + FIRST_FRAME_TIMEOUT_SECONDS
        while not self._has_frame.wait(0.05) and self._reader_thread.is_alive() and time.monotonic() < deadline:
            pass
        if not self._has_frame.is_set():
            self._closed.set()
            # The message omits the source, because a stream URL may contain a password.
            raise UserError(
                "--camera returned no frame. Expected an OpenCV device index, a video file or a stream URL."
            )
        return self

    def __exit__(self, *_: Any) -> None:
        self._closed.set()
        self._reader_thread.join(1.0)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the latest frame, in pixels."""
        height, width, _ = self.latest_frame.image.shape
        return width, height

    def _read_frames(self) -> None:
        is_file = Path(self._source).is_file()
        while not self._closed.is_set():
            capture = cv2.VideoCapture(int(self._source) if self._source.isdecimal() else self._source)
            # A file is played once, at its frame rate.
            frame_interval = 1 / max(capture.get(cv2.CAP_PROP_FPS), 1.0) if is_file else 0.0
            while not self._closed.wait(frame_interval):
                has_image, image = capture.read()
                if not has_image:
                    break
                now = time.monotonic()
                self.latest_frame = CapturedFrame(image, arrival_time=now, exposure_time=now - self._delay)
                self._has_frame.set()
            capture.release()
            if is_file or not self._has_frame.is_set() or self._closed.wait(RETRY_INTERVAL_SECONDS):
                return
