"""Rejection sampling of routes: an unoccluded start, then landmarks that are each visible from the previous one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator

from flyvla.datamodules.generation.path_planning import PASS_DISTANCE, TARGET_CLEARANCE, plan_path
from flyvla.geometry import Array, add_headings, compute_bearing, compute_heading_vector, wrap_angle
from flyvla.worlds.rendering.mesh import MeshWorld

# Lengths are in meters and angles in radians. A range is (minimum, maximum).
FIRST_LEG_RANGE = (80.0, 200.0)
LATER_LEG_RANGE = (70.0, 180.0)
START_HEIGHT_RANGE = (22.0, 40.0)
START_YAW_OFFSET_RANGE = (0.0, np.radians(40))
FACING_AWAY_YAW_OFFSET_RANGE = (np.radians(60), np.radians(140))
TURN_RANGE = (np.radians(20), np.radians(100))
MAX_VIEW_ANGLE = np.radians(42)
MAX_VIEW_DISTANCE = 240.0
LOW_GOAL_HEIGHT = 20.0
TOP_GOAL_MARGIN = 6.0  # below the top of the landmark
MIN_HEIGHT_CHANGE = 10.0

# Start poses are sampled in batches.
START_BATCH_SIZE = 400
MAX_START_BATCHES = 25

HeightMode = Literal["keep", "top", "low"]


@dataclass(frozen=True)
class RouteRequirements:
    """The constraints on a sampled route."""

    landmark_count: int
    has_look_alike: bool = False  # a visible landmark has the first target's color and a different shape
    starts_facing_away: bool = False  # the first target is outside the initial field of view
    has_height_changes: bool = False
    requires_memory: bool = False  # the first two landmarks have equal color and shape, and are named by their order


@dataclass(frozen=True)
class Leg:
    """The segment of a route that ends at one landmark."""

    landmark_index: int
    turn: float | None  # radians before the leg; None if the instruction does not mention the turn
    height_mode: HeightMode
    ordinal: str | None = None


@dataclass(frozen=True)
class Route:
    """A sampled route and the expert's path along it."""

    legs: tuple[Leg, ...]
    poses: Array
    goals: Array
    arrivals: Array
    visible_indices: tuple[int, ...]  # landmarks visible from the start, other than the first target
    look_alike_indices: tuple[int, ...]  # a subset of `visible_indices`


