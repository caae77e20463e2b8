"""Fits the size of a discrete action to the poses of the training episodes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flyvla.action_scale import OPENFLY_SCALE
from flyvla.actions import MIN_STEP_FRACTION
from flyvla.datamodules.source import Source
from flyvla.episode import Episode
from flyvla.geometry import Array, compute_arc_lengths, wrap_angle
from flyvla.waypoints import WaypointConfig, expert_plans

MAX_MEASURED_EPISODES = 2000
# In an episode whose heading spans less than this, changes of heading are treated as noise.
MIN_HEADING_RANGE = np.radians(10)


def fit_action_scale(source: Source, config: WaypointConfig) -> WaypointConfig:
    """Return `config` with its unset `action_length` and `action_turn` fitted to the training split of `source`.

    Generated routes and widely spaced waypoints turn in arcs of any size, so they keep OpenFly's scale.
    """
    if source.has_landmarks or (config.spacing or 0) >= OPENFLY_SCALE.max_stop_length:
        return config
    episodes = source.scan_split("train").valid_episodes
    if any(episode.route for episode in episodes):
        return config
    episodes = episodes[:: 1 + len(episodes) // MAX_MEASURED_EPISODES]
    return replace(
        config,
        action_length=config.action_length or _fit_length(episodes, config),
        action_turn=config.action_turn or _fit_turn(episodes, config),
    )


def _fit_length(episodes: Sequence[Episode], config: WaypointConfig) -> float:
    lengths = [np.maximum(np.diff(compute_arc_lengths(episode.poses)), config.spacing or 0) for episode in episodes]
    return _compute_typical_size(lengths, OPENFLY_SCALE.length)


def _fit_turn(episodes: Sequence[Episode], config: WaypointConfig) -> float:
    single_step = replace(config, horizon=1, execute=1)
    turns = []
    for episode in episodes:
        if np.ptp(np.unwrap(episode.poses[:, 3])) >= MIN_HEADING_RANGE:
            plans = expert_plans(episode, np.arange(len(episode.poses)), episode.poses, single_step)
            turns.append(np.degrees(np.abs(wrap_angle(plans.waypoints[:, 0, 3]))))
    return _compute_typical_size(turns, OPENFLY_SCALE.turn_degrees)


def _compute_typical_size(samples: Sequence[Array], maximum: float) -> float:
    """Return the median weighted by size, which ignores steps at rest. It snaps to `maximum` when near or above."""
    sizes = np.concatenate([[0.0], *samples])
    if not sizes.any():
        return maximum
    median = float(np.quantile(sizes, 0.5, weights=sizes, method="inverted_cdf"))
    return maximum if median >= MIN_STEP_FRACTION * maximum else float(f"{median:.3g}")
