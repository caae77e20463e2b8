"""Discrete actions (FreeFly-Thinking section 3.3): classification, relabeling and the action history."""

from collections import deque

import numpy as np

from flyvla.action_scale import OPENFLY_SCALE, ActionScale
from flyvla.geometry import Array, compute_bearing, to_body, wrap_angle
from flyvla.waypoints import STOP_THRESHOLD, Plan

# The displacements of OpenFly's actions.
STEP_LENGTH = OPENFLY_SCALE.length
TURN_ANGLE = OPENFLY_SCALE.turn
MOVES = {
    "stop": (0, 0, 0, 0),
    "straight": (STEP_LENGTH, 0, 0, 0),
    "turn left": (0, 0, 0, TURN_ANGLE),
    "turn right": (0, 0, 0, -TURN_ANGLE),
    "ascend": (0, 0, STEP_LENGTH, 0),
    "descend": (0, 0, -STEP_LENGTH, 0),
    "move left": (0, STEP_LENGTH, 0, 0),
    "move right": (0, -STEP_LENGTH, 0, 0),
}
ACTIONS = tuple(MOVES)
STOP, STRAIGHT, TURN_LEFT, TURN_RIGHT, ASCEND, DESCEND, MOVE_LEFT, MOVE_RIGHT = range(len(ACTIONS))
NO_ACTION = len(ACTIONS)  # before the start of the episode, or for a completion that cannot be parsed

MIN_CLIMB_ANGLE = np.radians(10)
MIN_SIDESTEP_ANGLE = np.radians(60)
# A measured step counts from this fraction of its length, because an aircraft never executes it exactly.
MIN_STEP_FRACTION = 0.9


def scale_moves(scale: ActionScale) -> Array:
    """Return [actions, 4]: the nominal motion of each action at `scale`."""
    return np.sign(list(MOVES.values())) * np.array([scale.length, scale.length, scale.length, scale.turn])


def classify_steps(steps: Array, scale: ActionScale) -> Array:
    """Return the action at `scale` of each of `steps`, which are `[x, y, z, yaw]` in their starting body frame."""
    _, y, z, yaw = np.moveaxis(steps, -1, 0)
    horizontal_length = np.linalg.norm(steps[..., :2], axis=-1)
    is_moving = np.linalg.norm(steps[..., :3], axis=-1) > 1e-2
    return np.select(
        [
            np.abs(wrap_angle(yaw)) >= scale.min_turn,
            is_moving & (np.arctan2(np.abs(z), horizontal_length) >= MIN_CLIMB_ANGLE),
            is_moving & (np.abs(compute_bearing(steps)) >= MIN_SIDESTEP_ANGLE),
        ],
        [
            np.where(wrap_angle(yaw) > 0, TURN_LEFT, TURN_RIGHT),
            np.where(z > 0, ASCEND, DESCEND),
            np.where(y > 0, MOVE_LEFT, MOVE_RIGHT),
        ],
        STRAIGHT,
    )


def label_first_actions(plans: Plan, relabel: int = 0, scale: ActionScale = OPENFLY_SCALE) -> Array:
    """Return the first action at `scale` of each of `plans`.

    "Straight" is relabeled as the next maneuver if that is at most `relabel` waypoints later.
    """
    poses = plans.waypoints[..., : relabel + 1, :]
    steps = to_body(poses, np.concatenate([np.zeros_like(poses[..., :1, :]), poses[..., :-1, :]], axis=-2))
    actions = classify_steps(steps, scale)
    upcoming = np.take_along_axis(actions, (actions != STRAIGHT).argmax(-1)[..., None], -1)[..., 0]
    # A stop is never moved earlier, which would end the episode before its goal.
    is_short = np.linalg.norm(steps[..., 0, :3], axis=-1) < scale.max_stop_length
    is_stationary = is_short & (np.abs(steps[..., 0, 3]) < scale.min_turn)
    return np.where(is_stationary & (plans.stop[..., 0] > STOP_THRESHOLD), STOP, upcoming)


def build_action_plan(action: int, moves: Array, horizon: int) -> Plan:
    """Return `horizon` waypoints: `moves[action]`, then straight steps. Only the first waypoint is executed."""
    move = moves[action]
    straight_offsets = np.arange(horizon)[:, None] * moves[STRAIGHT] * (action != STOP)
    heading = np.array([np.cos(move[3]), np.sin(move[3]), 0, 0])
    return Plan(move + straight_offsets[:, :1] * heading, np.full(horizon, float(action == STOP)))


class ActionHistory:
    """The last `count` actions measured since `pose`: one per `stride` meters traveled or per turn of `scale.turn`."""

    def __init__(self, count: int, stride: float | None, pose: Array, scale: ActionScale = OPENFLY_SCALE) -> None:
        self._stride = stride or scale.length
        self._scale = scale
        self._reference_pose = pose
        self.actions = deque([NO_ACTION] * count, maxlen=count)

    def observe(self, pose: Array) -> None:
        """Append the actions that the motion to `pose` completes."""
        step = pose - self._reference_pose
        step[3] = wrap_angle(step[3])
        progress = max(float(np.linalg.norm(step[:3])) / self._stride, abs(step[3]) / self._scale.turn)
        action_count = int(progress + 1 - MIN_STEP_FRACTION)
        if action_count:
            step = step / max(progress, action_count)
            starts = (
                self._reference_pose + np.arange(max(action_count - len(self.actions), 0), action_count)[:, None] * step
            )
            self.actions.extend(classify_steps(to_body(starts + step, starts), self._scale).tolist())
            self._reference_pose = self._reference_pose + action_count * step
