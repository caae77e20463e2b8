"""Resolves a local path or a Hugging Face Hub id to a policy directory or a bundle."""

import glob
import re
from pathlib import Path

from flyvla.console import console
from flyvla.errors import UserError, require
from flyvla.storage.manifest import BUNDLE, POLICY
from flyvla.storage.migrations import Index

HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")


def find_policy(name: str | Path) -> Path:
    """Return the directory of a policy or a bundle.

    `name` is a local directory, or a Hub id of the form `OWNER/NAME[@REVISION]`, which is downloaded.
    """
    directory = Path(name)
    # If a directory `runs` exists, the typo `runs/dmeo` must not download from the Hub user `runs`.
    if (hub_id := HUB_ID.fullmatch(directory.as_posix())) and not Path(hub_id["owner"]).exists():
        directory = _download_policy(hub_id["repository"], hub_id["revision"])
    require(directory.exists(), f"{directory} does not exist.")
    hint = f" Did you mean {directory / 'policy'}?" if POLICY.is_format_directory(directory / "policy") else ""
    require(
        POLICY.is_format_directory(directory) or BUNDLE.is_format_directory(directory),
        f"{name} has neither a policy's {POLICY.index_file} nor a bundle's {BUNDLE.index_file}.{hint}",
    )
    return directory


def warn_if_unfinished(directory: Path, index: Index) -> None:
    """Print a warning if `index`, the manifest of `directory`, was saved before training finished."""
    if not index["finished"]:
        console.print(
            f"{directory} is from an unfinished run: it was saved after {index['trained_steps']:,} steps. "
            "Run its `flyvla train` command again to finish training."
        )


def _download_policy(repository: str, revision: str | None) -> Path:
    """Download the index first, so that no weights are downloaded from a repository that is not a flyvla policy."""
    index_directory = _download_files(repository, revision, [POLICY.index_file, BUNDLE.index_file])
    directory_format = BUNDLE if BUNDLE.is_format_directory(index_directory) else POLICY
    file_names = [directory_format.index_file, *directory_format.list_files(index_directory)]
    # The name of a snapshot directory is its commit hash.
    return _download_files(repository, index_directory.name, file_names)


def _download_files(repository: str, revision: str | None, file_names: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(map(glob.escape, file_names))))
    except (OSError, ValueError) as error:
        cause = next(filter(None, reversed(str(error).splitlines())), "")
        raise UserError(f"{repository} is not a directory, and cannot be downloaded from the Hub: {cause}") from error
