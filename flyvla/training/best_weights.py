"""Keeps the weights of a stage's best validation run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from flyvla.policy.sharding import shard_like


@dataclass
class BestWeights:
    """A CPU copy of the trained parameters. It is stored in each checkpoint, so resuming selects the same weights."""

    score: tuple[float, ...] = (-math.inf,)  # compared lexicographically; higher is better
    step: int | None = None
    weights: dict[str, Tensor] = field(default_factory=dict)

    def update(
        self, monitor: str, metrics: Mapping[str, float], step: int, parameters: Mapping[str, nn.Parameter]
    ) -> None:
        """Copy the unsharded `parameters` of `step` if `metrics` has the best value of `monitor` so far."""
        # The success rate of a few episodes often ties, so the navigation error breaks ties.
        score = (metrics["val/sr"], -metrics["val/ne"]) if monitor == "val/sr" else (-metrics["val/loss"],)
        if score > self.score:
            self.score = score
            self.step = step
            self.weights = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}

    @torch.no_grad()
    def restore(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Copy the best weights, if there are any, into `parameters`, which may be sharded."""
        for name, weight in self.weights.items():
            parameters[name].copy_(shard_like(weight.to(parameters[name].device), parameters[name]))
