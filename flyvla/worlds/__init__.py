"""Simulation environments, and their base class `World`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from flyvla.episode import Camera
from flyvla.errors import require
from flyvla.geometry import Array

BUILT_IN = {
    "mesh": "flyvla.worlds.mesh_file:MeshFileWorld",
    "splat": "flyvla.worlds.splat:SplatWorld",
    "airsim": "flyvla.worlds.simulators.airsim:AirSimWorld",
    "cosys_airsim": "flyvla.worlds.simulators.airsim:CosysAirSimWorld",
    "unrealcv": "flyvla.worlds.simulators.unrealcv:UnrealCvWorld",
}
DRONE_RADIUS = 1.0


@dataclass(frozen=True)
class RenderOutput:
    """The images that `World.render` returns, one per pose."""

    colour: Array  # [poses, height, width, 3], uint8 RGB
    depth: Array | None = None  # [poses, height, width], meters along the ray; infinite for the sky
    landmark_ids: Array | None = None  # [poses, height, width], 1 + the index of the pixel's landmark, or 0


@dataclass(frozen=True)
class TopDownMap:
    """A square image of a world from above, with x to the right and y up."""

    image: Array
    west: float  # x of the left edge
    north: float  # y of the top edge
    extent: float  # side length in meters


class World(ABC):
    """A scene that renders images and answers collision queries.

    A subclass must implement `render`. Unless it also overrides `clearance`, it has no obstacles.
    """

    address: str | None = None  # of the simulator, which serves one scene and one drone at a time
    identity: object = None  # a cache key, whose repr changes with anything that affects rendering or collisions
    bounds: Array | None = None  # [2, 3], the minimum and maximum corners of the geometry, if known
    supports_depth = False  # whether `render` fills `RenderOutput.depth`

    @property
    def checks_collisions(self) -> bool:
        """Whether `collides` tests scene geometry. If false, the drone passes through every obstacle."""
        return type(self).clearance is not World.clearance or type(self).collides is not World.collides

    @abstractmethod
    def render(self, poses: Array, camera: Camera) -> RenderOutput:
        """Render the view of `camera` at each (x, y, z, yaw) row of `poses`."""

    def clearance(self, points: Array, max_distance: float) -> Array:
        """Return the vector from the nearest surface to each of `points`, which has the shape [..., 3].

        Where no surface is within `max_distance` meters, return any vector that is longer than `max_distance`.
        """
        return np.broadcast_to([0.0, 0.0, 2 * max_distance], points.shape)

    def map(self) -> TopDownMap | None:
        """Return the background image for trajectory plots, or None if the world has none."""
        return None

    def is_clear(self, points: Array, margin: float) -> Array:
        """Return whether each of `points` is at least `margin` meters from every surface."""
        return np.linalg.norm(self.clearance(points, margin), axis=-1) >= margin

    def collides(self, starts: Array, ends: Array) -> Array:
        """Return whether the drone hits a surface on each line segment from `starts` to `ends`."""
        max_length = np.linalg.norm(ends - starts, axis=-1).max()
        points = np.linspace(starts, ends, int(max_length / DRONE_RADIUS) + 2)
        return np.logical_not(self.is_clear(points, DRONE_RADIUS).all(axis=0))


def require_distinct_simulators(addresses: Mapping[str, str | None]) -> None:
    """Raise a UserError if two scenes in `addresses` map to the same simulator address.

    A simulator does not report which scene it has loaded, so episodes would silently run in the wrong scene.
    """
    scene_by_address: dict[str, str] = {}
    for scene, address in addresses.items():
        first_scene = scene_by_address.setdefault(address, scene) if address else scene
        require(
            first_scene == scene,
            f"The scenes {first_scene} and {scene} both use the simulator at {address}, which serves only one scene. "
            "Set a different port for each, or select one scene with data.scenes or eval.scenes.",
        )


def require_one_process_per_simulator(worlds: Iterable[World], process_count: int) -> None:
    """Raise a UserError if `process_count` is above 1 and any of `worlds` uses a simulator."""
    address = next((world.address for world in worlds if world.address), None)
    require(
        process_count == 1 or not address,
        f"The simulator at {address} has one camera, which {process_count} processes cannot share. "
        "Run with a single process.",
    )
