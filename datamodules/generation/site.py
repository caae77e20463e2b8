"""Episodes between the landmarks of a user's world."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from omegaconf import MISSING

from flyvla.config.registry import WORLD, NestedComponent
from flyvla.datamodules.generation.base import GeneratedSource, GeneratedSourceConfig
from flyvla.datamodules.generation.frame_sampling import add_frames
from flyvla.datamodules.generation.instructions import build_instruction
from flyvla.datamodules.generation.path_planning import APPROACH_DISTANCE, TARGET_CLEARANCE, plan_path
from flyvla.datamodules.generation.routes import START_YAW_OFFSET_RANGE, TURN_RANGE, Leg, is_in_range
from flyvla.episode import Camera, Episode
from flyvla.errors import UserError, require
from flyvla.geometry import Array, add_headings, compute_bearing, compute_heading_vector, wrap_angle
from flyvla.worlds import World
from flyvla.worlds.landmarks import SegmentedWorld, read_landmarks

SCENE_NAME = "site"
MAX_ROUTE_ATTEMPTS = 2000
# The maximum distance of a start outside the landmarks' bounding box, in meters.
START_MARGIN = 60.0
# Twice the success radius, so that no stop position succeeds for both the true and the counterfactual goal.
MIN_COUNTERFACTUAL_DISTANCE = 50.0
VOCABULARY_EPISODES = 200


@dataclass
class SiteConfig(GeneratedSourceConfig):
    """The `data` section of `source: site`."""

    episodes: int = 1500
    world: dict[str, Any] = MISSING
    landmarks: str = MISSING  # path of the landmark table
    leg: list[float] = field(default_factory=lambda: [60.0, 160.0])  # range of a leg's length, in meters
    above: list[float] = field(default_factory=lambda: [12.0, 25.0])  # range of heights over the first landmark's top
    fov: float = 90.0  # horizontal, in degrees
    pitch: float = -20.0  # degrees, positive up

    @property
    def nested(self) -> list[NestedComponent]:
        """The subsections that are components."""
        return [("world", WORLD, self.world)]

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, bounds in {"leg": self.leg, "above": self.above}.items():
            is_valid = len(bounds) == 2 and np.isfinite(bounds).all() and bounds[0] <= bounds[1]
            require(is_valid, f"{key} is {bounds}, expected [minimum, maximum] in meters.")
        require(self.leg[0] > APPROACH_DISTANCE, f"leg is {self.leg}, expected a minimum over {APPROACH_DISTANCE:g} m.")
        require(10 <= self.fov < 180, f"fov is {self.fov}, expected 10 to 179 degrees.")
        require(abs(self.pitch) <= 90, f"pitch is {self.pitch}, expected -90 to 90 degrees.")


class SiteSource(GeneratedSource):
    """Generates constant-altitude routes past one or two landmarks of `config.world`."""

    Config = SiteConfig
    config: SiteConfig
    splits = ("train", "seen", "val")
    cache_prefix = "site"

    def __init__(self, config: SiteConfig) -> None:
        self.config = config
        self._world: World = WORLD.parse_section(config.world, "data.world").build()
        self.landmarks = read_landmarks(Path(config.landmarks).expanduser(), self._world)
        self.input_fingerprint = (self._world.identity, self.landmarks)
        self._segmented_world = SegmentedWorld(self._world, self.landmarks) if self._world.supports_depth else None
        self._top_positions = np.array([(landmark.x, landmark.y, landmark.top) for landmark in self.landmarks])

    @property
    def cache_settings(self) -> dict[str, object]:
        """The config as a cache key. `World.identity` replaces `world`, because it omits keys such as the port."""
        return super().cache_settings | ({"world": None} if self._world.identity else {})

    def get_instructions(self) -> list[str]:
        """Return the instructions of the first training episodes, as a sample of the vocabulary."""
        return [episode.instruction for episode in self.sample("train", VOCABULARY_EPISODES, self.config.seed)]

    def world(self, scene: str) -> World:
        """Return the site's world, for any `scene`."""
        return self._world

    def render_frames(self, episode: Episode, rng: Generator) -> Episode:
        """Return `episode` with frames at poses drawn from `rng`, and with landmark ids if the world renders depth."""
        return add_frames(
            episode, self._world, config=self.config.frames, rng=rng, segmented_world=self._segmented_world
        )

    def generate_episode(self, split: str, seed: int, index: int, rng: Generator) -> Episode:
        """Return episode `index` of `split` and `seed`, drawn from `rng`, without frames.

        An episode with an odd `index` has two landmarks, if the site has a suitable pair.
        """
        config = self.config
        width, height = config.image_size
        camera = Camera(
            fov=float(np.radians(config.fov)), pitch=float(np.radians(config.pitch)), width=width, height=height
        )
        for attempt in range(MAX_ROUTE_ATTEMPTS):
            start, legs = self._sample_start(rng)
            if legs and index % 2 and attempt < MAX_ROUTE_ATTEMPTS // 2:
                legs = self._append_second_leg(start, legs[0], rng)
            if not (legs and self._is_visible(start[:3], legs[0].landmark_index)):
                continue
            goals = np.array([[*self._top_positions[leg.landmark_index, :2], start[2]] for leg in legs])
            if path := plan_path(self._world, start[:3], goals):
                text_seed = int(rng.integers(2**32))
                return Episode(
                    id=f"{split}-{seed}-{index:05}",
                    scene=SCENE_NAME,
                    instruction=build_instruction(legs, self.landmarks, text_seed),
                    camera=camera,
                    poses=np.vstack([start, add_headings(path.points[1:], start)]),
                    goals=goals,
                    arrivals=path.arrivals,
                    landmarks=self.landmarks,
                    route=tuple(leg.landmark_index for leg in legs),
                    decoys=self._build_counterfactual_instructions(start, legs, text_seed),
                )
        raise UserError(
            f"No safe route was found in {MAX_ROUTE_ATTEMPTS:,} attempts. Increase data.above={config.above} to clear "
            f"the obstacles, or decrease data.leg={config.leg}."
        )

    def _sample_start(self, rng: Generator) -> tuple[Array, list[Leg]]:
        """Return a start pose and its first leg, or no legs if the pose is out of bounds or near a surface."""
        target = int(rng.integers(len(self._top_positions)))
        bearing = rng.uniform(-np.pi, np.pi)
        distance = rng.uniform(self.config.leg[0], self.config.leg[1])
        height = rng.uniform(self.config.above[0], self.config.above[1])
        point = self._top_positions[target] - distance * compute_heading_vector(bearing) + (0, 0, height)
        lower_bound = self._top_positions[:, :2].min(axis=0) - START_MARGIN
        upper_bound = self._top_positions[:, :2].max(axis=0) + START_MARGIN
        is_in_bounds = ((lower_bound <= point[:2]) & (point[:2] <= upper_bound)).all()
        is_valid = is_in_bounds and self._world.is_clear(point, TARGET_CLEARANCE)
        yaw_offset = min(START_YAW_OFFSET_RANGE[1], 0.45 * np.radians(self.config.fov)) * rng.uniform(-1, 1)
        legs = [Leg(landmark_index=target, turn=None, height_mode="keep")] if is_valid else []
        return np.append(point, wrap_angle(bearing + yaw_offset)), legs

    def _append_second_leg(self, start: Array, first_leg: Leg, rng: Generator) -> list[Leg]:
        """Return `first_leg` and a second leg, or no legs if no landmark is at a valid distance and angle."""
        origin = self._top_positions[first_leg.landmark_index]
        offsets = self._top_positions - origin
        turns = wrap_angle(compute_bearing(offsets) - compute_bearing(origin - start[:3]))
        lengths = np.hypot(offsets[:, 0], offsets[:, 1])
        is_candidate = is_in_range(np.abs(turns), *TURN_RANGE) & is_in_range(lengths, *self.config.leg)
        if not is_candidate.any():
            return []
        target = int(rng.choice(np.flatnonzero(is_candidate)))
        return [first_leg, Leg(landmark_index=target, turn=float(turns[target]), height_mode="keep")]

    def _is_visible(self, point: Array, landmark_index: int) -> bool:
        """Return whether the line from `point` to 2 m above the landmark's nearest top edge is unobstructed."""
        top = self._top_positions[landmark_index]
        offset = point - top
        edge_fraction = min(1, self.landmarks[landmark_index].radius / np.hypot(offset[0], offset[1]))
        edge_point = top + offset * edge_fraction + (0, 0, 2)
        return not self._world.collides(point[None], edge_point[None])[0]

    def _build_counterfactual_instructions(self, start: Array, legs: list[Leg], text_seed: int) -> dict[str, str]:
        """Substitute the landmarks that are closest to the heading of `start`, so that the result can be followed."""
        view_angles = np.abs(wrap_angle(compute_bearing(self._top_positions - start[:3]) - start[3]))
        goals = self._top_positions[[leg.landmark_index for leg in legs], :2]
        wrong_indices = [
            index
            for index in view_angles.argsort().tolist()
            if np.linalg.norm(goals - self._top_positions[index, :2], axis=1).min() > MIN_COUNTERFACTUAL_DISTANCE
        ]
        wrong_legs = [replace(leg, landmark_index=index) for leg, index in zip(legs, wrong_indices, strict=False)]
        return {"wrong_instruction": build_instruction(wrong_legs, self.landmarks, text_seed)} if wrong_legs else {}
