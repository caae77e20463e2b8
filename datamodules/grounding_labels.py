"""Labels for the grounding head, computed from the landmark ids that a world renders with each frame."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from flyvla.datamodules.batch import to_float_tensor
from flyvla.episode import Episode
from flyvla.geometry import Array, to_body
from flyvla.head import GroundingTargets

# A landmark that covers a smaller fraction of a cell has too few pixels to be recognized.
MIN_COVERAGE = 0.01


@dataclass(frozen=True)
class GroundingLabel:
    """One sample of `GroundingTargets`."""

    attributes: Array  # [rows, columns, attributes]
    goals: Array  # [rows, columns, 2]
    offsets: Array  # [2, 3]
    boxes: Array  # [2, 4]

    def mirror(self) -> "GroundingLabel":
        """Return the label of the left-right mirror image."""
        return GroundingLabel(
            attributes=self.attributes[:, ::-1],
            goals=self.goals[:, ::-1],
            offsets=self.offsets * (1, -1, 1),
            boxes=self.boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0),
        )


class GroundingLabeler:
    """Labels frames on a grid of `rows` by `columns` cells, with the landmark attributes that occur in `episodes`."""

    def __init__(self, episodes: Iterable[Episode], rows: int, columns: int) -> None:
        combinations = {landmark.attributes for episode in episodes for landmark in episode.landmarks}
        vocabulary = sorted({word for attributes in combinations for word in attributes} - {""})
        self._multi_hot_codes = {attributes: np.isin(vocabulary, attributes) for attributes in combinations}
        self._grid = (rows, columns)

    def build_label(
        self, episode: Episode, frame_index: int, goal_landmarks: Sequence[int] | None = None
    ) -> GroundingLabel:
        """Label frame `frame_index` of `episode`. `goal_landmarks` defaults to the next two landmarks of the route."""
        frames = episode.frames
        landmarks = episode.landmarks
        assert frames and frames.landmark_ids is not None
        pose = frames.poses[frame_index]
        goal_poses = np.zeros((2, 4))
        if goal_landmarks is None:
            leg_index = int(np.searchsorted(episode.arrivals[:-1], frames.steps[frame_index], side="right"))
            goal_landmarks = episode.route[leg_index : leg_index + 2]
            goal_poses[: len(goal_landmarks), :3] = episode.goals[leg_index : leg_index + 2]
        else:
            positions = [(landmarks[index].x, landmarks[index].y, pose[2]) for index in goal_landmarks]
            goal_poses[: len(goal_landmarks), :3] = positions

        landmark_ids = np.asarray(frames.landmark_ids[frame_index])
        rows, columns = self._grid
        height, width = landmark_ids.shape
        y, x = np.nonzero(landmark_ids)
        pixel_landmarks = landmark_ids[y, x] - 1
        pixel_cells = y * rows // height * columns + x * columns // width
        pixel_counts = np.bincount(
            pixel_cells * len(landmarks) + pixel_landmarks, minlength=rows * columns * len(landmarks)
        )
        is_visible = pixel_counts.reshape(rows, columns, -1) > MIN_COVERAGE * landmark_ids.size / (rows * columns)

        goals = np.zeros((rows, columns, 2))
        goals[..., : len(goal_landmarks)] = is_visible[..., goal_landmarks]
        boxes = np.zeros((2, 4))
        for box, landmark_index in zip(boxes, goal_landmarks, strict=False):
            if (mask := pixel_landmarks == landmark_index).any():
                box[:] = [x[mask].min(), y[mask].min(), x[mask].max() + 1, y[mask].max() + 1]
        return GroundingLabel(
            attributes=is_visible @ np.array([self._multi_hot_codes[landmark.attributes] for landmark in landmarks]),
            goals=goals,
            offsets=to_body(goal_poses, pose)[:, :3],
            boxes=boxes / (width, height, width, height),
        )


def stack_grounding_labels(labels: Sequence[GroundingLabel | None]) -> GroundingTargets | None:
    """Stack `labels` into a batch. Return None if the samples have no labels."""
    present = [label for label in labels if label]
    if not present:
        return None
    assert len(present) == len(labels)
    return GroundingTargets(
        attributes=to_float_tensor([label.attributes for label in present]).flatten(1, 2),
        goals=to_float_tensor([label.goals for label in present]).flatten(1, 2),
        offsets=to_float_tensor([label.offsets for label in present]),
        boxes=to_float_tensor([label.boxes for label in present]),
    )