class RouteSampler:
    """Samples routes between the landmarks of `world`."""

    def __init__(self, world: MeshWorld) -> None:
        self._world = world
        self._positions = np.array([(landmark.x, landmark.y) for landmark in world.landmarks])
        colors, shapes, _ = np.array([landmark.attributes for landmark in world.landmarks]).T
        is_same_color = colors == colors[:, None]
        is_same_shape = shapes == shapes[:, None]
        self._is_look_alike = is_same_color & ~is_same_shape
        self._is_duplicate = is_same_color & is_same_shape & ~np.eye(len(colors), dtype=bool)

    def sample(self, requirements: RouteRequirements, rng: Generator) -> Route | None:
        """Return a route drawn from `rng` that meets `requirements`, or None if all attempts fail."""
        for start, target, is_visible in self._iter_starts(requirements, rng):
            legs_and_goals = self._sample_legs(requirements, start, target, rng)
            if legs_and_goals is None:
                continue
            legs, goals = legs_and_goals
            if path := plan_path(self._world, start[:3], goals):
                visible_indices = tuple(np.flatnonzero(is_visible).tolist())
                return Route(
                    legs=legs,
                    poses=np.vstack([start, add_headings(path.points[1:], start)]),
                    goals=goals,
                    arrivals=path.arrivals,
                    visible_indices=visible_indices,
                    look_alike_indices=tuple(index for index in visible_indices if self._is_look_alike[target, index]),
                )
        return None

    def _iter_starts(self, requirements: RouteRequirements, rng: Generator) -> Iterator[tuple[Array, int, Array]]:
        """Yield a valid start pose, the index of its target, and a mask of the other visible landmarks."""
        rows = np.arange(START_BATCH_SIZE)
        eligible_targets = np.flatnonzero(self._is_duplicate.any(axis=1) | (not requirements.requires_memory))
        min_yaw_offset, max_yaw_offset = (
            FACING_AWAY_YAW_OFFSET_RANGE if requirements.starts_facing_away else START_YAW_OFFSET_RANGE
        )
        for _ in range(MAX_START_BATCHES):
            targets = rng.choice(eligible_targets, START_BATCH_SIZE)
            bearings = rng.uniform(-np.pi, np.pi, START_BATCH_SIZE)
            points = np.column_stack([self._positions[targets], rng.uniform(*START_HEIGHT_RANGE, START_BATCH_SIZE)])
            points -= compute_heading_vector(bearings) * rng.uniform(*FIRST_LEG_RANGE, (START_BATCH_SIZE, 1))
            yaw_offsets = rng.uniform(min_yaw_offset, max_yaw_offset, START_BATCH_SIZE)
            yaws = wrap_angle(bearings + yaw_offsets * rng.choice([-1, 1], START_BATCH_SIZE))

            offsets = self._positions - points[:, None, :2]
            distances = np.linalg.norm(offsets, axis=-1)
            view_angles = np.abs(wrap_angle(compute_bearing(offsets) - yaws[:, None]))
            in_frustum = (view_angles < MAX_VIEW_ANGLE) & (distances < MAX_VIEW_DISTANCE)
            in_frustum[rows, targets] = False
            is_distractor = self._is_look_alike[targets] if requirements.has_look_alike else np.ones_like(in_frustum)
            is_candidate = (np.abs(points[:, :2]) < self._world.half_width).all(axis=1)
            is_candidate &= (in_frustum & is_distractor).any(axis=1)
            if requirements.requires_memory:
                is_candidate &= distances[rows, targets] < distances[rows, self._is_duplicate[targets].argmax(axis=1)]

            # Ray casting runs last and per start, because one of the first few candidates almost always passes.
            for row in np.flatnonzero(is_candidate):
                (is_unoccluded,) = self._world.check_landmark_visibility(points[row, None])
                is_visible = is_unoccluded & in_frustum[row]
                if (
                    is_unoccluded[targets[row]]
                    and (is_visible & is_distractor[row]).any()
                    and self._world.is_clear(points[row], TARGET_CLEARANCE)
                ):
                    yield np.append(points[row], yaws[row]), int(targets[row]), is_visible

    def _sample_legs(
        self, requirements: RouteRequirements, start: Array, target: int, rng: Generator
    ) -> tuple[tuple[Leg, ...], Array] | None:
        """Return the legs and goals of a route from `start` via the landmark `target`, or None if it is rejected."""
        heading = float(compute_bearing(self._positions[target] - start[:2]))
        turn = float(wrap_angle(heading - start[3])) if requirements.starts_facing_away else None
        legs: list[Leg] = []
        goals = [start[:3]]
        while True:
            height_mode, height = self._sample_height(requirements, target, goals[-1][2], rng)
            ordinal = ("first", "second")[len(legs)] if requirements.requires_memory and len(legs) < 2 else None
            legs.append(Leg(landmark_index=target, turn=turn, height_mode=height_mode, ordinal=ordinal))
            goals.append(np.append(self._positions[target], height))
            if len(legs) == requirements.landmark_count:
                if any(leg.height_mode != "keep" for leg in legs) != requirements.has_height_changes:
                    return None
                return tuple(legs), np.array(goals[1:])

            offsets = self._positions - self._positions[target]
            turns = wrap_angle(compute_bearing(offsets) - heading)
            is_candidate = is_in_range(np.abs(turns), *TURN_RANGE)
            is_candidate &= is_in_range(np.linalg.norm(offsets, axis=1), *LATER_LEG_RANGE)
            is_candidate &= self._is_duplicate[target] == (ordinal == "first")
            is_candidate[[leg.landmark_index for leg in legs]] = False
            if not is_candidate.any():
                return None
            target = int(rng.choice(np.flatnonzero(is_candidate)))
            turn = float(turns[target])
            heading = float(compute_bearing(offsets[target]))
            viewpoint = np.append(goals[-1][:2], min(height, START_HEIGHT_RANGE[1]))
            viewpoint += PASS_DISTANCE * compute_heading_vector(heading)
            if not self._world.check_landmark_visibility(viewpoint[None])[0, target]:
                return None

    def _sample_height(
        self, requirements: RouteRequirements, target: int, current_height: float, rng: Generator
    ) -> tuple[HeightMode, float]:
        max_height = self._world.landmarks[target].top - TOP_GOAL_MARGIN
        options: list[tuple[HeightMode, float]] = [("keep", current_height)] if current_height <= max_height else []
        if requirements.has_height_changes and max_height - current_height >= MIN_HEIGHT_CHANGE:
            options.append(("top", max_height))
        if requirements.has_height_changes and current_height - LOW_GOAL_HEIGHT >= MIN_HEIGHT_CHANGE:
            options.append(("low", LOW_GOAL_HEIGHT))
        return options[rng.integers(len(options))]


def is_in_range(values: Array, minimum: float, maximum: float) -> Array:
    """Return a mask of the `values` between `minimum` and `maximum`, inclusive."""
    return (minimum <= values) & (values <= maximum)
