"""The built-in city: a procedural grid of streets, buildings, parks, a river and landmarks."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import Generator

from flyvla.episode import Landmark
from flyvla.geometry import Array, compute_heading_vector
from flyvla.worlds.rendering.kernels import FACADE, WATER
from flyvla.worlds.rendering.mesh import MeshWorld, TriangleMesh
from flyvla.worlds.rendering.primitives import (
    Profile,
    create_colored_mesh,
    create_rectangle,
    create_walls,
    revolve_profile,
)

LANDMARK_COLORS = {
    "red": (0.86, 0.16, 0.14),
    "orange": (0.97, 0.52, 0.10),
    "yellow": (0.96, 0.87, 0.18),
    "green": (0.12, 0.72, 0.32),
    "blue": (0.14, 0.36, 0.92),
    "purple": (0.64, 0.24, 0.80),
}
LANDMARK_SHAPES = ("tower", "pyramid", "globe", "pagoda")
LANDMARK_HEIGHT_RANGES = {"short": (46.0, 52.0), "tall": (64.0, 74.0)}

DISTINCT_LANDMARK_COUNT = 16
DUPLICATE_LANDMARK_COUNT = 2  # additional landmarks that differ from another only in size
BLOCKS_PER_SIDE = 9
BLOCK_SPACING = 56.0
BLOCK_HALF_WIDTH = 22.0
CITY_HALF_WIDTH = BLOCKS_PER_SIDE * BLOCK_SPACING / 2
PARK_PROBABILITY = 0.14
HIGH_RISE_PROBABILITY = 0.18

WALL_COLORS = np.array(
    [(0.80, 0.76, 0.68), (0.66, 0.64, 0.62), (0.86, 0.85, 0.82), (0.62, 0.52, 0.46), (0.56, 0.60, 0.64)]
)
GRASS_COLOR = (0.42, 0.52, 0.33)
FOLIAGE_COLOR = np.array((0.24, 0.37, 0.22))
ASPHALT_COLOR = (0.29, 0.30, 0.32)
PAVEMENT_COLOR = (0.66, 0.65, 0.61)
ROAD_MARKING_COLOR = (0.52, 0.52, 0.48)
RIVER_COLOR = (0.18, 0.33, 0.42)

Block = tuple[int, int]  # grid indices along x and y


def build_city(seed: int | Sequence[int]) -> MeshWorld:
    """Return the city that `seed` determines, as a world."""
    mesh, landmarks, sun_direction = generate_city_geometry(seed)
    return MeshWorld(mesh, landmarks, half_width=CITY_HALF_WIDTH, sun_direction=sun_direction)


def generate_city_geometry(seed: int | Sequence[int]) -> tuple[TriangleMesh, list[Landmark], Array]:
    """Return the mesh, the landmarks and the sun direction of the city that `seed` determines."""
    rng = np.random.default_rng(seed)
    blocks = list(itertools.product(range(BLOCKS_PER_SIDE), range(BLOCKS_PER_SIDE)))
    # The river replaces all blocks whose index along `river_axis` is `river_index`.
    river_axis = int(rng.integers(2))
    river_index = int(rng.integers(1, BLOCKS_PER_SIDE - 1))
    land_blocks = [block for block in blocks if block[river_axis] != river_index]
    landmark_by_block = _sample_landmarks(land_blocks, rng)

    meshes = list(_create_ground(river_axis, river_index))
    for block in land_blocks:
        center = _get_block_center(block)
        if block in landmark_by_block:
            landmark_id = 1 + list(landmark_by_block).index(block)
            meshes += _create_plaza(center, landmark_by_block[block], landmark_id, rng)
        elif rng.random() < PARK_PROBABILITY:
            meshes += _create_park(center, rng)
        else:
            meshes += _create_buildings(center, rng)
    sun_direction = compute_heading_vector(rng.uniform(0, 2 * np.pi)) + np.array([0, 0, rng.uniform(0.8, 1.4)])
    return TriangleMesh.concatenate(meshes), list(landmark_by_block.values()), sun_direction


def _get_block_center(block: Block) -> Array:
    return (np.array(block) + 0.5) * BLOCK_SPACING - CITY_HALF_WIDTH


def _sample_landmarks(land_blocks: list[Block], rng: Generator) -> dict[Block, Landmark]:
    """Put landmarks in non-adjacent blocks, so that no position counts as arrival at two of them."""
    appearances = list(itertools.product(LANDMARK_COLORS, LANDMARK_SHAPES))
    landmark_by_block: dict[Block, Landmark] = {}

    def add_landmark(color: str, shape: str, size: str, near: Block | None = None) -> None:
        free_blocks = [
            block
            for block in land_blocks
            if all(abs(block[0] - x) + abs(block[1] - y) > 1 for x, y in landmark_by_block)
        ]
        candidates = [block for block in free_blocks if near is None or np.hypot(*np.subtract(block, near)) < 2.5]
        block = candidates[rng.integers(len(candidates))]
        x, y = _get_block_center(block) + rng.uniform(-6, 6, 2)
        top = rng.uniform(*LANDMARK_HEIGHT_RANGES[size])
        landmark_by_block[block] = Landmark(colour=color, shape=shape, size=size, x=float(x), y=float(y), top=top)

    for index, appearance_index in enumerate(rng.permutation(len(appearances))[:DISTINCT_LANDMARK_COUNT]):
        size, other_size = map(str, rng.permutation(list(LANDMARK_HEIGHT_RANGES)))
        color, shape = appearances[appearance_index]
        add_landmark(color, shape, size)
        if index < DUPLICATE_LANDMARK_COUNT:
            # A duplicate is within one route leg of the original, so that an instruction can name "the second" one.
            add_landmark(color, shape, other_size, near=list(landmark_by_block)[-1])
    return landmark_by_block


def _create_ground(river_axis: int, river_index: int) -> Iterator[TriangleMesh]:
    origin = np.zeros(2)
    yield create_colored_mesh(create_rectangle(origin, 3000.0, height=-0.6), GRASS_COLOR)
    yield create_colored_mesh(create_rectangle(origin, CITY_HALF_WIDTH + 6, height=-0.3), ASPHALT_COLOR)
    river_center = np.roll([_get_block_center((river_index, river_index))[0], 0.0], river_axis)
    river = create_rectangle(river_center, np.roll([BLOCK_HALF_WIDTH, 3000.0], river_axis), height=-0.15)
    yield create_colored_mesh(river, RIVER_COLOR, WATER)
    street_offsets = np.arange(BLOCKS_PER_SIDE + 1) * BLOCK_SPACING - CITY_HALF_WIDTH
    for axis, offset in itertools.product((0, 1), street_offsets):
        center = np.roll([offset, 0.0], axis)
        # Every third street that crosses the river has a bridge.
        if axis != river_axis and round((offset + CITY_HALF_WIDTH) / BLOCK_SPACING) % 3 == 1:
            bridge = create_rectangle(center + river_center, np.roll([6.0, BLOCK_HALF_WIDTH], axis), height=-0.1)
            yield create_colored_mesh(bridge, ASPHALT_COLOR)
        center_line = create_rectangle(center, np.roll([0.25, CITY_HALF_WIDTH], axis), height=-0.25)
        yield create_colored_mesh(center_line, ROAD_MARKING_COLOR)


def _create_buildings(center: Array, rng: Generator) -> Iterator[TriangleMesh]:
    yield create_colored_mesh(create_rectangle(center, BLOCK_HALF_WIDTH, height=0.0), PAVEMENT_COLOR)
    heights = 4.0 * rng.integers(2, 4, size=4) + 0.8
    if rng.random() < HIGH_RISE_PROBABILITY:
        heights[rng.integers(4)] = 4.0 * rng.integers(6, 11) + 0.8
    for offset, height in zip(itertools.product((-10.5, 10.5), repeat=2), heights, strict=True):
        lot_center = center + offset
        half_size = rng.uniform(6.5, 9.5, 2)
        color = WALL_COLORS[rng.integers(len(WALL_COLORS))] * rng.uniform(0.9, 1.08)
        yield create_colored_mesh(create_walls(lot_center, half_size, height), color, FACADE)
        yield create_colored_mesh(create_rectangle(lot_center, half_size, height), color * rng.uniform(0.6, 0.85))


def _create_park(center: Array, rng: Generator) -> Iterator[TriangleMesh]:
    yield create_colored_mesh(create_rectangle(center, BLOCK_HALF_WIDTH, height=0.0), GRASS_COLOR)
    for offset in rng.uniform(-18, 18, (9, 2)):
        yield _create_tree(center + offset, rng)


def _create_tree(position: Array, rng: Generator) -> TriangleMesh:
    profile = np.array([(0.3, 0.0), (3.2, 3.5), (2.3, 6.5), (0.0, 8.5)]) * rng.uniform(0.8, 1.25)
    triangles = revolve_profile(position, profile.tolist(), side_count=5)
    return create_colored_mesh(triangles, FOLIAGE_COLOR * rng.uniform(0.85, 1.3))


def _create_plaza(center: Array, landmark: Landmark, landmark_id: int, rng: Generator) -> Iterator[TriangleMesh]:
    yield create_colored_mesh(create_rectangle(center, BLOCK_HALF_WIDTH, height=0.0), np.multiply(PAVEMENT_COLOR, 1.12))
    profile, side_count = _create_landmark_profile(landmark.shape, landmark.top, width_scale=rng.uniform(0.9, 1.1))
    triangles = revolve_profile(np.array([landmark.x, landmark.y]), profile, side_count, yaw=rng.uniform(0, np.pi))
    color = np.array(LANDMARK_COLORS[landmark.colour]) + rng.uniform(-0.04, 0.04, 3)
    yield create_colored_mesh(triangles, color, FACADE, landmark_id)


def _create_landmark_profile(shape: str, height: float, width_scale: float) -> tuple[Profile, int]:
    """Return the profile of a landmark of `shape`, and its number of sides."""
    if shape == "tower":
        return [(10 * width_scale, 0), (10 * width_scale, height), (0, height)], 4
    if shape == "pyramid":
        return [(17 * width_scale, 0), (0, height)], 4
    if shape == "globe":
        radius = 10.5 * width_scale
        latitudes = np.linspace(-1.2, np.pi / 2, 7)
        sphere = [(radius * round(np.cos(angle), 6), height - radius * (1 - np.sin(angle))) for angle in latitudes]
        return [(4.5, 0), *sphere], 10
    tier_heights = np.linspace(0, height, 5)
    eave_radii = width_scale * np.array([13.5, 12.0, 11.0, 10.0])
    profile = []
    for (floor, ceiling), eave_radius in zip(itertools.pairwise(tier_heights), eave_radii, strict=True):
        eave_height = floor + 0.55 * (ceiling - floor)
        profile += [(0.42 * eave_radius, floor), (0.42 * eave_radius, eave_height), (eave_radius, eave_height)]
    return [*profile, (0, height)], 6
