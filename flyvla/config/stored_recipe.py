"""The stored `recipe.yaml` of a run, a policy or a bundle. Only a run's copy has secrets and absolute paths."""

from pathlib import Path

from omegaconf import OmegaConf

from flyvla.action_scale import OPENFLY_SCALE
from flyvla.config.loader import Tree, read_tree
from flyvla.config.redaction import redact_recipe
from flyvla.config.trees import KeyPath, build_tree, flatten_tree
from flyvla.storage.files import read_json
from flyvla.storage.manifest import BUNDLE, POLICY, RECIPE_FILE, RUN_FILE


def format_recipe(tree: Tree) -> str:
    """Return the recipe `tree` as YAML text."""
    return OmegaConf.to_yaml(OmegaConf.create(tree))


def read_stored_recipe(directory: Path) -> Tree:
    """Read the recipe of the run, policy or bundle in `directory`, migrated to the current format version."""
    return migrate_recipe(read_tree(directory / RECIPE_FILE), directory)


def migrate_recipe(tree: Tree, directory: Path) -> Tree:
    """If `directory` has an earlier format version, add to its recipe `tree` the keys that preserve its behavior."""
    if _read_format_version(directory) != 1:
        return tree
    leaves = flatten_tree(tree)
    legacy_defaults: dict[KeyPath, str | float | None] = {
        (*path[:-1], "split_method"): "rank" for path in leaves if path[-1] == "split_by"
    }
    if (directory / RUN_FILE).is_file():
        # A run resumes with the poses and the action labels that it was started with.
        legacy_defaults |= {
            (*path[:-1], "poses"): "preprocessed_logs"
            for path in leaves
            if path[-1] == "source" and leaves[path] == "uav_flow"
        }
        legacy_defaults[("waypoints", "action_length")] = OPENFLY_SCALE.length
        legacy_defaults[("waypoints", "action_turn")] = OPENFLY_SCALE.turn_degrees
        # SFT had no validation, so the run's data may have no usable validation split.
        legacy_defaults |= {
            (*path[:-1], "held_out"): None for path in leaves if path[-1] == "objective" and leaves[path] == "sft"
        }
    return build_tree(leaves | {path: value for path, value in legacy_defaults.items() if path not in leaves})


def restore_recipe(file: Path) -> Tree:
    """Read the recipe `file` of a policy or a bundle. Inside its run directory, restore the redacted values."""
    public_recipe = migrate_recipe(read_tree(file), file.parent)
    run_recipe = read_run_recipe(file.parent)
    redacted_run_recipe = redact_recipe(run_recipe)
    # A section that differs belongs to another policy, which was copied into this run.
    return public_recipe | {
        key: run_recipe[key] for key, section in public_recipe.items() if redacted_run_recipe.get(key, ()) == section
    }


def read_run_recipe(directory: Path) -> Tree:
    """Return the recipe of the run that contains `directory`, or an empty mapping if there is no such run."""
    # `directory` is one or two levels deep, such as RUN/policy or RUN/stages/NAME.
    for parent in directory.resolve().parents[:2]:
        if (parent / RUN_FILE).is_file() and (parent / RECIPE_FILE).is_file():
            return read_stored_recipe(parent)
    return {}


def _read_format_version(directory: Path) -> int | None:
    for name, identifying_key in {RUN_FILE: "data", POLICY.index_file: "flyvla", BUNDLE.index_file: "flyvla"}.items():
        index = read_json(directory / name) if (directory / name).is_file() else None
        if isinstance(index, dict) and identifying_key in index:
            return index.get("format_version", 1)
    return None
