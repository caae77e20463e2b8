import time

import cv2
import numpy as np
import pytest

from flyvla.aircraft.camera import VideoCapture
from flyvla.errors import UserError


def test_video_file_plays_at_its_frame_rate(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "video.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (32, 16))
    for brightness in range(0, 250, 5):
        writer.write(np.full((16, 32, 3), brightness, np.uint8))
    writer.release()
    with VideoCapture(str(tmp_path / "video.avi"), delay=0.2) as capture:
        time.sleep(0.5)
        frame = capture.latest_frame
        assert capture.size == (32, 16) and 0 < frame.image.mean() < 150
        assert frame.arrival_time - frame.exposure_time == pytest.approx(0.2)


def test_missing_video_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match="returned no frame"), VideoCapture(str(tmp_path / "missing.avi"), delay=0):
        pass
