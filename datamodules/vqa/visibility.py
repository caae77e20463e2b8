"""The landmarks that are visible in a frame, computed from its rendered landmark ids."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from flyvla.episode import Camera, Landmark
from flyvla.geometry import Array
from flyvla.vqa import BoundingBox

# In fractions of the image size. A smaller landmark is not recognizable.
MIN_BOX_WIDTH = 0.03
MIN_BOX_HEIGHT = 0.12
# Fractions of a landmark's height at which its vertical axis must be visible. Buildings occlude the lower section.
AXIS_HEIGHT_FRACTIONS = (0.4, 0.5, 0.6, 0.7, 0.8)


@dataclass(frozen=True)
class VisibleLandmark:
    """A landmark that covers at least one pixel of a frame."""

    index: int
    landmark: Landmark
    box: BoundingBox  # of its visible pixels, in fractions of the image size
    distance: float  # horizontal, from the camera to its vertical axis
    is_recognizable: bool  # large enough, not occluded, and not cropped by the left, right or top edge


def find_visible_landmarks(
    landmark_ids: Array, landmarks: tuple[Landmark, ...], pose: Array, camera: Camera
) -> list[VisibleLandmark]:
    """Return the `landmarks` that occur in the image `landmark_ids`, from left to right.

    The image was rendered at `pose` by `camera`, whose pitch must be 0.
    """
    height, width = landmark_ids.shape
    visible_landmarks = []
    for index, slices in enumerate(ndimage.find_objects(landmark_ids)):
        if slices is None:
            continue
        rows, columns = slices
        landmark = landmarks[index]
        box = BoundingBox(
            left=columns.start / width, top=rows.start / height, right=columns.stop / width, bottom=rows.stop / height
        )
        is_recognizable = (
            0 < box.left < box.right - MIN_BOX_WIDTH < 1 - MIN_BOX_WIDTH
            and 0 < box.top < box.bottom - MIN_BOX_HEIGHT
            and _is_axis_visible(landmark_ids, index=index, landmark=landmark, pose=pose, camera=camera)
        )
        distance = math.dist((landmark.x, landmark.y), pose[:2])
        visible_landmarks.append(
            VisibleLandmark(index=index, landmark=landmark, box=box, distance=distance, is_recognizable=is_recognizable)
        )
    return sorted(visible_landmarks, key=lambda visible: visible.box.center_x)


def _is_axis_visible(landmark_ids: Array, index: int, landmark: Landmark, pose: Array, camera: Camera) -> bool:
    x, y, z, yaw = pose.tolist()
    east = landmark.x - x
    north = landmark.y - y
    forward = east * math.cos(yaw) + north * math.sin(yaw)
    left = north * math.cos(yaw) - east * math.sin(yaw)
    height, width = landmark_ids.shape
    pixels_per_meter = width / (2 * math.tan(camera.fov / 2) * max(forward, 1e-3))
    column = math.floor(width / 2 - left * pixels_per_meter)
    rows = [
        math.floor(height / 2 - (fraction * landmark.top - z) * pixels_per_meter) for fraction in AXIS_HEIGHT_FRACTIONS
    ]
    is_in_image = 0 <= column < width and min(rows) >= 0 and max(rows) < height
    return is_in_image and bool(np.all(landmark_ids[rows, column] == index + 1))
