"""The return of a rollout: the weighted sum of a recipe's reward terms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flyvla.errors import require
from flyvla.geometry import Array
from flyvla.stages.flow_rl.terms import BUILT_IN, Rollout
from flyvla.stages.reward_spec import RewardSpec, wrap_reward_errors


class ReturnFunction:
    """Computes returns from `sections`, the `rewards` of a flow RL stage."""

    def __init__(self, sections: Mapping[str, Any]) -> None:
        self.terms = RewardSpec.parse_sections(sections, BUILT_IN)

    def __call__(self, rollouts: Sequence[Rollout]) -> tuple[Array, dict[str, list[float]]]:
        """Return the returns of `rollouts`, and metrics: "reward", and each unweighted term as "reward/NAME"."""
        values = np.array([[_evaluate_term(term, rollout) for term in self.terms] for rollout in rollouts])
        metrics = {f"reward/{term.name}": column for term, column in zip(self.terms, values.T.tolist(), strict=True)}
        returns = values @ [term.weight for term in self.terms]
        return returns, {"reward": returns.tolist(), **metrics}


def _evaluate_term(term: RewardSpec, rollout: Rollout) -> float:
    with wrap_reward_errors(term.name):
        value = float(term.function(rollout, **term.arguments))
        require(
            math.isfinite(value), f"it gave {value} on episode {rollout.task.episode.id}, expected a finite number."
        )
    return value
