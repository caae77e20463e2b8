"""The inference settings of a reasoning head, which generates a completion before it predicts waypoints."""

from dataclasses import dataclass, replace

import numpy as np

from flyvla.actions import ACTIONS, build_action_plan
from flyvla.replies import Reply
from flyvla.waypoints import Plan

# Every reasoning head offers both: its predicted waypoints, or the motion of the action that its completion names.
WAYPOINT_HEAD = "waypoint"
LANGUAGE_HEAD = "language"
REASONING_HEADS = (WAYPOINT_HEAD, LANGUAGE_HEAD)


@dataclass(frozen=True)
class ReasoningSpec:
    """What a head declares in `Head.reasoning`. The field names are manifest keys."""

    thinking: bool  # whether a rationale precedes the action
    relabel: int  # the value with which the training actions were labeled
    moves: list[list[float]]  # the displacement of each action

    def build_language_plan(self, completion: Reply, horizon: int) -> Plan:
        """Return `horizon` waypoints for the action of `completion`. With no action, hold position and do not stop."""
        if completion.action is None:
            return Plan(waypoints=np.zeros((horizon, 4)), stop=np.zeros(horizon), reply=completion)
        plan = build_action_plan(ACTIONS.index(completion.action), np.array(self.moves), horizon)
        return replace(plan, reply=completion)
