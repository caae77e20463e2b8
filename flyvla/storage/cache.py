"""Per-user disk cache of expensive results. An entry is invalidated when a file that it depends on changes."""

import gc
import hashlib
import os
import pickle
import sys
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from flyvla.config.environment import get_cache_home
from flyvla.console import console
from flyvla.storage.files import write_file_atomically

T = TypeVar("T")
FileFingerprint = tuple[int, ...] | None
# Records a path as a dependency of a cache entry, and returns the path.
DependencyTracker = Callable[[Path], Path]

# Results that are faster to compute are not cached, so that small datasets create no cache files.
MIN_COMPUTE_SECONDS = 1.0
RESULTS_DIRECTORY = "results"


def get_cache_directory() -> Path:
    """Return flyvla's subdirectory of the user's cache directory."""
    return get_cache_home() / "flyvla"


def get_file_fingerprint(path: str | Path) -> FileFingerprint:
    """Return the size, mtime and ctime of `path`, or None if it does not exist.

    The fingerprint of a directory changes when an entry is added or removed.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 (constructing a Path takes longer than the system call)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_hash(*values: object) -> str:
    """Return the SHA-256 hex digest of `values`. Bytes are hashed directly, and other objects by their `repr`."""
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(value if isinstance(value, bytes) else repr(value).encode())
    return hasher.hexdigest()


def load_or_compute(cache_key: tuple[object, ...], compute: Callable[[DependencyTracker], T]) -> T:
    """Return the cached result for `cache_key`, or call `compute` and cache its result.

    `compute` receives a tracker, which it must call on every path before reading it or testing for its existence.
    The entry is invalid once the fingerprint of a tracked path or of a flyvla source file changes.
    """
    # Installations share the cache directory, but differ in their code and their libraries.
    entry_path = get_cache_directory() / RESULTS_DIRECTORY / compute_hash(__file__, sys.prefix, *cache_key)
    # An entry that is missing, unreadable or corrupt is a cache miss, whichever exception it causes.
    with suppress(Exception), zipfile.ZipFile(entry_path) as archive:
        if archive.testzip() is None and _are_files_unchanged(_load_pickle(archive, "fingerprints")):
            return _load_pickle(archive, "result")

    fingerprints = dict(_get_source_fingerprints())
    start_time = time.monotonic()

    def track_dependency(path: Path) -> Path:
        fingerprints[str(path.absolute())] = get_file_fingerprint(path)
        return path

    result = compute(track_dependency)
    if time.monotonic() - start_time >= MIN_COMPUTE_SECONDS:
        try:
            _write_entry(entry_path, fingerprints, result)
        except OSError as error:
            console.print(f"Cache entry {entry_path} cannot be written: {error.strerror}. The next run recomputes it.")
    return result


def _are_files_unchanged(fingerprints: dict[str, FileFingerprint]) -> bool:
    return all(get_file_fingerprint(path) == expected for path, expected in fingerprints.items())


def _write_entry(path: Path, fingerprints: dict[str, FileFingerprint], result: object) -> None:
    """Write an uncompressed ZIP archive. Its checksums detect a corrupt pickle, which could load as other values."""
    with write_file_atomically(path) as temp_path, zipfile.ZipFile(temp_path, "w") as archive:
        for name, value in {"fingerprints": fingerprints, "result": result}.items():
            with archive.open(name, "w", force_zip64=True) as stream:
                pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)


def _load_pickle(archive: zipfile.ZipFile, name: str) -> Any:
    """Unpickle the member `name` with garbage collection off: rescanning the growing heap would dominate the time."""
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        with archive.open(name) as stream:
            return pickle.load(stream)
    finally:
        if was_gc_enabled:
            gc.enable()


@cache
def _get_source_fingerprints() -> dict[str, FileFingerprint]:
    """Return the fingerprints of all flyvla source files, because a code change can change any cached result."""
    package_directory = Path(__file__).parents[1]
    paths = [
        str(Path(directory, name))
        for directory, _, names in os.walk(package_directory, followlinks=True)
        for name in names
        if name.endswith(".py")
    ]
    return {path: get_file_fingerprint(path) for path in paths}
