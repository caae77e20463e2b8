"""Compares a recipe with the one that a run was started with, and determines which changes allow resuming."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flyvla.config.trees import KeyPath, format_key

# These sections affect how a policy is run or evaluated, and not its weights.
NON_TRAINING_SECTIONS = ("eval", "machine")
DATA_SECTIONS = ("data", "questions", "annotations")
# These keys locate or select data, and the fingerprint of the training data detects any change in that data.
LOCATION_KEYS = ("root", "cache", "exclude", "landmarks", "splits", "annotations")
SIMULATOR_KEYS = ("host", "port", "timeout", "patience", "max_offset", "max_tilt", "command")
# These keys may change in an unfinished stage.
MUTABLE_STAGE_KEYS = (
    ("optimiser", "lr"),
    ("optimiser", "trunk_lr"),
    ("optimiser", "max_grad_norm"),
    ("micro_batch_size",),
    ("feature_gib",),
    ("held_out", "batch_size"),
)


@dataclass(frozen=True)
class RecipeChange:
    """The old and the new value of the setting at `path`. They are equal if only an interpolated value changed."""

    path: KeyPath
    old: Any
    new: Any

    def __str__(self) -> str:
        if self.old == self.new:
            return f"the environment variable in {format_key(self.path)} has another value"
        return f"{format_key(self.path)} was {self.old} and is now {self.new}"

    def is_resumable(self, unfinished_stages: Collection[str]) -> bool:
        """Return whether a run with `unfinished_stages` can resume after this change."""
        section, *keys = self.path
        if section == "start":
            # The run directory compares the weight checksums of the two start policies.
            return None not in (self.old, self.new)
        if section == "stages" and tuple(keys[1:]) in MUTABLE_STAGE_KEYS:
            return keys[0] in unfinished_stages
        if section in DATA_SECTIONS and not set(LOCATION_KEYS).isdisjoint(self.path[-2:]):
            return True
        if section == "data" and self.path[-1] in SIMULATOR_KEYS:
            return True
        return self._is_moved_path()

    def _is_moved_path(self) -> bool:
        """Compare file names only, because no fingerprint covers a mesh, a trunk or a reranker."""
        if not (isinstance(self.old, str) and isinstance(self.new, str) and self.old != self.new):
            return False
        new_path = Path(self.new).expanduser()
        return new_path.name == Path(self.old).name and new_path.exists()


def find_changes(old: Mapping[KeyPath, Any], new: Mapping[KeyPath, Any]) -> list[RecipeChange]:
    """Return the differences between the flattened recipes `old` and `new`. A missing key is reported as None."""
    missing = object()
    return [
        RecipeChange(path, old=old.get(path), new=new.get(path))
        for path in {**old, **new}
        if path[0] not in NON_TRAINING_SECTIONS
        and old.get(path, missing) != new.get(path, missing)
        # An empty or null section that now has keys, or the reverse, is reported through those keys.
        and not (path not in new and _has_children(new, path))
        and not (path not in old and _has_children(old, path))
    ]


def _has_children(leaves: Mapping[KeyPath, Any], path: KeyPath) -> bool:
    return any(leaf_path[: len(path)] == path for leaf_path in leaves)
