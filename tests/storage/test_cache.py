import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flyvla.storage import cache

PRINT_CACHED_VERSION = """
from flyvla import __version__
from flyvla.storage import cache

cache.MIN_COMPUTE_SECONDS = 0
print(cache.load_or_compute(("version",), lambda _: print("computed") or __version__))
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "RESULTS_DIRECTORY", str(tmp_path / "results"))
    monkeypatch.setattr(cache, "MIN_COMPUTE_SECONDS", 0)
    return tmp_path / "results"


def install_package_copy(directory, version):
    package_directory = directory / "flyvla"
    shutil.copytree(Path(cache.__file__).parents[1], package_directory, ignore=shutil.ignore_patterns("__pycache__"))
    (package_directory / "__init__.py").write_text(f"__version__ = {version!r}")


def read_cached_version(directory):
    return subprocess.check_output([sys.executable, "-c", PRINT_CACHED_VERSION], cwd=directory, text=True).split()


def test_installations_have_separate_cache_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in "ab":
        install_package_copy(tmp_path / name, version=name)
    outputs = [read_cached_version(tmp_path / name) for name in "abab"]
    assert outputs == [["computed", "a"], ["computed", "b"], ["a"], ["b"]]


def test_editing_source_in_any_subpackage_invalidates_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    install_package_copy(tmp_path, version="a")
    read_cached_version(tmp_path)
    for name in ("geometry.py", "datamodules/readers/openfly.py"):
        assert read_cached_version(tmp_path) == ["a"]
        (tmp_path / "flyvla" / name).write_text("")
        assert read_cached_version(tmp_path) == ["computed", "a"]


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda _: b"", lambda content: content[:-30], lambda content: content.replace(b"original", b"0riginal")],
    ids=["empty", "truncated", "changed"],
)
def test_corrupt_entry_is_recomputed(cache_directory, corrupt_content):
    cache.load_or_compute(("key",), lambda _: "original")
    (entry_path,) = cache_directory.iterdir()
    entry_path.write_bytes(corrupt_content(entry_path.read_bytes()))
    assert cache.load_or_compute(("key",), lambda _: "recomputed") == "recomputed"
    assert cache.load_or_compute(("key",), lambda _: "unused") == "recomputed"


def test_result_is_returned_when_cache_is_unwritable(cache_directory):
    cache_directory.touch()
    assert cache.load_or_compute(("key",), lambda _: 7) == 7
