"""Camera poses along a route. Many lie off the path or past its end, because a policy visits such states."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from flyvla.datamodules.frame_loaders import create_rendered_frames
from flyvla.datamodules.generation.path_planning import APPROACH_DISTANCE, STEP_LENGTH
from flyvla.episode import Episode
from flyvla.errors import require_fraction, require_positive
from flyvla.geometry import Array, compute_heading_vector
from flyvla.worlds import DRONE_RADIUS, World

OVERSHOOT_STEPS = 2
MAX_DISPLACEMENT = np.array([5.0, 5.0, 2.0, np.radians(35)])


@dataclass
class FrameSamplingConfig:
    """The `data.frames` section."""

    spacing: float = 24.0  # mean distance between frames, in meters
    near_spacing: float = 9.0  # `spacing` near a goal, where the path turns or stops
    perturbed_share: float = 0.5  # fraction of frames that are displaced from the path
    along_path: bool = True  # also displace along the path, which adds noise to where it turns and stops

    def __post_init__(self) -> None:
        require_positive(self, "spacing", "near_spacing")
        require_fraction(self, "perturbed_share")


def add_frames(
    episode: Episode, world: World, config: FrameSamplingConfig, rng: Generator, segmented_world: World | None
) -> Episode:
    """Return `episode` with frames of `world`, at poses drawn from `rng` according to `config`.

    `segmented_world` is the same world with landmark ids in its render output, or None if there is no such world.
    """
    path = _append_overshoot(episode.poses, world)
    steps = _sample_frame_steps(path, episode.goals, config, rng)
    offsets = rng.uniform(-1, 1, (len(steps), 4)) * MAX_DISPLACEMENT
    if not config.along_path:
        forward = compute_heading_vector(path[steps, 3])
        offsets[:, :3] -= forward * (offsets[:, :3] * forward).sum(axis=1, keepdims=True)
    poses = path[steps] + offsets
    # The start pose is already randomized, and it is the origin of the robot state.
    is_perturbed = (rng.random(len(steps)) < config.perturbed_share) & (steps > 0)
    poses = np.where((is_perturbed & world.is_clear(poses[:, :3], 2 * DRONE_RADIUS))[:, None], poses, path[steps])

    frames = create_rendered_frames(
        segmented_world or world, steps, poses, episode.camera, with_landmark_ids=bool(segmented_world)
    )
    return replace(episode, poses=path, frames=frames)


def _append_overshoot(path: Array, world: World) -> Array:
    """Extend `path` past its stop. Without such frames, a policy that overshoots the goal never stops."""
    step = np.append(STEP_LENGTH * compute_heading_vector(path[-1, 3]), 0)
    overshoot = path[-1] + np.arange(1, OVERSHOOT_STEPS + 1)[:, None] * step
    return np.vstack([path, overshoot[np.logical_and.accumulate(world.is_clear(overshoot[:, :3], DRONE_RADIUS))]])


def _sample_frame_steps(path: Array, goals: Array, config: FrameSamplingConfig, rng: Generator) -> Array:
    is_near_goal = np.linalg.norm(path[:, None, :3] - goals, axis=-1).min(axis=1) < APPROACH_DISTANCE
    spacings = np.where(is_near_goal, config.near_spacing, config.spacing)
    cumulative_frames = rng.random() + np.cumsum(STEP_LENGTH / spacings)
    return np.flatnonzero(np.diff(np.floor(cumulative_frames), prepend=-1))
