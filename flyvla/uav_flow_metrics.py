"""Metrics for UAV-Flow trajectories, which are a few meters long and may rotate in place or return to the start."""

import re

import numpy as np

from flyvla.dtw import compute_dtw_distance
from flyvla.episode import Episode
from flyvla.geometry import Array, wrap_angle

UAV_FLOW = "uav_flow"
# As in UAV-Flow-Eval/metric.py. The strides are in poses.
MAX_REFERENCE_SAMPLES = 20
DEFAULT_STRIDE = 5
FINE_STRIDE = 2
MOVE_INSTRUCTION = re.compile(r"\d\s*meters? (?:away )?from\b", re.IGNORECASE)

TOLERANCE_FRACTION = 0.25
MIN_POSITION_TOLERANCE = 0.5
MIN_HEADING_TOLERANCE = np.radians(5)


def compute_ndtw(episode: Episode, poses: Array) -> float | None:
    """Return UAV-Flow's nDTW of `poses` on `episode`, or None if the subsampled reference has zero length.

    The official script looks up each task's class in a list that the Parquet files lack, so the class is inferred:
    Turn and Rotate stay in place, only Rotate states an angle, and Move states a distance from an object.
    """
    reference = episode.reference_path
    position_range, heading_range = _compute_errors(reference, reference[0]).max(axis=0)
    is_rotation = position_range < MIN_POSITION_TOLERANCE and heading_range > 0
    if is_rotation:
        uses_fine_stride = not re.search(r"\d", episode.instruction)
    else:
        uses_fine_stride = bool(MOVE_INSTRUCTION.search(episode.instruction))
    stride = FINE_STRIDE if uses_fine_stride else DEFAULT_STRIDE

    def sample_features(path: Array) -> Array:
        relative = path[::stride] - reference[0]
        return np.column_stack([relative[:, :3] * (not is_rotation), np.cos(relative[:, 3])])

    expected = sample_features(reference)[:MAX_REFERENCE_SAMPLES]
    length = np.linalg.norm(np.diff(expected, axis=0), axis=1).sum()
    return float(np.exp(-compute_dtw_distance(expected, sample_features(poses)) / length)) if length else None


def match_checkpoints(reference: Array, poses: Array) -> Array:
    """Return [2, poses]: whether each of `poses` matches the farthest and the last pose of `reference`.

    The tolerances are a fraction of the reference's range, so that staying at the start does not match.
    """
    offsets = _compute_errors(reference, reference[0])
    ranges = offsets.max(axis=0)
    tolerances = np.maximum(TOLERANCE_FRACTION * ranges, (MIN_POSITION_TOLERANCE, MIN_HEADING_TOLERANCE))
    if ranges[0] > MIN_POSITION_TOLERANCE:
        # If the reference translates, only positions are compared.
        tolerances[1] = np.inf
    farthest_index = (offsets / tolerances).max(axis=1).argmax()
    checkpoints = reference[[farthest_index, -1]]
    return np.array([(_compute_errors(poses, checkpoint) <= tolerances).all(axis=1) for checkpoint in checkpoints])


def _compute_errors(poses: Array, target: Array) -> Array:
    """Return [poses, 2]: the distance and the absolute heading difference from `target`."""
    offsets = poses - target
    return np.column_stack([np.linalg.norm(offsets[:, :3], axis=1), np.abs(wrap_angle(offsets[:, 3]))])
