"""Episodes and worlds of the built-in procedural city."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from flyvla.config.limits import MAX_EPISODES
from flyvla.datamodules.generation.base import GENERATOR_REVISION, GeneratedSource, GeneratedSourceConfig
from flyvla.datamodules.generation.frame_sampling import add_frames
from flyvla.datamodules.generation.instructions import build_counterfactual_instructions, build_instruction
from flyvla.datamodules.generation.path_planning import STEP_LENGTH, STOP_DISTANCE, append_stop_pose
from flyvla.datamodules.generation.routes import Route, RouteRequirements, RouteSampler
from flyvla.episode import Camera, Episode
from flyvla.errors import UserError, require, require_at_most, require_fraction, require_positive
from flyvla.worlds.city import build_city
from flyvla.worlds.rendering.mesh import MeshWorld

SPLITS = ("train", "seen", "val", "unseen", "hard", "val_hard")
FIELD_OF_VIEW = np.pi / 2
EVALUATION_ROUTES_PER_CITY = 10
MAX_CITY_ATTEMPTS = 10


@dataclass
class CityConfig(GeneratedSourceConfig):
    """The `data` section of `source: city`."""

    cities: int = 150
    look_alike_share: float = 0.6  # fraction of training routes; a policy ignores shape if it is low
    hard_share: float = 0.1  # fraction of training routes
    stop_distance: float = STOP_DISTANCE  # meters from the last goal; changes the expert's path, not the routes

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "cities")
        require_at_most(self, "cities", MAX_EPISODES)
        require_fraction(self, "look_alike_share", "hard_share")
        require(
            STOP_DISTANCE - STEP_LENGTH <= self.stop_distance <= STOP_DISTANCE,
            f"stop_distance is {self.stop_distance}, expected {STOP_DISTANCE - STEP_LENGTH} to {STOP_DISTANCE}.",
        )


class City(GeneratedSource):
    """Generates routes between the landmarks of procedural cities. Only `train` and `seen` have cities in common."""

    Config = CityConfig
    config: CityConfig
    splits = SPLITS
    cache_prefix = "city"

    def __init__(self, config: CityConfig) -> None:
        self.config = config
        self._city_count = min(config.cities, config.episodes)

    def get_instructions(self) -> list[str]:
        """Return a fixed sample of instructions that covers the vocabulary."""
        return _sample_vocabulary_instructions()

    def world(self, scene: str) -> MeshWorld:
        """Return the city that `scene` names."""
        return _build_world(scene)

    def generate_episode(self, split: str, seed: int, index: int, rng: Generator) -> Episode:
        """Return episode `index` of `split` and `seed`, drawn from `rng`, without frames."""
        scene, route = self._sample_route(split, seed, index, rng)
        world = self.world(scene)
        text_seed = int(rng.integers(2**32))
        poses = append_stop_pose(world, route.poses, self.config.stop_distance)
        width, height = self.config.image_size
        return Episode(
            id=f"{split}-{seed}-{index:05}",
            scene=scene,
            instruction=build_instruction(route.legs, world.landmarks, text_seed),
            camera=Camera(fov=FIELD_OF_VIEW, pitch=0.0, width=width, height=height),
            poses=poses,
            goals=route.goals,
            arrivals=np.append(route.arrivals[:-1], len(poses) - 1),
            landmarks=world.landmarks,
            route=tuple(leg.landmark_index for leg in route.legs),
            decoys=build_counterfactual_instructions(route, world.landmarks, text_seed, rng),
            has_generated_text=True,
        )

    def render_frames(self, episode: Episode, rng: Generator) -> Episode:
        """Return `episode` with frames and landmark ids, at poses drawn from `rng`."""
        world = self.world(episode.scene)
        return add_frames(episode, world, config=self.config.frames, rng=rng, segmented_world=world)

    def _sample_route(self, split: str, seed: int, index: int, rng: Generator) -> tuple[str, Route]:
        requirements = self._sample_requirements(split, index, rng)
        start_index = self._get_city_index(split, index)
        # Rarely, a city has no route that meets the requirements. The next city is then used.
        for city_index in range(start_index, start_index + MAX_CITY_ATTEMPTS):
            scene = self._get_scene_name(split, seed, city_index)
            if route := RouteSampler(self.world(scene)).sample(requirements, rng):
                return scene, route
        raise UserError(f"No city has a route for {split} episode {index}. Increase data.cities or change data.seed.")

    def _sample_requirements(self, split: str, index: int, rng: Generator) -> RouteRequirements:
        is_training = split == "train"
        has_look_alike = rng.random() < self.config.look_alike_share if is_training else index % 3 == 0
        if split in ("hard", "val_hard") or (is_training and rng.random() < self.config.hard_share):
            return RouteRequirements(
                landmark_count=3,
                has_look_alike=has_look_alike,
                starts_facing_away=rng.random() < 0.4,
                has_height_changes=rng.random() < 0.5,
                requires_memory=rng.random() < 0.35,
            )
        return RouteRequirements(landmark_count=1 + index % 2, has_look_alike=has_look_alike)

    def _get_city_index(self, split: str, episode_index: int) -> int:
        if split == "train":
            return episode_index * self._city_count // self.config.episodes
        return episode_index // EVALUATION_ROUTES_PER_CITY

    def _get_scene_name(self, split: str, seed: int, city_index: int) -> str:
        if split in ("train", "seen"):
            return f"city-train-{self.config.seed}-{city_index % self._city_count}"
        return f"city-{split}-{seed}-{city_index}"


@lru_cache(maxsize=1)
def _sample_vocabulary_instructions() -> list[str]:
    # Half of the routes are hard, because those have additional words and the longest instructions.
    city = City(CityConfig(episodes=160, cities=16, hard_share=0.5))
    return [episode.instruction for episode in city.sample("train", city.config.episodes, seed=0)]


@lru_cache(maxsize=64)
def _build_world(scene: str) -> MeshWorld:
    _, split, seed, city_index = scene.split("-")
    world = build_city([SPLITS.index(split), int(seed), int(city_index)])
    world.identity = (scene, GENERATOR_REVISION)
    return world
