"""Benchmark rules for scoring one trajectory."""

from dataclasses import dataclass, replace

import numpy as np

from flyvla.dtw import compute_dtw_distance
from flyvla.episode import Episode
from flyvla.geometry import Array, compute_arc_lengths, project_onto_path, to_body, wrap_angle
from flyvla.uav_flow_metrics import MIN_POSITION_TOLERANCE, UAV_FLOW, compute_ndtw, match_checkpoints

DEFAULT_PROTOCOL = "openflyv2"
# A step shorter than this fraction of an action is a hover, which costs a whole action.
MIN_ACTION_FRACTION = 0.05
# In actions. It allows for the rounding of poses in a trajectory file.
BUDGET_TOLERANCE = 0.01

# Every outcome except success. A trajectory that matches several gets the first.
FAILURES = (
    "collision",
    "unparseable reply",
    "no stop",
    "wrong height",
    "skipped a landmark",
    "wrong landmark",
    "early stop",
    "stopped elsewhere",
)


@dataclass(frozen=True)
class Trajectory:
    """The poses of one rollout of the episode `id`, and how the rollout ended."""

    id: str
    poses: Array  # [steps, 4], including the start pose
    stopped: bool
    collided: bool = False
    unparseable: bool = False  # it ended in a position hold, after consecutive unparseable completions


@dataclass(frozen=True)
class EpisodeScore:
    """The metrics of one trajectory. `outcome` is "success" or one of `FAILURES`."""

    success: bool
    oracle_success: bool
    spl: float
    navigation_error: float
    outcome: str
    ndtw: float | None = None


@dataclass(frozen=True)
class ActionBudget:
    """The number of discrete actions that a benchmark allows per episode."""

    action_count: int
    # One action's maximum forward, lateral, vertical and yaw displacement. If None, each step costs one action.
    max_move: tuple[float, float, float, float] | None = None

    @property
    def max_step_count(self) -> int:
        """An upper bound on the number of steps within the budget."""
        return round(self.action_count / MIN_ACTION_FRACTION)

    def truncate_poses(self, poses: Array) -> Array:
        """Return the prefix of `poses` within the budget. A step costs its fraction of `max_move`, at most 1."""
        if self.max_move is None:
            return poses[: self.action_count + 1]
        moves = to_body(poses[1:], poses[:-1])
        moves[:, 3] = wrap_angle(moves[:, 3])
        fractions = (np.abs(moves) / self.max_move).max(axis=1)
        costs = np.where(fractions < MIN_ACTION_FRACTION, 1.0, np.minimum(fractions, 1.0))
        return poses[: 1 + np.count_nonzero(costs.cumsum() <= self.action_count + BUDGET_TOLERANCE)]


