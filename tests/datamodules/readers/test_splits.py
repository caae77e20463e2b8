from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from flyvla.datamodules.readers.splits import AutoSplitReader, SplitConfig
from flyvla.errors import UserError

NAMES = st.lists(st.text("abcdefgh-0123456789", min_size=1, max_size=6), min_size=2, max_size=40, unique=True)


def assign_splits(names, **settings):
    class NameListReader(AutoSplitReader):
        def find_all(self):
            return [SimpleNamespace(id=name, scene="site") for name in names]

    source = NameListReader(SplitConfig("unused", **settings))
    return {episode.id: split for split in source.splits for episode in source.find(split)}


@pytest.mark.parametrize("pattern", ["flight-{}", "f{:02}", "DJI_{:04}"])
def test_adding_flights_changes_no_assignment(pattern):
    names = [pattern.format(index) for index in range(200)]
    before = assign_splits(names[:30])
    for name_count in (35, 60, 200):
        assert before.items() <= assign_splits(names[:name_count]).items()


@given(NAMES)
def test_every_split_is_nonempty_and_two_flights_omit_validation(names):
    for name_count in range(2, len(names) + 1):
        expected = {"train", "unseen"} if name_count == 2 else {"train", "val", "unseen"}
        assert set(assign_splits(names[:name_count]).values()) == expected


@given(NAMES)
def test_training_flight_is_never_held_out_later(names):
    # With this many names no split is empty, so each name is assigned by its hash alone.
    by_hash = assign_splits([*names, *(f"other {index}" for index in range(200))])
    assume("train" in (by_hash[names[0]], by_hash[names[1]]))
    assignments = [assign_splits(names[:name_count]) for name_count in range(2, len(names) + 1)]
    for index, before in enumerate(assignments):
        allowed = {"train"} if "val" in before.values() else {"train", "val"}
        trained = [name for name, split in before.items() if split == "train"]
        assert {after[name] for after in assignments[index:] for name in trained} <= allowed


def test_split_sizes_approach_configured_fractions():
    splits = list(assign_splits(list(map(str, range(5000))), held_out={"val": 0.1, "unseen": 0.3}).values())
    assert [splits.count(split) / 5000 for split in ("val", "unseen")] == pytest.approx([0.1, 0.3], abs=0.02)


def test_fractions_that_sum_to_one_are_rejected():
    with pytest.raises(UserError, match="add up to 1"):
        SplitConfig("unused", held_out={"val": 0.5, "unseen": 0.5})
