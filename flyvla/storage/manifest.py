"""Versioned, checksummed directory formats: policies, bundles and datasets."""

import hashlib
import json
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from flyvla import __version__
from flyvla.config.redaction import redact_trunk
from flyvla.errors import UserError, require
from flyvla.storage.cache import DependencyTracker, compute_hash, load_or_compute
from flyvla.storage.files import read_json, require_empty_directory, write_directory_atomically, write_json
from flyvla.storage.migrations import Index, Migration, get_current_version, migrate_index, require_supported_version

# Files of both a policy directory and a bundle.
TOKENIZER_FILE = "tokenizer.json"
RECIPE_FILE = "recipe.yaml"
# The model card. The user may edit or delete it. An edited card counts as a user file, and is never overwritten.
CARD_FILE = "README.md"
# The index of a run directory.
RUN_FILE = "run.json"


@dataclass(frozen=True)
class DirectoryFormat:
    """A directory layout with a JSON index, which has a format version and the checksum of every file."""

    format_id: str  # the stored value of the index's `format` key
    display_name: str  # used in error messages
    index_file: str
    migrations: tuple[Migration, ...] = ()  # from version 1 to 2, from 2 to 3, and so on
    cache_verification: bool = False  # for large formats: verify again only after a file's fingerprint changes

    def is_format_directory(self, directory: Path) -> bool:
        """Return whether `directory` contains this format's index file."""
        return (directory / self.index_file).is_file()

    def write_manifest(self, directory: Path, contents: dict[str, Any]) -> None:
        """Write the index of `directory`: a header, `contents`, and the checksum of every file now in it."""
        header = {
            "format": self.format_id,
            "format_version": get_current_version(self.migrations),
            "flyvla": __version__,
        }
        checksums = {name: compute_checksum(directory / name) for name in _list_relative_paths(directory)}
        card_entry = {"card_sha256": checksums.pop(CARD_FILE)} if CARD_FILE in checksums else {}
        index = {**header, **contents, "sha256": checksums, **card_entry}
        # Hash the index as it will be read back: JSON converts integer keys to strings.
        index_checksum = _compute_index_checksum(json.loads(json.dumps(index)))
        write_json(directory / self.index_file, {**index, "checksum": index_checksum})

    def list_files(self, directory: Path) -> list[str]:
        """Return the relative paths that the index of `directory` lists."""
        return list(self._read_stored_index(directory)["sha256"])

    def read_index(self, directory: Path) -> Index:
        """Return the migrated index of `directory`, without verifying the checksums of the other files."""
        return migrate_index(self._read_stored_index(directory), directory, self.migrations)

    @contextmanager
    def open(self, directory: Path, verify: Collection[str] | None = None) -> Iterator[Index]:
        """Yield the migrated index of `directory`, after verifying the files named in `verify`, or by default all.

        An AttributeError, KeyError or TypeError in the block is reported as a corrupt index, so the block must run
        no user code.
        """
        index = self._read_stored_index(directory)
        try:
            checksums = {name: value for name, value in index["sha256"].items() if verify is None or name in verify}
            verify_files = partial(self._verify_files, directory, checksums)
            if self.cache_verification and verify is None:
                load_or_compute(("verified", directory.absolute(), index["checksum"]), verify_files)
            else:
                verify_files(lambda path: path)
            yield migrate_index(index, directory, self.migrations)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{directory / self.index_file} is corrupt: {error!r}.") from error

    @contextmanager
    def write_atomically(
        self, directory: Path, resumable: bool = False, keep_user_files: bool = False
    ) -> Iterator[Path]:
        """Yield a temporary directory that replaces `directory` on success. The block must call `write_manifest`.

        With `resumable`, the temporary directory keeps the files of an earlier block that failed. Files in
        `directory` that flyvla did not write raise a UserError, or with `keep_user_files` are preserved.
        """
        if not keep_user_files:
            self._require_replaceable(directory)
        with write_directory_atomically(directory, resumable) as temp_directory:
            yield temp_directory
            # The block can take minutes, during which the user may have added files.
            if keep_user_files:
                self._copy_user_files(directory, temp_directory)
            else:
                self._require_replaceable(directory)

    def _verify_files(self, directory: Path, checksums: dict[str, str], track_dependency: DependencyTracker) -> None:
        remedy = f"Copy the {self.display_name} again."
        for name, expected in checksums.items():
            path = track_dependency(directory / name)
            require(path.is_file(), f"{path} is missing. {remedy}")
            require(
                compute_checksum(path) == expected,
                f"{path} is corrupt: its checksum differs from the one in {self.index_file}. {remedy}",
            )

    def _require_replaceable(self, directory: Path) -> None:
        """Raise a UserError unless `directory` is empty, or has this format and contains no user files."""
        if not self.is_format_directory(directory):
            require_empty_directory(directory)
            return
        user_files = set(_list_relative_paths(directory)) - self._list_managed_files(directory)
        require(
            not user_files,
            f"Replacing the {self.display_name} in {directory} would delete {', '.join(sorted(user_files))}. "
            "Move these files, or choose another output directory.",
        )

    def _copy_user_files(self, directory: Path, temp_directory: Path) -> None:
        managed_files = self._list_managed_files(directory) if self.is_format_directory(directory) else set()
        if directory.exists():
            shutil.copytree(
                directory,
                temp_directory,
                symlinks=True,
                copy_function=_copy_as_writable,
                ignore=lambda parent, _: managed_files if Path(parent) == directory else (),
                dirs_exist_ok=True,
            )

    def _list_managed_files(self, directory: Path) -> set[str]:
        """Return the files in `directory` that flyvla wrote, and may therefore overwrite."""
        index = self._read_stored_index(directory)
        card_path = directory / CARD_FILE
        is_card_unedited = card_path.is_file() and compute_checksum(card_path) == index.get("card_sha256")
        return {self.index_file, *index["sha256"], *([CARD_FILE] if is_card_unedited else [])}

    def _read_stored_index(self, directory: Path) -> Index:
        require(directory.exists(), f"{directory} does not exist.")
        require(
            self.is_format_directory(directory),
            f"{directory} is not a {self.display_name}: it has no {self.index_file}.",
        )
        index_path = directory / self.index_file
        index = read_json(index_path)
        require(
            isinstance(index, dict) and index.get("format") == self.format_id,
            f"{index_path} does not describe a flyvla {self.display_name}.",
        )
        require_supported_version(index, directory, self.migrations)
        require(
            index.get("checksum") == _compute_index_checksum(index),
            f"{index_path} is corrupt or was edited: its checksum differs. Copy the {self.display_name} again.",
        )
        return index


