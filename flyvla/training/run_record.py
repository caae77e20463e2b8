"""`run.json`: the settings, data and start policy that a run's checkpoints belong to."""

import json
import platform
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from flyvla import __version__
from flyvla.config.loader import Tree, read_tree
from flyvla.config.scalars import resolve_scalars_like
from flyvla.config.schema import Recipe, load_recipe, parse_recipe
from flyvla.config.stored_recipe import read_stored_recipe
from flyvla.config.trees import KeyPath, build_tree, flatten_tree, format_key, get_value
from flyvla.errors import UserError, require
from flyvla.storage.cache import compute_hash
from flyvla.storage.files import read_json, write_json
from flyvla.storage.manifest import RECIPE_FILE, RUN_FILE
from flyvla.storage.migrations import Index, get_current_version, migrate_index
from flyvla.training.recipe_changes import NON_TRAINING_SECTIONS, RecipeChange, find_changes

LIBRARIES = ("torch", "lightning", "transformers", "peft", "numpy", "warp-lang")


@dataclass(frozen=True)
class RunRecord:
    """The contents of `run.json`. The field names are its keys."""

    settings: Tree  # with `${...}` interpolations unresolved
    reference_digests: dict[str, str]  # the digest of the resolved value of each interpolated key
    default_keys: list[str]  # the keys that have their schema's default value
    data: str  # the fingerprint of the training data
    start: str | None  # the checksum of the start policy's weights
    seed: int
    versions: dict[str, str]  # the versions of flyvla, Python and LIBRARIES
    changes: list[dict[str, Any]] = field(default_factory=list)  # settings changed on resume, oldest first

    @staticmethod
    def create(recipe: Recipe, data: str, start: str | None) -> "RunRecord":
        """Return the record of a new run of `recipe`, with the fingerprint `data` and the checksum `start`."""
        versions = {"flyvla": __version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in LIBRARIES}
        return RunRecord(**_build_settings_fields(recipe), data=data, start=start, seed=recipe.seed, versions=versions)

    @staticmethod
    def read(directory: Path) -> "RunRecord":
        """Read the record of the run in `directory`, migrated to the current format version."""
        stored = read_json(directory / RUN_FILE)
        try:
            index = migrate_index({"format_version": 1, **stored}, directory, MIGRATIONS)
            return RunRecord(**{attribute.name: index[attribute.name] for attribute in fields(RunRecord)})
        except (KeyError, TypeError) as error:
            raise UserError(f"{directory / RUN_FILE} is corrupt: {error!r}.") from error

    def write(self, directory: Path) -> None:
        """Write the record to `run.json` in `directory`."""
        write_json(directory / RUN_FILE, {"format_version": get_current_version(MIGRATIONS), **asdict(self)})

    def pin_defaults(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the run's value for each key whose default has changed since the run started."""
        current = flatten_tree(recipe.to_tree())
        default_keys = set(self.default_keys) & set(_find_default_keys(recipe))
        pinned = {
            path: value
            for path, value in flatten_tree(self.settings).items()
            if format_key(path) in default_keys and current.get(path, value) != value
        }
        for path, value in flatten_tree(self.settings).items():
            section_paths = [leaf for leaf in current if leaf[: len(path)] == path != leaf]
            # A section that was null by default stays null, unless the recipe now mentions it.
            was_default_null = value is None and format_key(path) in self.default_keys
            if was_default_null and section_paths and not _is_explicit(recipe, path):
                current = {leaf: setting for leaf, setting in current.items() if leaf not in section_paths}
                pinned[path] = None
        return parse_recipe(build_tree(current | pinned)) if pinned else recipe

    def find_changes(self, recipe: Recipe, unfinished_stages: Collection[str]) -> list[RecipeChange]:
        """Return the settings of `recipe` that differ from the run's, ignoring new schema keys at their defaults.

        The search ends early at a change after which a run with `unfinished_stages` cannot resume.
        """
        stored = flatten_tree(self.settings)
        current = flatten_tree(recipe.to_tree())
        resolved = recipe.to_resolved_tree()
        changes = [
            RecipeChange((section,), old=list(self.settings[section]), new=list(names))
            for section, names in {"heads": recipe.heads, "stages": recipe.stages}.items()
            if list(self.settings[section]) != list(names)
        ]
        for path, value in stored.items():
            if path in current and not self._is_unchanged(path, value, get_value(resolved, path)):
                changes.append(RecipeChange(path, old=value, new=current[path]))
        if not all(change.is_resumable(unfinished_stages) for change in changes):
            return changes
        # Parsing only the stored keys gives default values to the keys that were added to the schemas later.
        baseline_settings = build_tree({path: current.get(path, value) for path, value in stored.items()})
        baseline_recipe = parse_recipe(recipe.to_tree() | baseline_settings)
        return changes + find_changes(flatten_tree(baseline_recipe.to_tree()), current)

    def update(self, recipe: Recipe, changes: list[RecipeChange], step: int) -> "RunRecord":
        """Return the record for resuming with `recipe` and its `changes`, after `step` optimizer steps in total."""
        settings_fields = _build_settings_fields(recipe)
        changed_keys = {format_key(change.path) for change in changes}
        settings_fields["default_keys"] = sorted({*settings_fields["default_keys"], *self.default_keys} - changed_keys)
        entries = [
            {"step": step, "key": format_key(change.path), "old": change.old, "new": change.new} for change in changes
        ]
        return replace(self, **settings_fields, changes=[*self.changes, *entries])

    def _is_unchanged(self, path: KeyPath, stored: Any, resolved: Any) -> bool:
        if expected := self.reference_digests.get(format_key(path)):
            return expected == _compute_digest(resolved)
        # Version 1 stored a name such as 8 as a number.
        return _compute_digest(resolve_scalars_like(stored, resolved)) == _compute_digest(resolved)


def _build_settings_fields(recipe: Recipe) -> dict[str, Any]:
    """Return the fields of a RunRecord that describe the settings of `recipe`."""
    settings = _select_training_sections(recipe.to_tree())
    return {
        "settings": settings,
        "reference_digests": _compute_digests_by_key(_get_interpolated_values(settings, recipe)),
        "default_keys": _find_default_keys(recipe),
    }


def _is_explicit(recipe: Recipe, section_path: KeyPath) -> bool:
    return any(path[: len(section_path)] == section_path for path in flatten_tree(recipe.raw_tree))


def _find_default_keys(recipe: Recipe) -> list[str]:
    all_paths = flatten_tree(_select_training_sections(recipe.to_tree())).keys()
    explicit_paths = flatten_tree(recipe.raw_tree).keys()
    return sorted(map(format_key, all_paths - explicit_paths))


def _select_training_sections(tree: Tree) -> Tree:
    return {key: value for key, value in tree.items() if key not in NON_TRAINING_SECTIONS}


def _get_interpolated_values(settings: Tree, recipe: Recipe) -> dict[KeyPath, Any]:
    resolved = recipe.to_resolved_tree()
    return {path: get_value(resolved, path) for path, value in flatten_tree(settings).items() if "${" in str(value)}


def _compute_digests_by_key(values: dict[KeyPath, Any]) -> dict[str, str]:
    return {format_key(path): _compute_digest(value) for path, value in values.items()}


def _compute_digest(value: Any) -> str:
    return compute_hash(json.dumps(value).encode())


def _migrate_run_v1(index: Index, directory: Path) -> Index:
    """Add the settings from the run's recipe file, after verifying them against the one digest of version 1."""
    recipe_file = directory / RECIPE_FILE
    original = _select_training_sections(read_tree(recipe_file))
    interpolated_values = _get_interpolated_values(original, load_recipe(str(recipe_file)))
    require(
        _compute_digest(build_tree(flatten_tree(original) | interpolated_values)) == index["recipe"],
        f"{recipe_file} was edited, or an environment variable that it references has changed since the run "
        "started. Restore it, and pass any change as a KEY=VALUE override.",
    )
    settings = _select_training_sections(read_stored_recipe(directory))
    added_keys = flatten_tree(settings).keys() - flatten_tree(original).keys()
    # Version 1 wrote this key's former default into every recipe.
    added_keys.add(("observation", "action_spacing"))
    # Null was this section's default.
    added_keys |= {
        ("stages", name, "held_out") for name, stage in settings["stages"].items() if not stage.get("held_out")
    }
    return {
        **index,
        "settings": settings,
        "reference_digests": _compute_digests_by_key(interpolated_values),
        "default_keys": sorted(map(format_key, added_keys)),
        "start": None,
        "changes": [],
    }


MIGRATIONS = (_migrate_run_v1,)
