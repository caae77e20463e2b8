"""Reads the settings that a recipe inherits from its `start` policy, without importing torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flyvla.config.loader import Tree, apply_overrides, extend_recipe, resolve_interpolations
from flyvla.config.scalars import resolve_scalars
from flyvla.config.stored_recipe import read_stored_recipe
from flyvla.episode import Camera
from flyvla.errors import UserError, require
from flyvla.storage.hub import find_policy
from flyvla.storage.manifest import POLICY

# The fine-tuning learning rate, relative to the start policy's peak rate. No fixed rate suits both nano and a 4B trunk.
LEARNING_RATE_FACTOR = 0.3


def find_start_policy(start: str) -> Path:
    """Return the policy directory for `start`, a local path or a Hub id. A bundle raises a UserError."""
    try:
        directory = find_policy(start)
    except UserError as error:
        raise UserError(f"start: {error} Finish training it, or set `start` to another policy.") from error
    require(POLICY.is_format_directory(directory), f"start: {directory} is a bundle, expected a policy directory.")
    return directory


def read_policy_cameras(directory: Path) -> list[Camera]:
    """Return the cameras that the policy in `directory` was trained with."""
    return [Camera(**camera) for camera in POLICY.read_index(directory)["cameras"]]


def read_start_cameras(start: str | None) -> list[Camera]:
    """Return the cameras of the policy `start`, or an empty list if `start` is None."""
    return read_policy_cameras(find_start_policy(start)) if start else []


def inherit_from_start(recipe: Tree, overrides: Sequence[str]) -> Tree:
    """Return `recipe` merged over its start policy's architecture if it sets `inherit`, and otherwise unchanged.

    Only `start` and `inherit` are read from `overrides`. The caller applies all of them afterward, so they can
    change or remove inherited settings.
    """
    start_settings = {key: recipe.get(key) for key in ("start", "inherit")}
    start_overrides = [override for override in overrides if override.partition("=")[0] in start_settings]
    settings = resolve_interpolations(apply_overrides(start_settings, start_overrides))
    require(settings["inherit"] in (None, False, True), f"inherit is {settings['inherit']!r}, expected true or false.")
    if not settings["inherit"]:
        return recipe
    start = resolve_scalars(settings["start"], str | None)
    require(isinstance(start, str), "inherit=true requires `start`, the policy that provides the trunk and the heads.")
    directory = find_start_policy(start)
    index = POLICY.read_index(directory)
    # The grounding head is only an auxiliary training loss, and needs landmark ids that recorded flights do not have.
    heads = {name: head for name, head in index["heads"].items() if head["type"] != "grounding"}
    for name, head in heads.items():
        require(
            ":" not in head["type"] or head["type"] in str([recipe, overrides]),
            f"start: {directory} imports {head['type']}. To allow that, add heads.{name}.type={head['type']}.",
        )
    inherited = {key: index[key] for key in ("trunk", "observation", "waypoints")} | {"heads": heads, "stages": {}}
    # The size of a discrete action is fitted to the new data.
    inherited["waypoints"] |= {"action_length": None, "action_turn": None}
    stored_recipe = read_stored_recipe(directory)
    if split_method := stored_recipe["data"].get("split_method"):
        # A different split method would hold out episodes that the policy was trained on.
        # If `recipe` selects a different source, the merge drops this section.
        inherited["data"] = {"source": stored_recipe["data"]["source"], "split_method": split_method}
    for name, stage in (recipe.get("stages") or {}).items():
        is_sft = isinstance(stage, dict) and stage.get("objective", name) == "sft"
        inherited["stages"][name] = {"optimiser": _build_finetuning_optimizer(stored_recipe)} if is_sft else {}
    return extend_recipe(inherited, recipe)


def _build_finetuning_optimizer(stored_recipe: Tree) -> dict[str, Any]:
    """Return the optimizer settings of the last SFT stage in `stored_recipe`, with scaled learning rates."""
    sft_stages = [stage for stage in stored_recipe["stages"].values() if stage["objective"] == "sft"]
    optimizer = sft_stages[-1]["optimiser"] if sft_stages else {}
    learning_rates = {key: optimizer[key] for key in ("lr", "trunk_lr") if isinstance(optimizer.get(key), float)}
    scaled_rates = {key: float(f"{LEARNING_RATE_FACTOR * rate:.3g}") for key, rate in learning_rates.items()}
    return {"name": optimizer["name"], **scaled_rates} if learning_rates else {}