def _add_finished_flag(index: Index, directory: Path) -> Index:
    """Add `finished`, which version 1 does not record. It can be inferred only for the policy of a run directory."""
    run_directory = directory.resolve().parent
    if directory.resolve().name != "policy" or not (run_directory / RUN_FILE).is_file():
        return {**index, "finished": True}
    # Imported here, because the runtime of a bundle is installed without a YAML parser.
    from flyvla.config.loader import read_tree

    stages = read_tree(directory / RECIPE_FILE)["stages"]
    is_finished = all(POLICY.is_format_directory(run_directory / "stages" / str(stage)) for stage in stages)
    return {**index, "finished": is_finished}


def _migrate_policy_v1(index: Index, directory: Path) -> Index:
    return _add_finished_flag(redact_trunk(index), directory)


POLICY = DirectoryFormat(
    format_id="policy folder",
    display_name="policy directory",
    index_file="config.json",
    migrations=(_migrate_policy_v1,),
)
BUNDLE = DirectoryFormat(
    format_id="bundle", display_name="bundle", index_file="manifest.json", migrations=(_add_finished_flag,)
)
DATASET = DirectoryFormat(
    format_id="data set", display_name="dataset", index_file="episodes.json", cache_verification=True
)


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def _compute_index_checksum(index: Index) -> str:
    entries = {key: value for key, value in index.items() if key != "checksum"}
    return compute_hash(json.dumps(entries, sort_keys=True).encode())


def _copy_as_writable(source: str, destination: str) -> None:
    """Copy a file and add write permission, because an atomic write opens every file for writing to call fsync."""
    shutil.copy2(source, destination)
    Path(destination).chmod(Path(source).stat().st_mode | stat.S_IWUSR)


def _list_relative_paths(directory: Path) -> list[str]:
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
