from dataclasses import replace

import pytest

from flyvla.errors import UserError
from flyvla.storage.manifest import POLICY


def add_unit(index, directory):
    return {**index, "unit": (directory / "unit.txt").read_text()}


def convert_to_centimeters(index, directory):
    return {**index, "length": 100 * index["length"], "unit": f"c{index['unit']}"}


VERSION_1 = replace(POLICY, migrations=())
VERSION_2 = replace(POLICY, migrations=(add_unit,))
VERSION_3 = replace(POLICY, migrations=(add_unit, convert_to_centimeters))


@pytest.mark.parametrize(
    ("directory_format", "contents"),
    [(VERSION_1, {"length": 2}), (VERSION_2, {"length": 2, "unit": "m"}), (VERSION_3, {"length": 200, "unit": "cm"})],
)
def test_every_earlier_version_is_migrated_in_memory(tmp_path, directory_format, contents):
    (tmp_path / "unit.txt").write_text("m")
    directory_format.write_manifest(tmp_path, contents)
    stored_bytes = (tmp_path / POLICY.index_file).read_bytes()
    with VERSION_3.open(tmp_path) as index:
        assert (index["length"], index["unit"]) == (200, "cm")
    assert VERSION_3.read_index(tmp_path) == index
    assert (tmp_path / POLICY.index_file).read_bytes() == stored_bytes


def test_earlier_version_can_be_overwritten(tmp_path):
    directory = tmp_path / "policy"
    for directory_format in (VERSION_1, VERSION_3):
        with directory_format.write_atomically(directory) as temp_directory:
            directory_format.write_manifest(temp_directory, {"length": 2})
    assert VERSION_3.read_index(directory)["format_version"] == 3


@pytest.mark.parametrize("version", [3, 0, "1", True, None])
def test_unsupported_version_is_rejected(tmp_path, version):
    VERSION_2.write_manifest(tmp_path, {"format_version": version})
    with pytest.raises(UserError, match="reads versions up to 2"):
        VERSION_2.read_index(tmp_path)
