"""`Source`, the base class of everything that a recipe's `data.source` can name."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from flyvla.datamodules.validation import DatasetIssue, DatasetScanResult
from flyvla.episode import Camera, Episode
from flyvla.errors import require_choice
from flyvla.worlds import World, require_distinct_simulators


@dataclass(frozen=True)
class SplitInfo:
    """The metadata of a split that evaluation needs before it samples episodes."""

    protocol: str | None = None  # the scoring protocol of the benchmark that the split belongs to
    episode_count: int | None = None  # the maximum that `Source.sample` returns; None if unbounded or unknown
    issues: Sequence[DatasetIssue] = ()  # of the episodes that `Source.sample` never returns


class Source(ABC):
    """A provider of episodes, constructed from an instance of its `Config` dataclass.

    A subclass must define `read`, and may define `world` for closed-loop evaluation.
    """

    splits: Sequence[str] = ("train", "seen", "val", "unseen", "hard")
    has_landmarks = False  # episodes list the landmarks of their routes, from which rationales can be generated
    lenient = False  # invalid episodes are counted and skipped, instead of raising an error

    def require_split(self, split: str) -> None:
        """Raise a UserError if `split` is not one of `splits`."""
        require_choice("split", split, self.splits)

    @abstractmethod
    def read(self, split: str) -> list[Episode]:
        """Return all episodes of `split`, with their frames. Training reads the split `train`."""

    def get_cameras(self) -> list[Camera]:
        """Return the camera of each training episode."""
        return [episode.camera for episode in self.read("train")]

    def set_views(self, views: Sequence[Camera]) -> None:
        """Receive the policy's `views`.

        A source that caches downscaled frames should reproject them first, because a later crop would blur them.
        """
        return None

    def get_split_info(self, split: str, scenes: Sequence[str] = ()) -> SplitInfo:
        """Return the metadata of `split`, restricted to `scenes` unless that is empty."""
        return SplitInfo()

    def sample(self, split: str, count: int, seed: int, scenes: Sequence[str] = ()) -> list[Episode]:
        """Return at most `count` evaluation episodes of `split`, sampled with `seed`.

        They are restricted to `scenes` unless that is empty. An episode needs frames only if its scene has no world.
        """
        return sample_stratified(filter_by_scene(self.read(split), scenes), count, seed)

    def filmed(self, split: str, count: int, seed: int, scenes: Sequence[str] = ()) -> Iterable[Episode]:
        """Return the episodes of `sample(split, count, seed, scenes)`, with frames like those of training."""
        return self.sample(split, count, seed, scenes)

    def scan_split(self, split: str) -> DatasetScanResult:
        """Return all episodes of `split`, valid or not, and their issues."""
        return DatasetScanResult(self.read(split))

    def get_instructions(self) -> list[str]:
        """Return enough training instructions to build a vocabulary. An override must avoid slow work."""
        return [episode.instruction for episode in self.read("train")]

    def world(self, scene: str) -> World | None:
        """Return the world for closed-loop rollouts in `scene`, or None if there is none."""
        return None

    def get_worlds(self, episodes: Iterable[Episode]) -> dict[str, World]:
        """Return the worlds of the scenes of `episodes`, by scene. Scenes without a world are omitted."""
        scenes = dict.fromkeys(episode.scene for episode in episodes)
        worlds = {scene: world for scene in scenes if (world := self.world(scene))}
        require_distinct_simulators({scene: world.address for scene, world in worlds.items()})
        return worlds


def filter_by_scene(episodes: list[Episode], scenes: Sequence[str]) -> list[Episode]:
    """Return the `episodes` that are in `scenes`, or all of them if `scenes` is empty."""
    return [episode for episode in episodes if episode.scene in scenes] if scenes else episodes


def sample_stratified(episodes: Sequence[Episode], episode_count: int, seed: int) -> list[Episode]:
    """Return at most `episode_count` of `episodes`: one per scene, then in proportion to each scene's size.

    For the same `seed`, a smaller sample is a subset of a larger one.
    """
    indices_by_scene = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(episodes)).tolist():
        indices_by_scene[episodes[index].scene].append(index)
    by_quantile = sorted(
        (rank / len(indices), index) for indices in indices_by_scene.values() for rank, index in enumerate(indices)
    )
    return [episodes[index] for index in sorted(index for _, index in by_quantile[:episode_count])]
