"""Text and JSON reading, and atomic writes: after a crash, a path has either its old or its new content."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from flyvla.errors import UserError, require, require_valid_unicode
from flyvla.storage.temp_files import TEMP_FILE_PATTERN, find_writers, open_writer, remove_stale_writers

# Python decodes the non-UTF-8 bytes of a file name as U+DC80 to U+DCFF, and can open such a name again.
FILE_NAME_BYTES = re.compile("[\udc80-\udcff]")
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
NON_WHITESPACE = re.compile(r"\S")
ARRAY_START = re.compile(r"\s*\[\s*(?P<array_end>]\s*\Z)?")
ITEM_SEPARATOR = re.compile(r"\s*(,\s*|(?P<array_end>]\s*\Z))")

_DECODER = json.JSONDecoder()
# Listing a directory for each file that is written to it would take quadratic time.
_find_writers_cached = lru_cache(maxsize=64)(find_writers)


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path` without a byte-order mark, or raise a UserError."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    """Parse `path` as one JSON value. Invalid JSON raises a UserError with the line number."""
    text = read_text(path)
    value, end = _decode_json(path, text, len(text) - len(text.lstrip()))
    if extra_data := NON_WHITESPACE.search(text, end):
        raise UserError(f"{_format_location(path, text, extra_data.start())}: not valid JSON (Extra data).")
    return value


def read_json_array(path: Path, not_array_message: str) -> Iterator[Any]:
    """Yield the items of the JSON array in `path`, or raise a UserError with `not_array_message` if it has none.

    Items are parsed lazily, because the fully parsed array takes about ten times the file's size in memory.
    """
    text = read_text(path)
    delimiter = ARRAY_START.match(text)
    require(delimiter, not_array_message)
    while delimiter and not delimiter["array_end"]:
        item, end = _decode_json(path, text, delimiter.end())
        if not (delimiter := ITEM_SEPARATOR.match(text, end)):
            cause = "Expecting a comma, or the end of the array and of the file"
            raise UserError(f"{_format_location(path, text, end)}: not valid JSON ({cause}).")
        yield item


def read_json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield `(location, record)` for each record of `path`, which is a JSON array or a JSON Lines file.

    The location is `record N` in an array and `line N` otherwise, for use in error messages.
    """
    text = read_text(path)
    start = 0
    end = 0
    line_number = 1
    while match := NON_WHITESPACE.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        value, end = _decode_json(path, text, start)
        if isinstance(value, list):
            yield from ((f"record {index}", record) for index, record in enumerate(value, start=1))
        else:
            yield f"line {line_number}", value


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON. NaN and infinity raise a ValueError."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_file_atomically(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds."""
    try:
        remove_stale_writers(path.absolute(), _find_writers_cached(path.absolute().parent))
        with open_writer(path) as writer:
            yield writer.temp_path
            _sync_file(writer.temp_path)
            writer.temp_path.replace(path)
    except OSError as error:
        # The error of a failed write call has no file name.
        error.filename = error.filename or str(path)
        raise


@contextmanager
def write_directory_atomically(path: Path, resumable: bool = False) -> Iterator[Path]:
    """Yield a temporary directory to fill, and rename it to `path` if the block succeeds.

    The directory starts empty, unless `resumable` is set: then it keeps the files of an earlier block that failed.
    """
    path = path.resolve()
    remove_stale_temp_files(path)
    with open_writer(path) as writer:
        temp_directory = path.with_name(f".{path.name}.unfinished") if resumable else writer.temp_path
        temp_directory.mkdir(exist_ok=resumable)
        try:
            yield temp_directory
            for file in filter(Path.is_file, temp_directory.rglob("*")):
                _sync_file(file)
            if path.exists():
                path.rename(writer.backup_path)
            temp_directory.rename(path)
        finally:
            # A resumable directory is removed only if it is empty.
            with suppress(OSError):
                temp_directory.rmdir()


def remove_stale_temp_files(path: Path) -> None:
    """Remove the temporary files of killed writers of `path`, and restore a directory that one had renamed."""
    remove_stale_writers(path.resolve(), find_writers(path.resolve().parent))


def require_empty_directory(directory: Path) -> None:
    """Raise a UserError unless `directory` is absent, or is empty except for temporary files of atomic writes."""
    if not directory.exists():
        return
    remedy = "Choose another output directory, or delete it."
    require(directory.is_dir(), f"Output path {directory} exists and is not a directory. {remedy}")
    require(
        all(TEMP_FILE_PATTERN.fullmatch(entry.name) for entry in directory.iterdir()),
        f"Output directory {directory} is not empty. {remedy}",
    )


def _sync_file(path: Path) -> None:
    """Call fsync on `path`, so that a power loss after the rename cannot leave an empty file."""
    with path.open("r+b") as stream:
        os.fsync(stream)


def _decode_json(path: Path, text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value at index `start` of `text`, and the index after it. Errors name `path`."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        if SURROGATE_ESCAPE.search(text, start, end):
            require_valid_unicode(FILE_NAME_BYTES.sub("", json.dumps(value, ensure_ascii=False)), "the text")
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except RecursionError:
        raise UserError(f"{_format_location(path, text, start)}: the JSON is nested too deeply.") from None
    # An integer with thousands of digits raises a ValueError.
    except (UserError, ValueError) as error:
        raise UserError(f"{_format_location(path, text, start)}: {error}") from error
    return value, end


def _format_location(path: Path, text: str, index: int) -> str:
    line_number = text.count("\n", 0, index) + 1
    return f"{path}, line {line_number}"
