"""The hidden temporary files of an atomic write, and the removal of those that a killed process left.

A writer of `NAME` writes the new content to `.NAME.draft-ID`, and renames an existing directory to
`.NAME.previous-ID`. It holds a lock on `.NAME.lock-ID` throughout. The kernel releases the lock when the process
exits, so the lock shows whether the writer is alive. A process id would not show that across containers or hosts.
"""

import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

TEMP_FILE_PATTERN = re.compile(r"\.(?P<name>.+)\.(draft|previous|lock)-(?P<id>\d+)")


@dataclass(frozen=True)
class AtomicWriter:
    """The temporary paths of one atomic write to `target`. `id` distinguishes concurrent writes."""

    target: Path
    id: str

    @property
    def temp_path(self) -> Path:
        """The path that receives the new content."""
        return self._get_sibling_path("draft")

    @property
    def backup_path(self) -> Path:
        """The path of the old directory while it is being replaced."""
        return self._get_sibling_path("previous")

    @property
    def lock_path(self) -> Path:
        """The file that the writing process keeps locked."""
        return self._get_sibling_path("lock")

    def clean_up(self) -> None:
        """Remove the temporary files. Restore the backup first if `target` was renamed and not replaced."""
        if self.backup_path.exists() and not self.target.exists():
            self.backup_path.rename(self.target)
        for path in (self.temp_path, self.backup_path, self.lock_path):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def _get_sibling_path(self, suffix: str) -> Path:
        # A rename is atomic only within one file system, so the system's temporary directory cannot be used.
        return self.target.with_name(f".{self.target.name}.{suffix}-{self.id}")


@contextmanager
def open_writer(target: Path) -> Iterator[AtomicWriter]:
    """Yield a writer of `target` that holds its lock, and remove its temporary files on exit."""
    target.parent.mkdir(parents=True, exist_ok=True)
    while True:
        writer = AtomicWriter(target, str(secrets.randbits(48)))
        try:
            with writer.lock_path.open("xb") as lock_file:
                # If the file system has no locks, `remove_stale_writers` removes nothing, so the write is still safe.
                with suppress(OSError):
                    _acquire_lock(lock_file, blocking=True)
                # Another process may have removed the lock file before it was locked.
                if writer.lock_path.exists():
                    yield writer
                    return
        finally:
            with suppress(OSError):
                writer.clean_up()


def find_writers(directory: Path) -> list[AtomicWriter]:
    """Return the writers, active or stale, that have temporary files in `directory`."""
    matches = filter(None, (TEMP_FILE_PATTERN.fullmatch(path.name) for path in directory.glob(".*")))
    return list({AtomicWriter(directory / match["name"], match["id"]) for match in matches})


def remove_stale_writers(target: Path, writers: Iterable[AtomicWriter]) -> None:
    """Clean up each of `writers` that was writing `target` and whose process has exited."""
    for writer in writers:
        if writer.target == target:
            # OSError means that the writer is active and holds its lock, or that another user owns the lock file.
            with suppress(OSError), writer.lock_path.open("ab") as lock_file:
                _acquire_lock(lock_file, blocking=False)
                writer.clean_up()


def _acquire_lock(file: IO[bytes], blocking: bool) -> None:
    """Lock `file` until it is closed. This avoids filelock, which is not among the requirements of a bundle."""
    if sys.platform == "win32":
        raise OSError("Windows has no flock.")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
