"""Past frames and robot states of recorded episodes, as a pilot would compute them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flyvla.episode import Episode
from flyvla.geometry import Array, compute_arc_lengths
from flyvla.runtime.history import ObservationHistory, limit_execute
from flyvla.runtime.preprocessor import ObservationConfig
from flyvla.waypoints import WaypointConfig

MAX_MEASURED_EPISODES = 500
# Frames whose spacing exceeds `history_spacing` by at most this factor still match it.
SPACING_TOLERANCE = 1.1


@dataclass(frozen=True)
class History:
    """The prompt's frame indices and the robot state at each frame of an episode."""

    frame_indices: Array  # [frames, past frames + 1]; the last column is the current frame
    states: Array  # [frames, state]

    @staticmethod
    def replay(poses: Array, config: ObservationConfig) -> "History":
        """Run the pilot's `ObservationHistory` with `config` over the `poses` of an episode's frames."""
        history = ObservationHistory(config, poses[0], 0)
        frame_indices = []
        states = []
        for index, pose in enumerate(poses):
            history.observe(pose, index)
            frame_indices.append(history.frames)
            states.append(history.state)
        return History(np.array(frame_indices, np.int32), np.array(states))


def fit_history_spacing(episodes: Sequence[Episode], config: ObservationConfig, waypoints: WaypointConfig) -> float:
    """Return the smallest spacing, at least `config.history_spacing`, that both training and inference can supply.

    Past frames cannot be closer together than the frames of `episodes`, or than the decisions that `waypoints` sets.
    """
    frame_gaps = []
    step_lengths = []
    for episode in episodes[:: 1 + len(episodes) // MAX_MEASURED_EPISODES]:
        distances = compute_arc_lengths(episode.poses)
        step_lengths.append(np.diff(distances))
        frame_gaps.append(np.diff(distances[episode.frames.steps] if episode.frames else distances))
    step_length = waypoints.spacing or _compute_typical_gap(np.concatenate(step_lengths))

    spacing = config.history_spacing
    if (frame_gap := _compute_typical_gap(np.concatenate(frame_gaps))) > SPACING_TOLERANCE * spacing:
        spacing = frame_gap
    if step_length * limit_execute(waypoints, replace(config, history_spacing=spacing)) > SPACING_TOLERANCE * spacing:
        spacing = step_length * waypoints.execute
    return spacing


def _compute_typical_gap(gaps: Array) -> float:
    """Return the median weighted by distance, which hovering and turns in place do not affect."""
    return round(float(np.quantile(gaps, 0.5, weights=gaps, method="inverted_cdf")), 2) if gaps.any() else 0.0
