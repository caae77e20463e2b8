"""Base class of sources that generate seeded routes, render their frames and cache the training split."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from flyvla.config.limits import MAX_EPISODES
from flyvla.datamodules.arrow_store import read_episodes, write_episodes
from flyvla.datamodules.generation.frame_sampling import FrameSamplingConfig
from flyvla.datamodules.source import Source, filter_by_scene
from flyvla.datamodules.validation import DatasetScanResult
from flyvla.episode import Episode
from flyvla.errors import require, require_at_most, require_positive
from flyvla.storage.cache import compute_hash
from flyvla.storage.images import require_image_size
from flyvla.storage.manifest import DATASET

# Increment this with any change to the generated data, to invalidate cached episodes.
GENERATOR_REVISION = 1
MAX_SCANNED_EPISODES = 100


@dataclass
class GeneratedSourceConfig:
    """The `data` keys that all generated sources have."""

    episodes: int = 3000
    seed: int = 0
    image_size: list[int] = field(default_factory=lambda: [128, 64])  # width and height
    frames: FrameSamplingConfig = field(default_factory=FrameSamplingConfig)
    cache: str = "runs/data"

    def __post_init__(self) -> None:
        require_positive(self, "episodes")
        require_at_most(self, "episodes", MAX_EPISODES)
        require_image_size(self.image_size)
        require(self.seed >= 0, f"seed is {self.seed}, expected 0 or more.")


class GeneratedSource(Source):
    """A source whose episodes are a deterministic function of the split, the seed and the episode index."""

    has_landmarks = True
    config: GeneratedSourceConfig
    cache_prefix: str  # of the cache directory's name
    input_fingerprint: object = None  # identifies what the episodes depend on besides the config

    @abstractmethod
    def generate_episode(self, split: str, seed: int, index: int, rng: np.random.Generator) -> Episode:
        """Return episode `index` of `split` and `seed`, without frames. All random draws must use `rng`."""

    @abstractmethod
    def render_frames(self, episode: Episode, rng: np.random.Generator) -> Episode:
        """Return `episode` with frames, whose poses are drawn from `rng`."""

    def read(self, split: str) -> list[Episode]:
        """Return the cached training episodes, and generate them first if necessary. `split` must be "train"."""
        require(split == "train", f'Only the training split of generated data is stored. Use sample() for "{split}".')
        if not DATASET.is_format_directory(self.cache_directory):
            self.generate(self.cache_directory, "train", self.config.episodes, self.config.seed)
        return read_episodes(self.cache_directory).episodes

    @property
    def cache_directory(self) -> Path:
        """The directory of the training episodes."""
        checksum = compute_hash(self.cache_settings, self.input_fingerprint, GENERATOR_REVISION)[:12]
        return Path(self.config.cache) / f"{self.cache_prefix}-{checksum}"

    @property
    def cache_settings(self) -> dict[str, object]:
        """The config as a cache key, with None for the values that do not affect the episodes."""
        return {**asdict(self.config), "cache": None}

    def generate(self, directory: Path, split: str, count: int, seed: int) -> None:
        """Write the episodes of `sample(split, count, seed)` to `directory`, with frames."""
        self.require_split(split)
        episodes = self.filmed(split, count, seed)
        write_episodes(directory, episodes, episode_count=count, image_size=self.config.image_size)

    def sample(self, split: str, count: int, seed: int, scenes: Sequence[str] = ()) -> list[Episode]:
        """Generate `count` episodes of `split` from `seed`, without frames. Filter by `scenes` unless it is empty."""
        return filter_by_scene(list(self._iter_episodes(split, count, seed)), scenes)

    def filmed(self, split: str, count: int, seed: int, scenes: Sequence[str] = ()) -> Iterator[Episode]:
        """Yield the episodes of `sample(split, count, seed, scenes)`, with frames."""
        for index, episode in enumerate(self._iter_episodes(split, count, seed)):
            if filter_by_scene([episode], scenes):
                yield self.render_frames(episode, np.random.default_rng([seed, index]))

    def scan_split(self, split: str) -> DatasetScanResult:
        """Return only the first episodes of `split`, so that inspection does not generate the full dataset."""
        episode_count = min(MAX_SCANNED_EPISODES, self.config.episodes)
        return DatasetScanResult(list(self.filmed(split, episode_count, self.config.seed)))

    def _iter_episodes(self, split: str, count: int, seed: int) -> Iterator[Episode]:
        self.require_split(split)
        for index in range(count):
            rng = np.random.default_rng([self.splits.index(split), seed, index])
            yield self.generate_episode(split, seed, index, rng)
