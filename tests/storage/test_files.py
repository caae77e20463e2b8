import errno
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyvla.errors import UserError, exit_on_user_error
from flyvla.storage.files import (
    read_json,
    read_json_array,
    read_json_records,
    remove_stale_temp_files,
    require_empty_directory,
    write_directory_atomically,
    write_file_atomically,
    write_text,
)


def test_failed_write_keeps_old_content_and_removes_temp_files(tmp_path):
    (tmp_path / "output").mkdir()
    (tmp_path / "output" / "file").write_text("old")
    with pytest.raises(OSError), write_file_atomically(tmp_path / "output" / "file") as temp_path:
        temp_path.write_text("partial")
        raise OSError
    with pytest.raises(OSError), write_directory_atomically(tmp_path / "output") as temp_path:
        (temp_path / "file").write_text("partial")
        raise OSError
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "output", tmp_path / "output" / "file"]
    assert (tmp_path / "output" / "file").read_text() == "old"


@given(st.lists(st.sampled_from(["[", "[", "]", "]", ",", " ", "\n", "1", '{"a": [2]}']), max_size=7).map("".join))
def test_read_json_array_matches_json_loads(tmp_path_factory, body):
    text = f"[{body}"
    file = tmp_path_factory.getbasetemp() / "array.json"
    file.write_text(text)
    try:
        expected = json.loads(text)
    except json.JSONDecodeError:
        with pytest.raises(UserError, match="not valid JSON"):
            list(read_json_array(file, ""))
    else:
        assert list(read_json_array(file, "")) == expected


@pytest.mark.parametrize(
    "read_file", [read_json, lambda path: list(read_json_array(path, "")), lambda path: list(read_json_records(path))]
)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ('["left \\ud800"]', r"U\+D800"),
        (f"[{'1' * 5000}]", "digits"),
    ],
    ids=["nesting", "surrogate", "integer"],
)
def test_pathological_json_is_rejected(tmp_path, read_file, text, message):
    (tmp_path / "invalid.json").write_text(text)
    with pytest.raises(UserError, match=rf"invalid\.json, line 1: .*{message}"):
        read_file(tmp_path / "invalid.json")


def test_read_json_preserves_surrogate_pairs_and_file_name_bytes(tmp_path):
    values = ["\N{HELICOPTER}", "caf\udce9.png", "\\ud800"]
    (tmp_path / "valid.json").write_text(json.dumps(values))
    assert read_json(tmp_path / "valid.json") == values


def test_writing_lone_surrogate_is_reported_as_user_error(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"), exit_on_user_error():
        write_text(tmp_path / "page.html", "caf\udce9")
    assert "U+DCE9" in capsys.readouterr().err


WRITER_PROGRAM = """
import sys
from pathlib import Path
from flyvla.storage import files

with getattr(files, sys.argv[1])(Path(sys.argv[2])) as temp_path:
    (temp_path / "file" if temp_path.is_dir() else temp_path).write_text(sys.argv[3])
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("function_name", "file"), [("write_file_atomically", "out"), ("write_directory_atomically", "out/file")]
)
def test_write_removes_temp_files_of_killed_writer_but_not_of_active_writer(tmp_path, function_name, file):
    def start_writer(text):
        arguments = [sys.executable, "-c", WRITER_PROGRAM, function_name, tmp_path / "out", text]
        process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    with start_writer("active") as active_writer, start_writer("killed") as killed_writer:
        killed_writer.kill()
        killed_writer.wait()
        start_writer("next").communicate()
        assert (tmp_path / file).read_text() == "next"
        assert len(list(tmp_path.glob(".*.draft-*"))) == 1
        remove_stale_temp_files(tmp_path / "out")
    assert active_writer.returncode == 0
    assert (tmp_path / file).read_text() == "active"
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_backup_directory_of_killed_writer_is_restored(tmp_path):
    (tmp_path / ".out.previous-1").mkdir()
    (tmp_path / ".out.previous-1" / "file").write_text("old")
    with pytest.raises(OSError), write_directory_atomically(tmp_path / "out"):
        raise OSError
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out" / "file"]


def test_write_succeeds_and_cleanup_is_skipped_without_file_locks(tmp_path, monkeypatch):
    def raise_lock_error(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", raise_lock_error)
    with write_file_atomically(tmp_path / "out") as temp_path:
        temp_path.write_text("new")
        remove_stale_temp_files(tmp_path / "out")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_output_directory_must_be_absent_or_contain_only_temp_files(tmp_path):
    require_empty_directory(tmp_path / "absent")
    (tmp_path / ".out.lock-1").touch()
    require_empty_directory(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="is not empty"):
        require_empty_directory(tmp_path)
    with pytest.raises(UserError, match="is not a directory"):
        require_empty_directory(tmp_path / "notes.txt")
