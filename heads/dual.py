"""FreeFly-Thinking's dual head (section 3.2): a text completion, then waypoints from the tokens that follow it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from flyvla.actions import STOP, label_first_actions, scale_moves
from flyvla.errors import require
from flyvla.head import Chunk, Context, HeadShape, Targets
from flyvla.heads.language import compute_token_losses
from flyvla.heads.waypoint import WaypointHead, WaypointHeadConfig
from flyvla.runtime.reasoning import ReasoningSpec
from flyvla.waypoints import Plan

MAX_RELABEL = 16


@dataclass
class DualHeadConfig(WaypointHeadConfig):
    """The settings of `DualHead`."""

    thinking: bool = True  # a rationale precedes the action
    relabel: int = 2  # "straight" is labeled as a maneuver that follows within this many waypoints

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.relabel <= MAX_RELABEL, f"relabel is {self.relabel}, expected 0 to {MAX_RELABEL}.")


class DualHead(WaypointHead):
    """A waypoint head whose queries follow a completion. The trunk's output layer generates the completion."""

    Config = DualHeadConfig
    action_scale_keys = ("moves",)
    no_rationale_setting = "thinking=false"

    config: DualHeadConfig
    moves: Float[Tensor, "actions 4"]  # the displacement of each discrete action

    def __init__(self, config: DualHeadConfig, shape: HeadShape) -> None:
        super().__init__(config, shape)
        self.log_scale = nn.Parameter(torch.zeros(()))
        self._action_scale = shape.action_scale
        self.register_buffer("moves", torch.tensor(scale_moves(shape.action_scale), dtype=torch.float32))

    @property
    def reasoning(self) -> ReasoningSpec:
        return ReasoningSpec(thinking=self.config.thinking, relabel=self.config.relabel, moves=self.moves.tolist())

    def fit(self, chunks: Iterable[Chunk]) -> None:
        """Fit the normalization to `chunks`, and set each action's displacement to the median of its expert steps."""
        chunks = list(chunks)
        super().fit(chunks)
        waypoints = torch.cat([chunk.waypoints for chunk in chunks])
        stop = torch.cat([chunk.stop for chunk in chunks])
        actions = label_first_actions(Plan(waypoints.numpy(), stop.numpy()), scale=self._action_scale)
        for action in set(actions.tolist()) - {STOP}:
            self.moves[action] = torch.from_numpy(np.median(waypoints.numpy()[actions == action, 0], axis=0))
        # Start at the optimum for an untrained head: at a pretrained trunk's learning rate, it hardly changes.
        self.log_scale.data.copy_((waypoints - self.centre).abs().sum((1, 2)).mean().clamp(min=1).log())

    def losses(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return the text loss and the query losses of `context` against `targets` (equation 3)."""
        if context.completion_hidden is None or targets.completion_ids is None:
            raise ValueError("DualHead.losses needs context.completion_hidden and targets.completion_ids.")
        text_loss = compute_token_losses(context, context.completion_hidden, targets.completion_ids).sum()
        return {"text": text_loss, **self.query_losses(context, targets)}

    def query_losses(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return the losses of `context` against `targets.chunk`, with the waypoint loss as `exp(-s) * loss + s`.

        The paper's learned weight has no such regularizer, so it could only decrease.
        """
        losses = super().losses(context, targets)
        losses["waypoints"] = losses["waypoints"] * (-self.log_scale).exp()
        losses["scale"] = len(context.queries) * self.log_scale
        return losses
