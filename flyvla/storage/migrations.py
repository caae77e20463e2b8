"""Upgrades the index of a stored format to its current version, in memory. Stored files are never rewritten."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flyvla.errors import require

Index = dict[str, Any]
# Takes the index of one version and the directory that it describes, and returns the index of the next version.
Migration = Callable[[Index, Path], Index]


def get_current_version(migrations: Sequence[Migration]) -> int:
    """Return the format version that is written. A format starts at version 1, and each of `migrations` adds one."""
    return len(migrations) + 1


def require_supported_version(index: Index, directory: Path, migrations: Sequence[Migration]) -> None:
    """Raise a UserError unless `migrations` can upgrade the `format_version` of `index`, read from `directory`."""
    version = index.get("format_version")
    current_version = get_current_version(migrations)
    require(
        type(version) is int and 1 <= version <= current_version,
        f"{directory} has format version {version}, and this flyvla reads versions up to {current_version}. "
        "Upgrade flyvla.",
    )


def migrate_index(index: Index, directory: Path, migrations: Sequence[Migration]) -> Index:
    """Return `index`, read from `directory`, upgraded by `migrations`. Its `format_version` keeps the stored value."""
    require_supported_version(index, directory, migrations)
    for migration in migrations[index["format_version"] - 1 :]:
        index = migration(index, directory)
    return index
