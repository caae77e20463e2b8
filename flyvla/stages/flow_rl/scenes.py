"""Selects the scenes of flow RL, and orders those that each need a separate simulator."""

from collections.abc import Mapping, Sequence

import numpy as np

from flyvla.console import console
from flyvla.datamodules.source import Source
from flyvla.episode import Episode
from flyvla.errors import UserError
from flyvla.worlds import World


def select_episodes_with_worlds(
    source: Source, episodes: Sequence[Episode], role: str
) -> tuple[list[Episode], dict[str, World]]:
    """Return the `episodes` whose scene has a world in `source`, and those worlds. `role` names them in messages."""
    worlds = source.get_worlds(episodes)
    if not worlds:
        raise UserError(
            f"Flow RL needs rollouts, but the data have no world for the scene {episodes[0].scene}, nor for any "
            f"other scene of the {role} episodes. Add a world to data.worlds, or remove the stage."
        )
    selected_episodes = [episode for episode in episodes if episode.scene in worlds]
    if missing_scenes := sorted({episode.scene for episode in episodes} - worlds.keys()):
        console.print(
            f"Flow RL uses {len(selected_episodes):,} of {len(episodes):,} {role} episodes. "
            f"data.worlds has no world for: {', '.join(missing_scenes)}."
        )
    if unchecked_scenes := sorted(scene for scene, world in worlds.items() if not world.checks_collisions):
        console.print(
            f"Flow RL does not check {role} rollouts for collisions in: {', '.join(unchecked_scenes)}. "
            "Set the world's `obstacles` to a point cloud or a mesh."
        )
    return selected_episodes, worlds


def get_simulator_key(episode: Episode, worlds: Mapping[str, World]) -> str:
    """Return the scene of `episode` if its entry in `worlds` is a simulator, or "" if it is rendered in process."""
    return episode.scene if worlds[episode.scene].address else ""


def schedule_simulators(weights: Mapping[str, float], round_count: int, cycle_count: int) -> list[str]:
    """Return a key of `weights` for each of `round_count` rounds, in proportion to the weights.

    The schedule makes `cycle_count` passes over the keys, and equal keys are consecutive within a pass.
    There are fewer cycles if a cycle would have fewer rounds than there are keys.
    """
    keys = sorted(weights)
    cumulative_weights = np.cumsum([weights[key] for key in keys])
    cycle_count = max(1, min(cycle_count, round_count // len(keys)))
    # Rounds are allocated once and then distributed, so rounding cannot skip a small scene in every cycle.
    quantiles = (np.arange(round_count) + 0.5) / round_count
    indices = np.searchsorted(cumulative_weights / cumulative_weights[-1], quantiles)
    return [keys[index] for cycle in range(cycle_count) for index in indices[cycle::cycle_count]]
