"""Control conditions that need no policy: the expert is an upper bound, and blind flight measures dataset bias."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flyvla.actions import build_action_plan
from flyvla.datamodules.reasoning.labels import compute_expert_actions
from flyvla.episode import Episode
from flyvla.evaluation.rollout import RolloutState, fly
from flyvla.geometry import Array, compute_arc_lengths, compute_heading_vector
from flyvla.protocols import DEFAULT_PROTOCOL, PROTOCOLS, ScoringProtocol, Trajectory
from flyvla.runtime.reasoning import ReasoningSpec
from flyvla.waypoints import Plan, WaypointConfig, expert_plans
from flyvla.worlds import World

BLIND_STEP_METERS = 3.0
# The weight of the arc length difference, relative to the distance, in the search for the nearest reference pose.
PROGRESS_WEIGHT = 0.01


@dataclass(frozen=True)
class _StraightPath:
    """A horizontal line from the start pose of `episode`, along its initial heading."""

    episode: Episode
    poses: Array
    collision_step: int  # len(poses) if there is no collision

    def build_trajectory(self, step_count: int) -> Trajectory:
        """Return the trajectory that stops after `step_count` steps, unless it collides first."""
        collided = step_count >= self.collision_step
        poses = self.poses[: min(step_count, self.collision_step) + 1]
        return Trajectory(self.episode.id, poses, stopped=not collided, collided=collided)

    def passes_goal(self, radius: float) -> bool:
        """Return whether any pose is within a horizontal distance of `radius` from the last goal."""
        return np.linalg.norm(self.poses[:, :2] - self.episode.goals[-1, :2], axis=1).min() <= radius


def roll_out_expert(
    episodes: Sequence[Episode],
    worlds: Mapping[str, World],
    config: WaypointConfig,
    reasoning: ReasoningSpec | None = None,
    protocol: ScoringProtocol = PROTOCOLS[DEFAULT_PROTOCOL],
) -> list[Trajectory]:
    """Execute the training targets of `episodes` in `worlds` as if a policy had predicted them.

    A failure indicates an error in the task or in the labels. See `compute_expert_plan` for `config` and
    `reasoning`, and `fly` for `protocol`.
    """

    def compute_plans(rollouts: Sequence[RolloutState]) -> list[Plan]:
        return [compute_expert_plan(rollout, config, reasoning) for rollout in rollouts]

    return [rollout.flight for rollout in fly(episodes, worlds, agent=compute_plans, config=config, protocol=protocol)]


def roll_out_blind(
    episodes: Sequence[Episode], worlds: Mapping[str, World], protocol: ScoringProtocol
) -> list[Trajectory]:
    """Move straight ahead in `worlds`, and stop at the distance that maximizes SR on `episodes` under `protocol`."""
    max_length = max(compute_arc_lengths(episode.reference_path)[-1] for episode in episodes)
    distances = np.arange(0, max_length + BLIND_STEP_METERS, BLIND_STEP_METERS)
    paths = []
    for episode in episodes:
        start_pose = episode.poses[episode.start]
        poses = start_pose + distances[:, None] * np.append(compute_heading_vector(start_pose[3]), 0)
        world = worlds[episode.scene]
        collisions = world.collides(poses[:-1, :3], poses[1:, :3]) if protocol.checks_collisions else np.zeros(0)
        collision_step = int(collisions.argmax()) + 1 if collisions.any() else len(poses)
        paths.append(_StraightPath(episode=episode, poses=poses, collision_step=collision_step))

    # To keep the search fast, skip nDTW and the paths that cannot succeed at any distance.
    candidates = [path for path in paths if path.passes_goal(protocol.radius)]
    search_protocol = replace(protocol, measures_ndtw=False)

    def count_successes(step_count: int) -> int:
        scores = (search_protocol.score(path.episode, path.build_trajectory(step_count)) for path in candidates)
        return sum(score.success for score in scores)

    best_step_count = max(range(len(distances)), key=count_successes)
    return [path.build_trajectory(best_step_count) for path in paths]


def compute_expert_plan(rollout: RolloutState, config: WaypointConfig, reasoning: ReasoningSpec | None = None) -> Plan:
    """Return the training target at the current pose of `rollout`, with the horizon and spacing of `config`.

    With `reasoning`, return the plan of the expert's discrete action, as a language head would execute it.
    """
    episode = rollout.episode
    if config.spacing:
        progress = _find_nearest_index(episode.reference_path, np.array(rollout.poses))
    else:
        # Each reference step is a waypoint, and a turn in place has several at one position, so count the steps.
        progress = len(rollout.poses) - 1
    steps = np.array([episode.start + progress])
    poses = rollout.poses[-1][None]
    if reasoning:
        (action,) = compute_expert_actions(episode, steps, poses, waypoints=config, relabel=reasoning.relabel)
        return build_action_plan(action, np.array(reasoning.moves), config.horizon)
    plans = expert_plans(episode, steps, poses, config)
    return Plan(waypoints=plans.waypoints[0], stop=plans.stop[0])


def _find_nearest_index(reference: Array, poses: Array) -> int:
    """Return the index in `reference` nearest to the last of `poses`. Arc length breaks ties where it overlaps."""
    arc_length_errors = np.abs(compute_arc_lengths(reference) - compute_arc_lengths(poses)[-1])
    distances = np.linalg.norm(reference[:, :3] - poses[-1, :3], axis=1)
    return int((distances + PROGRESS_WEIGHT * arc_length_errors).argmin())
