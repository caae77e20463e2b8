"""The output directory of an evaluation: its lock, and which of its files may be replaced."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flyvla.errors import UserError, require
from flyvla.storage.files import read_json, remove_stale_temp_files, write_file_atomically, write_json
from flyvla.storage.manifest import compute_checksum

METRICS_FILE = "metrics.json"
TRAJECTORIES_FILE = "flights.jsonl"
ANSWERS_FILE = "answers.jsonl"
REPORT_FILE = "report.html"
CHECKSUMS_FILE = "eval-checksums.json"
LOCK_FILE = ".evaluation.lock"
ANSWER_KEYS = ["id", "split", "task", "question", "reference", "answer"]
TRAJECTORY_KEYS = {"id", "split", "outcome", "stopped", "collided", "poses"}


class OutputDirectory:
    """Writes result files in `path`, and replaces only those whose checksum shows that an evaluation wrote them.

    The constructor raises a UserError if any of `filenames` exists and cannot be replaced.
    """

    def __init__(self, path: Path, filenames: Sequence[str]) -> None:
        self.path = path
        self._checksums = _read_checksums(path, filenames)
        for filename in filenames:
            self._require_replaceable(filename)

    def write_file(self, filename: str, text: str) -> None:
        """Atomically write `text` to `filename`, and record its checksum."""
        self._require_replaceable(filename)
        content = text.encode()
        checksum = hashlib.sha256(content).hexdigest()
        # Both checksums are valid during the replacement, so that a crash leaves no unrecognized file.
        self._save_checksums(filename, [*self._checksums.get(filename, []), checksum])
        with write_file_atomically(self.path / filename) as temp_path:
            temp_path.write_bytes(content)
        self._save_checksums(filename, [checksum])

    def remove_stale_files(self, current_filenames: Sequence[str]) -> None:
        """Delete unedited result files other than `current_filenames`, since they would contradict the new metrics."""
        for path in list(self.path.iterdir()):
            if path.name not in current_filenames and self._is_unedited(path.name):
                path.unlink()

    def _is_unedited(self, filename: str) -> bool:
        path = self.path / filename
        return filename in self._checksums and path.is_file() and compute_checksum(path) in self._checksums[filename]

    def _require_replaceable(self, filename: str) -> None:
        path = self.path / filename
        require(not path.exists() or self._is_unedited(filename), _format_conflict_message(path))

    def _save_checksums(self, filename: str, checksums: list[str]) -> None:
        self._checksums[filename] = checksums
        write_json(self.path / CHECKSUMS_FILE, {"sha256": self._checksums})


@contextmanager
def lock_output_directory(path: Path, filenames: Sequence[str]) -> Iterator[OutputDirectory]:
    """Create and lock the directory `path`, and yield a writer for it.

    Raise a UserError if another evaluation holds the lock, or if writing `filenames` would overwrite a user's file.
    """
    require(path.is_dir() or not path.exists(), f"{path} is a file, expected a directory. Pass a different --out.")
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / LOCK_FILE).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another evaluation is writing to {path}. Wait for it, or change --out.") from error
    with lock:
        try:
            for filename in (*filenames, CHECKSUMS_FILE):
                remove_stale_temp_files(path / filename)
            yield OutputDirectory(path, filenames)
        finally:
            # Windows cannot unlink an open file, and rmdir fails if anything was written.
            with suppress(OSError):
                (path / LOCK_FILE).unlink()
                if is_new:
                    path.rmdir()


def _format_conflict_message(path: Path) -> str:
    return f"{path} is not the unedited output of an evaluation, so it was not replaced. Move it, or change --out."


def _read_checksums(directory: Path, filenames: Sequence[str]) -> dict[str, list[str]]:
    path = directory / CHECKSUMS_FILE
    if not path.exists():
        return {
            name: [compute_checksum(directory / name)] for name in filenames if _has_result_layout(directory / name)
        }
    content = read_json(path)
    checksums = content.get("sha256") if isinstance(content, dict) and len(content) == 1 else None
    if not (isinstance(checksums, dict) and all(isinstance(value, list) for value in checksums.values())):
        raise UserError(_format_conflict_message(path))
    return checksums


def _has_result_layout(path: Path) -> bool:
    """Recognize a result file without a checksum by its exact serialization and its agreement with metrics.json."""
    try:
        text = path.read_text(encoding="utf-8")
        if path.name == ANSWERS_FILE:
            return all(list(record) == ANSWER_KEYS for record in _parse_exact_lines(text))
        metrics_text = path.with_name(METRICS_FILE).read_text(encoding="utf-8")
        metrics = json.loads(metrics_text)
        if path.name == REPORT_FILE:
            return "<p>Evaluated by flyvla with seed " in text and text.rstrip().endswith("</script>\n</html>")
        if path.name == METRICS_FILE:
            is_exact = text == json.dumps(metrics, indent=2) + "\n"
            return is_exact and path.with_name(REPORT_FILE).exists() and all(map(_is_split_summary, metrics.values()))
        head = path.stem.partition("-")[2]
        expected = {
            (split, outcome): count
            for split, summary in metrics.items()
            for outcome, count in (summary["heads"][head] if head else summary).get("outcomes", {}).items()
        }
        records = _parse_exact_lines(text)
        has_trajectory_keys = all(record.keys() - {"unparseable"} == TRAJECTORY_KEYS for record in records)
        return has_trajectory_keys and Counter((record["split"], record["outcome"]) for record in records) == expected
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return False


def _is_split_summary(summary: dict[str, Any]) -> bool:
    known_keys = {"episodes", "intervals", "outcomes", "by_landmarks", "by_scene", "flight_time", "hover_time"}
    known_keys |= {"controls", "questions", "heads", "replies", "actions", *summary["intervals"]}
    if "sr" in summary and summary["sr"] != round(100 * summary["outcomes"].get("success", 0) / summary["episodes"], 2):
        return False
    return {"by_scene", "controls"} <= summary.keys() <= known_keys


def _parse_exact_lines(text: str) -> list[dict[str, Any]]:
    records = [json.loads(line) for line in text.splitlines()]
    if text != "".join(json.dumps(record) + "\n" for record in records):
        raise ValueError("The text differs from the output of json.dumps.")
    return records
