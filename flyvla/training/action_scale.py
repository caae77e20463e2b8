"""Resolves the action scale of a recipe, which must be the same in training and in annotation."""

from dataclasses import replace

from flyvla.config.schema import Recipe
from flyvla.datamodules.action_fitting import fit_action_scale
from flyvla.datamodules.source import Source
from flyvla.waypoints import WaypointConfig


def resolve_action_scale(recipe: Recipe, source: Source, previous: WaypointConfig | None = None) -> Recipe:
    """Return `recipe` with the scale fitted to `source`, or copied from the waypoint config `previous`."""
    if not (recipe.reasoning or recipe.observation.past_actions or previous):
        return recipe
    if previous is None:
        return replace(recipe, waypoints=fit_action_scale(source, recipe.waypoints))
    waypoints = replace(
        recipe.waypoints,
        action_length=recipe.waypoints.action_length or previous.action_length,
        action_turn=recipe.waypoints.action_turn or previous.action_turn,
    )
    return replace(recipe, waypoints=waypoints)
