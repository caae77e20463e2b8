"""A run's directory, and the checks that keep another recipe, dataset or start policy from continuing it."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock, Timeout

from flyvla.config.schema import Recipe
from flyvla.console import console
from flyvla.errors import UserError, require
from flyvla.policy.serialization import WEIGHTS_FILE
from flyvla.storage.files import remove_stale_temp_files, require_empty_directory, write_text
from flyvla.storage.manifest import POLICY, RECIPE_FILE, RUN_FILE
from flyvla.training.recipe_changes import RecipeChange
from flyvla.training.run_record import RunRecord

REMEDY = "It was left unchanged. Pass a different --out, or delete it to start again."


@dataclass(frozen=True)
class RunDirectory:
    """The paths and the state of one run."""

    path: Path
    recipe: Recipe
    record: RunRecord | None = None  # of the earlier attempts
    changes: list[RecipeChange] = field(default_factory=list)  # since the last attempt

    @staticmethod
    def open(path: Path, recipe: Recipe) -> "RunDirectory":
        """Return a new run, or the one at `path` if `recipe` can continue it."""
        if not (path / RUN_FILE).exists():
            require_empty_directory(path)
            return RunDirectory(path, recipe)
        record = RunRecord.read(path)
        run = RunDirectory(path, record.pin_defaults(recipe), record)
        changes = record.find_changes(run.recipe, run.unfinished_stages)
        refused = [str(change) for change in changes if not change.is_resumable(run.unfinished_stages)]
        command = shlex.join(["flyvla", "train", str(path / RECIPE_FILE), "--out", str(path)])
        require(
            not refused,
            f"{path} holds a run of another recipe ({'; '.join(refused)}). {REMEDY}\n"
            f"To continue it with its own settings: {command}",
        )
        return replace(run, changes=changes)

    @property
    def policy_directory(self) -> Path:
        return self.path / "policy"

    @property
    def log_directory(self) -> Path:
        return self.path / "logs"

    @property
    def finished_stages(self) -> list[str]:
        return [name for name in self.recipe.stages if POLICY.is_format_directory(self.get_stage_directory(name))]

    @property
    def unfinished_stages(self) -> list[str]:
        finished_stages = self.finished_stages
        return [name for name in self.recipe.stages if name not in finished_stages]

    def get_stage_directory(self, stage_name: str) -> Path:
        """Return the directory of the policy that `stage_name` ends with. It exists once the stage has finished."""
        return self.path / "stages" / stage_name

    def get_checkpoint_path(self, stage_name: str, is_sharded: bool = False) -> Path:
        """Return the checkpoint file of `stage_name`, or its distributed checkpoint directory if `is_sharded`."""
        return self.path / "checkpoints" / f"{stage_name}.{'distcp' if is_sharded else 'ckpt'}"

    def find_checkpoint(self, stage_name: str) -> Path | None:
        """Return the newest checkpoint of `stage_name`, if it has one."""
        paths = filter(Path.exists, self._list_checkpoint_paths(stage_name))
        return max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)

    def remove_checkpoints(self, stage_name: str, keep: Path | None = None) -> None:
        """Remove every checkpoint of `stage_name` except `keep`."""
        for path in self._list_checkpoint_paths(stage_name):
            if path == keep:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def verify_inputs(self, data_fingerprint: str, start_directory: Path | None) -> RunRecord:
        """Check `data_fingerprint` and the start policy against earlier attempts, and return this attempt's record.

        `start_directory` is None if the recipe has no `start`, or if that no longer exists.
        """
        start_checksum = POLICY.read_index(start_directory)["sha256"][WEIGHTS_FILE] if start_directory else None
        if not (record := self.record):
            return RunRecord.create(self.recipe, data_fingerprint, start_checksum)
        require(record.data == data_fingerprint, f"The training data have changed since {self.path} began. {REMEDY}")
        # Format version 1 has no checksum of the start policy, so there only an unchanged `start` is accepted.
        is_start_unchanged = not any(change.path == ("start",) for change in self.changes)
        require(
            start_checksum == record.start if start_checksum and record.start else is_start_unchanged,
            f"start: {self.recipe.start} is not the policy that {self.path} started from. {REMEDY} "
            "To continue it, set `start` to a copy of that policy.",
        )
        has_policy = POLICY.is_format_directory(self.policy_directory)
        step = POLICY.read_index(self.policy_directory)["trained_steps"] if has_policy else 0
        return replace(record.update(self.recipe, self.changes, step), start=record.start or start_checksum)

    @contextmanager
    def acquire_lock(self, record: RunRecord) -> Iterator[None]:
        """Exclude other processes, clean up after one that was killed, and store the `record` of this attempt."""
        if not (self.path / RUN_FILE).exists():
            # A directory with only a lock file would not be recognized as a run.
            record.write(self.path)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise UserError(f"Another process is training {self.path}.") from error
        with lock:
            self._remove_stale_files()
            record.write(self.path)
            write_text(self.path / RECIPE_FILE, self.recipe.to_yaml())
            for change in self.changes:
                console.print(f"Recorded in {self.path / RUN_FILE}: {change}.")
            yield

    def _list_checkpoint_paths(self, stage_name: str) -> list[Path]:
        return [self.get_checkpoint_path(stage_name, is_sharded) for is_sharded in (False, True)]

    def _remove_stale_files(self) -> None:
        paths = [self.path / RUN_FILE, self.path / RECIPE_FILE, self.policy_directory]
        for name in self.recipe.stages:
            paths += [self.get_stage_directory(name), *self._list_checkpoint_paths(name)]
        for path in paths:
            remove_stale_temp_files(path)
        for name in self.finished_stages:
            self.remove_checkpoints(name)
