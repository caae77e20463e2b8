"""A weighted mixture of several data sources."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import MISSING

from flyvla.config.registry import SOURCE, NestedComponent
from flyvla.datamodules.source import Source, SplitInfo
from flyvla.datamodules.validation import DatasetIssue, DatasetScanResult
from flyvla.episode import Camera, Episode
from flyvla.errors import require, require_choice
from flyvla.worlds import World

MAX_SAMPLES_PER_EPOCH = 50_000_000

# The signature of `Source.sample` and `Source.filmed`.
EpisodeSampler = Callable[[str, int, int, Sequence[str]], Iterable[Episode]]


@dataclass
class MixtureConfig:
    """The `data` section of `source: mix`."""

    sources: dict[str, Any] = MISSING  # a complete `data` section for each name
    weights: dict[str, float] = MISSING  # the relative number of samples per epoch for each name

    @property
    def nested(self) -> list[NestedComponent]:
        """The sections that configure other components."""
        return [(f"sources.{name}", SOURCE, source) for name, source in self.sources.items()]

    def __post_init__(self) -> None:
        self.sources = {name: source for name, source in self.sources.items() if source is not None}
        require(self.sources, "sources is empty, expected at least one data section.")
        for name in self.sources:
            require("/" not in name, f'sources: the name "{name}" contains a slash. Rename it.')
            require(
                0 < self.weights.get(name, 0) < float("inf"),
                f"weights.{name} is {self.weights.get(name, 'missing')}, expected a number above 0.",
            )


class MixtureSource(Source):
    """Combines named sources. Their ids, scenes and splits get the prefix `NAME/`, and `train` mixes all of them."""

    Config = MixtureConfig

    def __init__(self, config: MixtureConfig) -> None:
        self.config = config
        self.sources: dict[str, Source] = {
            name: SOURCE.parse_section(section, f"data.sources.{name}").build()
            for name, section in config.sources.items()
        }
        self.has_landmarks = all(source.has_landmarks for source in self.sources.values())
        self.lenient = any(source.lenient for source in self.sources.values())
        self.splits = ["train"]
        self.splits += [f"{name}/{split}" for name, source in self.sources.items() for split in source.splits]

    def read(self, split: str) -> list[Episode]:
        """Return the episodes of `split`. In `train`, sources are oversampled to their weights and never truncated."""
        if split != "train":
            name, source, source_split = self._resolve_split(split)
            return _prefix_episodes(name, source.read(source_split))
        episodes_by_source = {name: source.read(split) for name, source in self.sources.items()}
        sample_counts = {
            name: sum(len(episode.frames or ()) * episode.weight for episode in episodes)
            for name, episodes in episodes_by_source.items()
        }
        weights = {name: self.config.weights[name] for name in self.sources}
        samples_per_weight = max(sample_counts[name] / weights[name] for name in self.sources)
        require(
            samples_per_weight * sum(weights.values()) <= MAX_SAMPLES_PER_EPOCH,
            f"data.weights={weights} gives over {MAX_SAMPLES_PER_EPOCH:,} samples per epoch. "
            "Reduce the ratio between the weights.",
        )
        mixed_episodes = []
        for name, episodes in episodes_by_source.items():
            repeat_factor = samples_per_weight * weights[name] / (sample_counts[name] or 1)
            mixed_episodes += _prefix_episodes(name, episodes, repeat_factor)
        return mixed_episodes

    def get_split_info(self, split: str, scenes: Sequence[str] = ()) -> SplitInfo:
        """Return the metadata of `split` in `scenes`, from the source that `split` names."""
        if split == "train":
            return SplitInfo()
        name, source, source_split = self._resolve_split(split)
        source_scenes = _select_scenes(name, scenes)
        if scenes and not source_scenes:
            return SplitInfo()
        info = source.get_split_info(source_split, source_scenes)
        return replace(info, issues=_prefix_issues(name, info.issues))

    def sample(self, split: str, count: int, seed: int, scenes: Sequence[str] = ()) -> list[Episode]:
        """Call `sample` on the sources of `split` with `seed` and `scenes`, dividing `count` equally."""
        return self._sample_sources(lambda source: source.sample, split=split, count=count, seed=seed, scenes=scenes)

    def filmed(self, split: str, count: int, seed: int, scenes: Sequence[str] = ()) -> list[Episode]:
        """Call `filmed` on the sources of `split` with `seed` and `scenes`, dividing `count` equally."""
        return self._sample_sources(lambda source: source.filmed, split=split, count=count, seed=seed, scenes=scenes)

    def scan_split(self, split: str) -> DatasetScanResult:
        """Scan the sources of `split`, and join the results."""
        results = {
            name: source.scan_split(source_split)
            for name, source, source_split in map(self._resolve_split, self._expand_split(split))
        }
        return DatasetScanResult.join(
            DatasetScanResult(
                episodes=_prefix_episodes(name, result.episodes),
                issues=_prefix_issues(name, result.issues),
                reports=[replace(report, id=f"{name}/{report.id}") for report in result.reports],
            )
            for name, result in results.items()
        )

    def get_cameras(self) -> list[Camera]:
        """Return the training cameras of all sources."""
        return [camera for source in self.sources.values() for camera in source.get_cameras()]

    def set_views(self, views: Sequence[Camera]) -> None:
        """Pass `views` to every source."""
        for source in self.sources.values():
            source.set_views(views)

    def get_instructions(self) -> list[str]:
        """Return the training instructions of all sources."""
        return [instruction for source in self.sources.values() for instruction in source.get_instructions()]

    def world(self, scene: str) -> World | None:
        """Return the world of `scene`, which has the form `NAME/SCENE`."""
        name, _, source_scene = scene.partition("/")
        return self.sources[name].world(source_scene)

    def _sample_sources(
        self, get_sampler: Callable[[Source], EpisodeSampler], split: str, count: int, seed: int, scenes: Sequence[str]
    ) -> list[Episode]:
        prefixed_splits = self._expand_split(split)
        count_per_source = max(count // len(prefixed_splits), 1)
        episodes = []
        for name, source, source_split in map(self._resolve_split, prefixed_splits):
            source_scenes = _select_scenes(name, scenes)
            if source_scenes or not scenes:
                sample_episodes = get_sampler(source)
                episodes += _prefix_episodes(name, sample_episodes(source_split, count_per_source, seed, source_scenes))
        return episodes

    def _expand_split(self, split: str) -> list[str]:
        return [f"{name}/train" for name in self.sources] if split == "train" else [split]

    def _resolve_split(self, split: str) -> tuple[str, Source, str]:
        """Return the source name, the source and the unprefixed split for `split`, which is `NAME/SPLIT`."""
        require_choice("split", split, self.splits)
        name, _, source_split = split.partition("/")
        return name, self.sources[name], source_split


def _select_scenes(name: str, scenes: Sequence[str]) -> list[str]:
    """Return the `scenes` of the source `name`, without their prefix."""
    return [scene.removeprefix(f"{name}/") for scene in scenes if scene.startswith(f"{name}/")]


def _prefix_episodes(name: str, episodes: Iterable[Episode], repeat_factor: float = 1.0) -> list[Episode]:
    return [
        replace(
            episode, id=f"{name}/{episode.id}", scene=f"{name}/{episode.scene}", weight=episode.weight * repeat_factor
        )
        for episode in episodes
    ]


def _prefix_issues(name: str, issues: Iterable[DatasetIssue]) -> list[DatasetIssue]:
    return [replace(issue, id=f"{name}/{issue.id}") for issue in issues]
