"""Train, validation and test splits for datasets that define none.

Whole scenes or episodes are assigned, because neighboring frames are correlated.
"""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from flyvla.datamodules.readers.recorded import Recorded, RecordedConfig
from flyvla.datamodules.validation import DatasetIssue
from flyvla.episode import Episode
from flyvla.errors import require, require_choice
from flyvla.storage.cache import compute_hash


@dataclass
class SplitConfig(RecordedConfig):
    """The `data` keys of a reader that assigns splits. A member of a split is an episode or a scene."""

    split_by: str = "episode"  # or scene
    split_method: str = "hash"  # or rank, which gives exact fractions but reassigns members when some are added
    # For each split except train, a fraction or the names of its members.
    held_out: dict[str, float | list[str] | None] = field(default_factory=lambda: {"val": 0.1, "unseen": 0.1})

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("split_by", self.split_by, ["episode", "scene"])
        require_choice("split_method", self.split_method, ["hash", "rank"])
        for split, members in self.held_out.items():
            require(
                split != "train"
                and (members is None or isinstance(members, list) or (type(members) is float and 0 < members < 1)),
                f"held_out.{split} is {members}, expected a fraction between 0 and 1 or a list of names. "
                "The train split is the remainder, and cannot be listed.",
            )
        total_fraction = sum(fraction for fraction in self.held_out.values() if isinstance(fraction, float))
        require(total_fraction < 1, f"The fractions in held_out add up to {total_fraction:g}, expected less than 1.")


class AutoSplitReader(Recorded):
    """The base class of readers whose datasets define no splits. A subclass defines `find_all`."""

    def __init__(self, config: SplitConfig) -> None:
        super().__init__(config)
        self._split_config = config

    @abstractmethod
    def find_all(self) -> list[Episode | DatasetIssue]:
        """Return every episode of the dataset, and a `DatasetIssue` for each invalid one."""

    @cached_property
    def splits(self) -> list[str]:  # type: ignore[override]
        """The split names. A split that is defined by a fraction is omitted if it receives no member."""
        return ["train", *(split for split in self._split_config.held_out if split in self._assignment.values())]

    def require_split(self, split: str) -> None:
        """Raise a UserError if `split` is unknown, or is configured but has no member."""
        is_configured = self._split_config.held_out.get(split)
        require(split in self.splits or not is_configured, self._format_empty_split_error(split))
        super().require_split(split)

    def find(self, split: str) -> Iterator[Episode | DatasetIssue]:
        """Return the items of `find_all` that are assigned to `split`."""
        require(split in self._assignment.values(), self._format_empty_split_error(split))
        return (item for item in self._all_items if self._assignment[self._get_member_name(item)] == split)

    @cached_property
    def _all_items(self) -> list[Episode | DatasetIssue]:
        return self.find_all()

    @cached_property
    def _assignment(self) -> dict[str, str]:
        """The split of each member. Invalid episodes count, so that fixing or excluding one reassigns no other."""
        config = self._split_config
        names = set(map(self._get_member_name, self._all_items))
        listed: dict[str, str] = {}
        for split, members in config.held_out.items():
            for name in map(str, members) if isinstance(members, list) else ():
                require_choice(f"{config.split_by} in data.held_out.{split}:", name, names)
                first_split = listed.setdefault(name, split)
                require(
                    first_split == split, f"data.held_out lists {name} in both {first_split} and {split}. Remove one."
                )
        fractions = {split: fraction for split, fraction in config.held_out.items() if isinstance(fraction, float)}
        unlisted = sorted(names - listed.keys(), key=compute_hash)
        if config.split_method == "rank":
            return listed | assign_by_rank(unlisted, fractions, len(names))
        return listed | assign_by_hash(unlisted, fractions)

    def _get_member_name(self, item: Episode | DatasetIssue) -> str:
        return item.scene if self._split_config.split_by == "scene" else item.id

    def _format_empty_split_error(self, split: str) -> str:
        return (
            f"Split {split} is empty: the dataset has only {len(self._assignment)} {self._split_config.split_by}(s). "
            "Hold out fewer, for example with data.held_out.val=null."
        )


def assign_by_hash(names: Sequence[str], fractions: Mapping[str, float]) -> dict[str, str]:
    """Assign each of `names`, which are sorted by hash, to a split of `fractions` or to train by its hash alone.

    An empty split takes a name from another held-out split, or else the first name of train. Adding names never
    increases the number taken from train, so a name that was trained on while every split had a member stays there.
    """
    splits = [*fractions, "train"]
    upper_bounds = list(itertools.accumulate(fractions.values()))
    members: dict[str, list[str]] = {split: [] for split in splits}
    for name in names:
        members[splits[bisect.bisect(upper_bounds, int(compute_hash(name)[:8], 16) / 16**8)]].append(name)
    # In order of priority: training can run without validation data, but not without training data.
    priority = ["train", *sorted(fractions, key=lambda split: split == "val")]
    for index, split in enumerate(priority):
        donors = [other for other in priority[1:] if len(members[other]) > 1]
        donors += [other for other in priority[:index:-1] if members[other]]
        donors += ["train"] * (len(members["train"]) > 1)
        if donors and not members[split]:
            members[split].append(members[donors[0]].pop(0))
    return {name: split for split, split_names in members.items() for name in split_names}


def assign_by_rank(names: Sequence[str], fractions: Mapping[str, float], total_count: int) -> dict[str, str]:
    """Assign the next `fraction * total_count` of `names`, and at least one, to each split of `fractions`."""
    assignment = dict.fromkeys(names, "train")
    remaining = iter(names)
    for split, fraction in fractions.items():
        assignment |= dict.fromkeys(itertools.islice(remaining, max(1, round(fraction * total_count))), split)
    return assignment