@dataclass(frozen=True)
class ScoringProtocol:
    """A benchmark's success criteria. `radius` is the success radius around each goal, in meters."""

    name: str
    radius: float
    needs_stop: bool = False
    fails_on_collision: bool = True
    checks_collisions: bool = True  # if false, a rollout continues through obstacles
    budget: ActionBudget | None = None
    horizontal: bool = False  # distances to goals ignore height
    measures_ndtw: bool = False
    # OpenFly's evaluator skips the start pose, excludes a distance equal to `radius`, and does not cap SPL at 1.
    matches_openfly_evaluator: bool = False

    def score(self, episode: Episode, trajectory: Trajectory) -> EpisodeScore:
        """Score `trajectory` against the goals and the reference path of `episode`, up to the action budget."""
        poses = self.budget.truncate_poses(trajectory.poses) if self.budget else trajectory.poses
        stopped = trajectory.stopped and len(poses) == len(trajectory.poses)
        goal_offsets = poses[None, :, :3] - episode.goals[:, None]
        distances = np.linalg.norm(goal_offsets[..., :2] if self.horizontal else goal_offsets, axis=-1)
        path_length = compute_arc_lengths(poses)[-1]
        if self.matches_openfly_evaluator:
            is_at_goal = distances[:, min(1, len(poses) - 1) :] < self.radius
            efficiency = np.linalg.norm(episode.goals[-1] - episode.poses[episode.start, :3]) / (path_length + 0.001)
        else:
            if self.name == UAV_FLOW:
                is_at_goal = match_checkpoints(episode.reference_path, poses)
            else:
                is_at_goal = distances <= self.radius
            reference_length = compute_arc_lengths(episode.reference_path)[-1]
            efficiency = reference_length / path_length if path_length > reference_length else 1.0

        visited_all_goals = _visits_goals_in_order(is_at_goal)
        if trajectory.collided and self.fails_on_collision:
            outcome = "collision"
        elif trajectory.unparseable:
            outcome = "unparseable reply"
        elif visited_all_goals and is_at_goal[-1, -1] and (stopped or not self.needs_stop):
            outcome = "success"
        elif not stopped:
            outcome = "no stop"
        else:
            outcome = self._classify_wrong_stop(episode, poses)
        success = outcome == "success"
        return EpisodeScore(
            success=success,
            oracle_success=visited_all_goals,
            spl=float(success * efficiency),
            navigation_error=float(distances[-1, -1]),
            outcome=outcome,
            ndtw=self._compute_ndtw(episode, poses),
        )

    def _compute_ndtw(self, episode: Episode, poses: Array) -> float | None:
        if self.name == UAV_FLOW:
            return compute_ndtw(episode, poses)
        if self.measures_ndtw:
            return compute_aerialvln_ndtw(poses[:, :3], episode.reference_path[:, :3], self.radius)
        return None

    def _classify_wrong_stop(self, episode: Episode, poses: Array) -> str:
        """Return the failure category of `poses`, which end in an unsuccessful stop. Distances are horizontal."""
        positions = poses[:, :3] * (1, 1, 0)
        reference = episode.reference_path[:, :3] * (1, 1, 0)
        is_at_goal = np.linalg.norm(positions - episode.goals[:, None] * (1, 1, 0), axis=-1) <= self.radius
        if is_at_goal[-1, -1]:
            return "wrong height" if _visits_goals_in_order(is_at_goal) else "skipped a landmark"
        distractor_positions = [
            (landmark.x, landmark.y, 0)
            for index, landmark in enumerate(episode.landmarks)
            if index not in episode.route
        ]
        if distractor_positions and np.linalg.norm(positions[-1] - distractor_positions, axis=1).min() <= self.radius:
            return "wrong landmark"
        arc_length, cross_track_error = project_onto_path(positions[-1:], np.vstack([reference, reference[-1]]))
        if cross_track_error <= self.radius and arc_length < compute_arc_lengths(reference)[-1] - 1e-6:
            return "early stop"
        return "stopped elsewhere"


OPENFLY_BUDGET = ActionBudget(100, max_move=(9.0, 3.0, 3.0, np.radians(30)))
AERIALVLN_BUDGET = ActionBudget(500, max_move=(5.0, 5.0, 2.0, np.radians(15)))
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        ScoringProtocol("openflyv2", radius=25.0, needs_stop=True),
        ScoringProtocol("freefly", radius=20.0),
        ScoringProtocol(UAV_FLOW, radius=MIN_POSITION_TOLERANCE, fails_on_collision=False, checks_collisions=False),
        ScoringProtocol(
            "openfly",
            radius=20.0,
            fails_on_collision=False,
            checks_collisions=False,
            budget=OPENFLY_BUDGET,
            matches_openfly_evaluator=True,
        ),
        ScoringProtocol(
            "aerialvln",
            radius=20.0,
            fails_on_collision=False,
            budget=AERIALVLN_BUDGET,
            horizontal=True,
            measures_ndtw=True,
        ),
    )
}
# These papers state no budget. OpenFlyV2's harness (Ideal-ljl/AeroLoop) runs 200 steps on OpenFly's scenes.
BUDGETS_ON_OPENFLY = {"openflyv2": ActionBudget(200), "freefly": OPENFLY_BUDGET}


def select_protocol(name: str | None, benchmark: str | None) -> ScoringProtocol:
    """Return the protocol `name` for the episodes of `benchmark`. If `name` is None, use the benchmark's protocol."""
    protocol = PROTOCOLS[name or benchmark or DEFAULT_PROTOCOL]
    if benchmark == "openfly":
        return replace(protocol, budget=BUDGETS_ON_OPENFLY.get(protocol.name, protocol.budget))
    return protocol


def compute_aerialvln_ndtw(positions: Array, reference: Array, radius: float) -> float:
    """Return the nDTW between `positions` and `reference`, normalized by the success `radius`.

    As in AerialVLN's evaluator, consecutive duplicates (turns in place) are removed from `positions` only.
    """
    has_moved = np.append(True, np.diff(positions, axis=0).any(axis=1))
    return float(np.exp(-compute_dtw_distance(positions[has_moved], reference) / (len(reference) * radius)))


def _visits_goals_in_order(is_at_goal: Array) -> bool:
    """Return whether `is_at_goal` [goals, steps] is true for every goal, at non-decreasing steps."""
    step = 0
    for goal_mask in is_at_goal:
        if not goal_mask[step:].any():
            return False
        step += int(goal_mask[step:].argmax())
    return True
