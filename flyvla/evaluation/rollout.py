"""Batched closed-loop rollouts in a world."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from flyvla.console import track_progress
from flyvla.episode import Episode
from flyvla.evaluation.latency import ZERO_LATENCY, LatencyModel
from flyvla.geometry import Array, compute_arc_lengths, to_world
from flyvla.protocols import DEFAULT_PROTOCOL, PROTOCOLS, ActionBudget, ScoringProtocol, Trajectory
from flyvla.replies import Reply
from flyvla.runtime.pilot import Mission, Pilot
from flyvla.waypoints import Plan, WaypointConfig
from flyvla.worlds import World

# Without an action budget, the step limit is twice the expert's waypoint count plus this margin.
STEP_LIMIT_MARGIN = 20
# A rollout ends after this many consecutive unparseable completions. Each holds position, so the frame never changes.
MAX_UNPARSEABLE_COMPLETIONS = 3
# Camera poses are rounded to 1 cm and 1 mrad. Otherwise, micrometer differences between backends
# change a pixel on an edge, and the same policy produces two different trajectories.
CAMERA_POSE_RESOLUTION = np.array([0.01, 0.01, 0.01, 0.001])

EMPTY_PLAN = Plan(waypoints=np.empty((0, 4)), stop=np.empty(0))


@dataclass(eq=False)
class RolloutState:
    """The mutable state of one rollout of `episode` in `world`. `poses` starts with the start pose."""

    episode: Episode
    world: World
    poses: list[Array]
    max_steps: int  # no plan is requested once this many waypoints have been executed
    stopped: bool = False
    collided: bool = False
    protocol: ScoringProtocol = PROTOCOLS[DEFAULT_PROTOCOL]
    over_budget: bool = False
    wait_times: list[int] = field(default_factory=list)  # before each chunk, in waypoint periods
    views: list[tuple[int, Array]] = field(default_factory=list)  # the step and the image of each observation
    completions: list[Reply] = field(default_factory=list)  # one per observation, if the policy reasons

    @property
    def unparseable(self) -> bool:
        """Whether none of the last `MAX_UNPARSEABLE_COMPLETIONS` completions has an action."""
        recent = self.completions[-MAX_UNPARSEABLE_COMPLETIONS:]
        return len(recent) == MAX_UNPARSEABLE_COMPLETIONS and not any(completion.action for completion in recent)

    @property
    def is_active(self) -> bool:
        """Whether the rollout needs another plan."""
        has_ended = self.stopped or self.collided or self.unparseable or self.over_budget
        return not has_ended and len(self.poses) <= self.max_steps

    @property
    def flight(self) -> Trajectory:
        """The trajectory so far."""
        return Trajectory(
            id=self.episode.id,
            poses=np.array(self.poses),
            stopped=self.stopped,
            collided=self.collided,
            unparseable=self.unparseable,
        )

    def execute_plan(self, plan: Plan, waypoint_count: int) -> None:
        """Execute up to `waypoint_count` waypoints of `plan`, ending at a stop, a collision or the action budget."""
        if plan.reply:
            self.completions.append(plan.reply)
        waypoints, requests_stop = plan.first(waypoint_count)
        path = np.vstack([self.poses[-1], to_world(waypoints, self.poses[-1])])
        if budget := self.protocol.budget:
            allowed_path = budget.truncate_poses(np.vstack([self.poses, path[1:]]))[len(self.poses) - 1 :]
            self.over_budget = len(allowed_path) < len(path)
            path = allowed_path
        can_collide = self.protocol.checks_collisions and len(path) > 1
        collision_indices = np.flatnonzero(self.world.collides(path[:-1, :3], path[1:, :3]) if can_collide else [])
        self.collided = len(collision_indices) > 0
        self.stopped = requests_stop and not (self.collided or self.over_budget)
        self.poses.extend(path[1 : collision_indices[0] + 2] if self.collided else path[1:])


class Agent(Protocol):
    """A callable that controls a batch of rollouts."""

    def __call__(self, rollouts: Sequence[RolloutState], /) -> list[Plan]:
        """Return the next plan for each of the active `rollouts`."""


def fly(
    episodes: Sequence[Episode],
    worlds: Mapping[str, World],
    agent: Agent,
    config: WaypointConfig,
    protocol: ScoringProtocol = PROTOCOLS[DEFAULT_PROTOCOL],
) -> list[RolloutState]:
    """Roll out `episodes` as one batch under the control of `agent`, and return the final states.

    `worlds` maps each scene to its world. `config.execute` waypoints of each plan are executed.
    `protocol` sets the action budget, and whether collisions are checked.
    """
    rollouts = [
        RolloutState(
            episode=episode,
            world=worlds[episode.scene],
            poses=[episode.poses[episode.start]],
            max_steps=_compute_step_limit(episode, config, protocol.budget),
            protocol=protocol,
        )
        for episode in episodes
    ]
    run_rollouts(rollouts, agent, config.execute)
    return rollouts


def run_rollouts(rollouts: Sequence[RolloutState], agent: Agent, execute_count: int) -> None:
    """Advance `rollouts` until all have ended, executing `execute_count` waypoints of each plan from `agent`."""
    while rollouts := [rollout for rollout in rollouts if rollout.is_active]:
        for rollout, plan in zip(rollouts, agent(rollouts), strict=True):
            rollout.execute_plan(plan, execute_count)


def roll_out_pilot(
    pilot: Pilot,
    episodes: Sequence[Episode],
    worlds: Mapping[str, World],
    batch_size: int,
    seed: int,
    description: str,
    counterfactual: str | None = None,
    latency: LatencyModel = ZERO_LATENCY,
    protocol: ScoringProtocol = PROTOCOLS[DEFAULT_PROTOCOL],
) -> Iterator[RolloutState]:
    """Roll out `pilot` on `episodes` in batches of `batch_size`, and yield the final states in order.

    `description` labels the progress bar. See `PolicyNavigator` for `seed`, `counterfactual` and `latency`,
    and `fly` for `worlds` and `protocol`.
    """
    waypoint_config = replace(pilot.waypoints, execute=latency.get_execute_count(pilot))
    # An external simulator is no faster with a batch, and loads scenery around one position only.
    if any(worlds[episode.scene].address for episode in episodes):
        batch_size = 1
    for batch_start in track_progress(range(0, len(episodes), batch_size), description):
        yield from fly(
            episodes=episodes[batch_start : batch_start + batch_size],
            worlds=worlds,
            agent=PolicyNavigator(pilot, seed=seed, counterfactual=counterfactual, latency=latency),
            config=waypoint_config,
            protocol=protocol,
        )


class PolicyNavigator:
    """An `Agent` for one batch, which renders each rollout's camera image and passes it to `pilot`.

    `seed` seeds the sampling noise. `counterfactual` is a key of `Episode.decoys`, whose text then replaces the
    instruction. `latency` delays each plan.
    """

    def __init__(
        self, pilot: Pilot, seed: int, counterfactual: str | None = None, latency: LatencyModel = ZERO_LATENCY
    ) -> None:
        self.pilot = pilot
        self.seed = seed
        self.counterfactual = counterfactual
        self.latency = latency
        self.missions: dict[RolloutState, Mission] = {}
        # The waypoints that each rollout executes while its next plan is computed, in the world frame.
        self._committed_plans: dict[RolloutState, Plan] = {}

    def __call__(self, rollouts: Sequence[RolloutState]) -> list[Plan]:
        """Return the next plan for each of the active `rollouts`."""
        if not self.missions:
            self._start_missions(rollouts)
        self._render_observations(rollouts)
        committed_plans = [self._committed_plans.get(rollout, EMPTY_PLAN) for rollout in rollouts]
        plans = self.pilot.step_all(
            missions=[self.missions[rollout] for rollout in rollouts],
            images=[rollout.views[-1][1] for rollout in rollouts],
            poses=np.array([rollout.poses[-1] for rollout in rollouts]),
            committed=[plan.waypoints for plan in committed_plans],
            # The poses since the previous observation.
            flown=[rollout.poses[rollout.views[-2][0] + 1 :] if len(rollout.views) > 1 else () for rollout in rollouts],
        )
        return list(map(self._apply_latency, rollouts, committed_plans, plans))

    def _start_missions(self, rollouts: Sequence[RolloutState]) -> None:
        episodes = [rollout.episode for rollout in rollouts]
        instructions = [
            episode.decoys[self.counterfactual] if self.counterfactual else episode.instruction for episode in episodes
        ]
        seeds = [derive_noise_seed(self.seed, episode) for episode in episodes]
        self.missions = dict(zip(rollouts, self.pilot.start_all(instructions, seeds), strict=True))

    def _apply_latency(self, rollout: RolloutState, committed_plan: Plan, plan: Plan) -> Plan:
        """Return `plan` with the stop values of `committed_plan`, and record the wait and the next committed plan.

        The committed waypoints are executed before `plan` arrives, so `plan` cannot request a stop at them.
        """
        committed_count = len(committed_plan.stop)
        rollout.wait_times.append(self.latency.waypoints - committed_count)
        plan = replace(plan, stop=np.append(committed_plan.stop, plan.stop[committed_count:]))
        execute_count = self.latency.get_execute_count(self.pilot)
        next_committed = slice(execute_count, execute_count + self.latency.committed_count)
        self._committed_plans[rollout] = Plan(
            waypoints=to_world(plan.waypoints[next_committed], rollout.poses[-1]), stop=plan.stop[next_committed]
        )
        return plan

    def _render_observations(self, rollouts: Sequence[RolloutState]) -> None:
        groups = itertools.groupby(rollouts, lambda rollout: (rollout.world, rollout.episode.camera))
        for (world, camera), group_iterator in groups:
            group = list(group_iterator)
            poses = np.array([rollout.poses[-1] for rollout in group])
            render_output = world.render(np.round(poses / CAMERA_POSE_RESOLUTION) * CAMERA_POSE_RESOLUTION, camera)
            for rollout, image in zip(group, render_output.colour, strict=True):
                rollout.views.append((len(rollout.poses) - 1, self.pilot.preprocess(image, camera)))


def derive_noise_seed(seed: int, episode: Episode) -> list[int]:
    """Combine `seed` with the id of `episode`, so that its noise does not depend on the rest of its batch."""
    return [seed, zlib.crc32(episode.id.encode())]


def _compute_step_limit(episode: Episode, config: WaypointConfig, budget: ActionBudget | None = None) -> int:
    if budget:
        return budget.max_step_count
    if config.spacing:
        expert_waypoint_count = math.ceil(compute_arc_lengths(episode.reference_path)[-1] / config.spacing)
    else:
        expert_waypoint_count = len(episode.reference_path)
    return 2 * expert_waypoint_count + STEP_LIMIT_MARGIN
