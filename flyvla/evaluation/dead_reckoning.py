"""Dead reckoning from open-loop plans, for path metrics on datasets that have no world."""

import numpy as np

from flyvla.episode import Episode
from flyvla.geometry import Array, interpolate_path, to_world
from flyvla.waypoints import Plan, WaypointConfig, compute_waypoint_progress


def integrate_plans(episode: Episode, plans: Plan, config: WaypointConfig) -> Array:
    """Return one pose per frame of `episode`, by following each of `plans` up to the next frame.

    `plans` has one chunk per frame, or one chunk for all frames. `config` gives the horizon and the spacing.
    """
    assert episode.frames
    frame_gaps = np.diff(compute_waypoint_progress(episode.poses, config)[episode.frames.steps])
    waypoints = np.broadcast_to(plans.waypoints, (len(episode.frames), config.horizon, 4))
    poses = [episode.frames.poses[0]]
    for chunk, gap in zip(waypoints[:-1], frame_gaps, strict=True):
        path = np.vstack([np.zeros(4), chunk])
        poses.append(to_world(interpolate_path(path, np.arange(len(path)), gap), poses[-1]))
    return np.array(poses)
