"""The base class of dataset readers: episode selection, validation, worlds and frame caching."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import MISSING

from flyvla.config.registry import WORLD, ComponentSpec, NestedComponent
from flyvla.console import console
from flyvla.datamodules.frame_loaders import RenderedImages, VideoImages, create_rendered_frames
from flyvla.datamodules.readers.gimbal import StabilizedImages
from flyvla.datamodules.source import Source, SplitInfo, filter_by_scene, sample_stratified
from flyvla.datamodules.validation import ACTION_MISMATCH, NO_FRAMES, UNREADABLE_FRAMES, DatasetIssue, DatasetScanResult
from flyvla.datamodules.views import reproject_episodes
from flyvla.episode import Camera, Episode
from flyvla.errors import UserError, require, require_choice
from flyvla.storage.cache import compute_hash
from flyvla.storage.files import read_text
from flyvla.storage.images import require_image_size
from flyvla.storage.manifest import DATASET
from flyvla.worlds import World, require_distinct_simulators
from flyvla.worlds.simulators.base import SimulatorConfig

MAX_VOCABULARY_EPISODES = 5000


@dataclass
class RecordedConfig:
    """The `data` keys that all readers share. A custom reader uses or extends this class as its `Config`."""

    root: str = MISSING
    scenes: list[str] = field(default_factory=list)  # by default, all
    exclude: list[str] | str = field(default_factory=list)  # episode ids, or a file with one id per line
    worlds: dict[Any, Any] = field(default_factory=dict)  # a world section for each scene
    cache: str = "runs/data"  # the directory for frames that are rendered or decoded from a video
    image_size: list[int] | None = None  # of cached frames; by default, the policy's input size

    def __post_init__(self) -> None:
        if self.image_size is not None:
            require_image_size(self.image_size)
        self.worlds = {str(scene): world for scene, world in self.worlds.items() if world is not None}

    @property
    def nested(self) -> list[NestedComponent]:
        """The sections that configure other components."""
        return [(f"worlds.{scene}", WORLD, world) for scene, world in self.worlds.items()]

    @property
    def root_directory(self) -> Path:
        """The expanded path of `root`, which must be an existing directory."""
        directory = Path(self.root).expanduser()
        require(directory.is_dir(), f"data.root: {directory} is not a directory.")
        return directory


class Recorded(Source):
    """The base class of readers. A subclass defines `Config`, `splits` and `find`."""

    # Users cannot fix a public dataset, so its invalid episodes are skipped. A reader of user data sets this to False.
    lenient = True
    no_frames_cause = "the episode has no frames"
    protocol: str | None = None  # the scoring protocol of the benchmark

    def __init__(self, config: RecordedConfig) -> None:
        self._config = config
        self._unfiltered_scans: dict[str, DatasetScanResult] = {}
        self._checked_scans: dict[str, DatasetScanResult] = {}
        self._reported_splits: set[str] = set()
        self._worlds: dict[str, World] = {}
        self._views: Sequence[Camera] = ()

    @abstractmethod
    def find(self, split: str) -> Iterable[Episode | DatasetIssue]:
        """Yield every episode of `split`, and a `DatasetIssue` for each invalid one."""

    def scan_split(self, split: str) -> DatasetScanResult:
        """Return the episodes and issues of `split` that `data.scenes` and `data.exclude` select."""
        self.require_split(split)
        config = self._config
        unfiltered = self._get_unfiltered_scan(split)
        self._require_known_names("scene", [*config.scenes, *config.worlds], split, lambda item: item.scene)
        self._require_known_names("excluded id", self._excluded_ids, split, lambda item: item.id)

        def is_selected(item: Episode | DatasetIssue) -> bool:
            return item.id not in self._excluded_ids and (not config.scenes or item.scene in config.scenes)

        result = DatasetScanResult(
            episodes=list(filter(is_selected, unfiltered.episodes)), issues=list(filter(is_selected, unfiltered.issues))
        )
        cause = f"{self.no_frames_cause}, and data.worlds has no world to render them in"
        frame_issues = [
            DatasetIssue.from_episode(episode, NO_FRAMES, cause)
            for episode in result.valid_episodes
            if not episode.frames and episode.scene not in config.worlds
        ]
        return replace(result, issues=result.issues + frame_issues)

    def read(self, split: str) -> list[Episode]:
        """Return the valid episodes of `split`. Frames that are slow to load are first cached per scene."""
        episodes = self._add_rendered_frames(self._require_valid_episodes(split))
        slow_episodes: dict[str, list[Episode]] = {}
        for episode in episodes:
            if episode.frames and isinstance(episode.frames.images, RenderedImages | StabilizedImages | VideoImages):
                slow_episodes.setdefault(episode.scene, []).append(episode)
        if not slow_episodes:
            return episodes
        cached = self._cache_frames(split, slow_episodes)
        return [
            _use_cached_frames(episode, cached[episode.id]) if episode.id in cached else episode for episode in episodes
        ]

    def get_cameras(self) -> list[Camera]:
        """Return the camera of each training episode, without rendering or caching frames."""
        return [episode.camera for episode in self._require_valid_episodes("train")]

    def set_views(self, views: Sequence[Camera]) -> None:
        """Set the `views` that frames are reprojected to before they are cached."""
        self._views = views

    def get_split_info(self, split: str, scenes: Sequence[str] = ()) -> SplitInfo:
        """Return the metadata of `split`, restricted to `scenes` unless that is empty."""
        result = self._get_evaluation_scan(split)
        return SplitInfo(
            protocol=self.protocol,
            episode_count=len(filter_by_scene(result.valid_episodes, scenes)),
            issues=[issue for issue in result.issues if not scenes or issue.scene in scenes],
        )

    def sample(self, split: str, count: int, seed: int, scenes: Sequence[str] = ()) -> list[Episode]:
        """Return at most `count` evaluation episodes of `split` in `scenes`, sampled with `seed`."""
        self._require_distinct_simulators(scenes)
        result = self._get_evaluation_scan(split)
        self._report_issues(split, result)
        return sample_stratified(filter_by_scene(result.valid_episodes, scenes), count, seed)

    def filmed(self, split: str, count: int, seed: int, scenes: Sequence[str] = ()) -> list[Episode]:
        """Return the episodes of `sample(split, count, seed, scenes)` whose labels and frames are valid.

        Only episodes without recorded frames need a world.
        """
        valid_ids = {episode.id for episode in self._get_valid_episodes(split)}
        candidates = filter_by_scene(self._get_evaluation_scan(split).valid_episodes, scenes)
        episodes = [episode for episode in sample_stratified(candidates, count, seed) if episode.id in valid_ids]
        if not all(episode.frames for episode in episodes):
            self._require_distinct_simulators(scenes)
        return self._add_rendered_frames(episodes)

    def get_instructions(self) -> list[str]:
        """Return the instructions of at most `MAX_VOCABULARY_EPISODES` evenly spaced training episodes."""
        episodes = self._require_valid_episodes("train")
        return [episode.instruction for episode in episodes[:: 1 + len(episodes) // MAX_VOCABULARY_EPISODES]]

    def world(self, scene: str) -> World | None:
        """Return the world that `data.worlds` configures for `scene`, building it on first use."""
        if scene in self._config.worlds and scene not in self._worlds:
            self._worlds[scene] = self._parse_world_section(scene).build()
        return self._worlds.get(scene)

    def _cache_frames(self, split: str, episodes_by_scene: dict[str, list[Episode]]) -> dict[str, Episode]:
        """Write each scene of `episodes_by_scene` to `data.cache` unless it is there, and return the episodes by id."""
        # Importing `datasets` takes seconds, and scoring and inspection do not need it.
        from flyvla.datamodules.arrow_store import compute_content_hash, read_episodes, write_episodes

        image_size = self._config.image_size
        if self._views and image_size:
            episodes_by_scene = {
                scene: reproject_episodes(episodes, self._views, image_size)
                for scene, episodes in episodes_by_scene.items()
            }
        directories = {
            scene: Path(self._config.cache, f"frames-{compute_hash(compute_content_hash(episodes), image_size)[:12]}")
            for scene, episodes in episodes_by_scene.items()
        }
        missing_scenes = [
            scene for scene, directory in directories.items() if not DATASET.is_format_directory(directory)
        ]
        # This raises an error, before any rendering, if two of these scenes share a simulator.
        self.get_worlds(
            episode
            for episode in self._require_valid_episodes(split)
            if not episode.frames and episode.scene in missing_scenes
        )
        for scene in missing_scenes:
            write_episodes(directories[scene], episodes_by_scene[scene], image_size=image_size)
        return {
            episode.id: episode for directory in directories.values() for episode in read_episodes(directory).episodes
        }

    def _add_rendered_frames(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Give each of `episodes` that has no frames one lazily rendered frame per step."""

        def add_frames(episode: Episode) -> Episode:
            if episode.frames or not (world := self.world(episode.scene)):
                return episode
            steps = np.arange(len(episode.poses))
            return replace(episode, frames=create_rendered_frames(world, steps, episode.poses, episode.camera))

        return list(map(add_frames, episodes))

    def _parse_world_section(self, scene: str) -> ComponentSpec:
        return WORLD.parse_section(self._config.worlds[scene], f"data.worlds.{scene}")

    def _require_distinct_simulators(self, scenes: Sequence[str]) -> None:
        # This covers all selected scenes, not only the sampled ones: a scene that shares a simulator must be named.
        selected_scenes = set(self._config.worlds).intersection(*filter(None, (scenes, self._config.scenes)))
        configs = {scene: self._parse_world_section(scene).config for scene in sorted(selected_scenes)}
        require_distinct_simulators(
            {scene: config.address for scene, config in configs.items() if isinstance(config, SimulatorConfig)}
        )

    def _get_unfiltered_scan(self, split: str) -> DatasetScanResult:
        if split not in self._unfiltered_scans:
            self._unfiltered_scans[split] = DatasetScanResult.from_items(self.find(split))
        return self._unfiltered_scans[split]

    def _get_checked_scan(self, split: str) -> DatasetScanResult:
        """Return the cached result of `scan_split`. Unless `lenient` is set, an issue in any split is an error."""
        if split not in self._checked_scans:
            if not self.lenient:
                # Check every split now, because evaluation may start hours after training.
                issues = DatasetScanResult.join(map(self.scan_split, self.splits)).format_issues()
                require(
                    not issues,
                    f"data.root={self._config.root} has invalid episodes. "
                    f"Fix them, or add their ids to data.exclude.\n{issues}",
                )
            self._checked_scans[split] = self.scan_split(split)
        return self._checked_scans[split]

    def _get_evaluation_scan(self, split: str) -> DatasetScanResult:
        """Ignore label and frame issues in scenes with a world: a rollout needs only a start, goal and instruction."""
        result = self._get_checked_scan(split)
        issues = [
            issue
            for issue in result.issues
            if issue.kind not in (ACTION_MISMATCH, UNREADABLE_FRAMES) or issue.scene not in self._config.worlds
        ]
        return replace(result, issues=issues)

    def _get_valid_episodes(self, split: str) -> list[Episode]:
        result = self._get_checked_scan(split)
        self._report_issues(split, result)
        return result.valid_episodes

    def _require_valid_episodes(self, split: str) -> list[Episode]:
        episodes = self._get_valid_episodes(split)
        require(episodes, f"Split {split} has no valid episode. Run `flyvla data inspect` to list the issues.")
        return episodes

    def _report_issues(self, split: str, result: DatasetScanResult) -> None:
        if result.issues and split not in self._reported_splits:
            self._reported_splits.add(split)
            console.print(
                f"Using {len(result.valid_episodes):,} episodes of {split}. Skipped:\n{result.format_issues(1)}\n"
                "`flyvla data inspect --json` lists all."
            )

    @cached_property
    def _excluded_ids(self) -> set[str]:
        exclude = self._config.exclude
        lines = read_text(Path(exclude).expanduser()).splitlines() if isinstance(exclude, str) else map(str, exclude)
        return {line.strip() for line in lines} - {""}

    def _require_known_names(
        self, label: str, names: Iterable[str], first_split: str, get_name: Callable[[Episode | DatasetIssue], str]
    ) -> None:
        """Raise a UserError for any of `names` that occurs in no split, since a typo would otherwise be ignored."""
        requested_names = set(names)
        known_names: set[str] = set()
        for split in dict.fromkeys([first_split, *self.splits]):
            if requested_names - known_names:
                # A split that was not downloaded contributes no names.
                with suppress(UserError):
                    result = self._get_unfiltered_scan(split)
                    known_names.update(map(get_name, result.episodes), map(get_name, result.issues))
        for name in sorted(requested_names - known_names):
            require_choice(label, name, known_names)


def _use_cached_frames(episode: Episode, cached: Episode) -> Episode:
    return replace(episode, frames=cached.frames and replace(cached.frames, camera=cached.camera))
