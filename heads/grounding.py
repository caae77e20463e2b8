"""An auxiliary head: each image token predicts its landmarks, and whether and where the goal is visible.

Waypoints alone are too weak a signal for a small trunk to learn, in minutes, which word refers to which shape.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from flyvla.errors import require, require_positive
from flyvla.head import GROUNDING, IGNORE_INDEX, Context, GroundingTargets, Head, HeadShape, Targets, VqaTargets

TYPICAL_RANGE = 70.0
BOX_SCALE = 8.0
BOX_CHANNELS = 5  # four box coordinates and a range


@dataclass
class GroundingHeadConfig:
    """The settings of `GroundingHead`."""

    attributes: int = 16  # the maximum total number of colors, shapes and sizes
    answers: bool = False  # answer tokens also predict the boxes and ranges of the objects in their question
    weight: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "attributes")


class GroundingHead(Head):
    """A linear readout of the image tokens, which is used only in training."""

    Config = GroundingHeadConfig
    target_names = (GROUNDING,)
    learns_answers = True

    def __init__(self, config: GroundingHeadConfig, shape: HeadShape) -> None:
        super().__init__()
        self.config = config
        self.readout = nn.Linear(shape.width, config.attributes + 6)
        # Most cells contain no landmark.
        nn.init.constant_(self.readout.bias[: config.attributes + 2], -3.0)
        self.outline = nn.Linear(shape.width, 2 * BOX_CHANNELS) if config.answers else None

    def losses(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return the per-cell losses of `context` against the grounding labels in `targets`."""
        return self._compute_cell_losses(context, targets[GROUNDING])

    def counts(self, targets: Targets) -> dict[str, Tensor]:
        """Return the total cell weight in `targets`, which normalizes the position loss."""
        return {"place": _compute_cell_weights(targets[GROUNDING]).sum()}

    def answer_losses(self, context: Context, answers: VqaTargets) -> dict[str, Tensor]:
        """Return the losses of `context` against `answers`. Questions from files have no grounding targets."""
        if not (grounding := answers.grounding):
            return {}
        losses = self._compute_cell_losses(context, grounding)
        if self.outline:
            # The answer loss gives no signal until both objects are localized, so supervise their boxes directly.
            is_visible = grounding.goals.amax(1)
            answer_mask = (answers.labels != IGNORE_INDEX).float()
            weights = (answer_mask / answer_mask.sum(1, keepdim=True))[..., None] * is_visible[:, None]
            losses["outline"] = (_compute_box_errors(self.outline(context.hidden), grounding) * weights).sum()
            cell_errors = _compute_box_errors(self.outline(context.image), grounding)
            losses["box"] = (cell_errors * _compute_cell_weights(grounding)).sum()
        return losses

    def answer_counts(self, answers: VqaTargets) -> dict[str, Tensor]:
        """Return the number of terms in `answers` for the losses that are not per sample."""
        if not answers.grounding:
            return {}
        return dict.fromkeys(("place", "box"), _compute_cell_weights(answers.grounding).sum())

    def _compute_cell_losses(self, context: Context, grounding: GroundingTargets) -> dict[str, Tensor]:
        attribute_count = grounding.attributes.shape[-1]
        require(
            attribute_count <= self.config.attributes,
            f"The landmarks have {attribute_count} attributes, but the grounding head's `attributes` is "
            f"{self.config.attributes}. Set it to at least {attribute_count}.",
        )
        output = self.readout(context.image).float()
        attribute_logits, goal_logits, positions = output.split([self.config.attributes, 2, 4], dim=-1)
        position_errors = (positions.unflatten(-1, (2, 2)) - _encode_positions(grounding)[:, None]).abs().mean(-1)
        cell_count = goal_logits.shape[1]
        attribute_loss = F.binary_cross_entropy_with_logits(
            attribute_logits[..., :attribute_count], grounding.attributes, reduction="sum"
        )
        goal_loss = F.binary_cross_entropy_with_logits(goal_logits, grounding.goals, reduction="sum")
        return {
            "attributes": attribute_loss / cell_count,
            "goal": 4 * goal_loss / cell_count,
            "place": (position_errors * _compute_cell_weights(grounding)).sum(),
        }


def _compute_box_errors(output: Tensor, grounding: GroundingTargets) -> Float[Tensor, "batch tokens 2"]:
    """Return the L1 error of each token's `output` against the box and the range of each goal."""
    expected = torch.cat([BOX_SCALE * (grounding.boxes - 0.5), 2 * _encode_positions(grounding)[..., 1:] - 2], dim=-1)
    return (output.float().unflatten(-1, (2, BOX_CHANNELS)) - expected[:, None]).abs().mean(-1)


def _encode_positions(grounding: GroundingTargets) -> Float[Tensor, "batch 2 2"]:
    """Return the scaled bearing and the log range of each goal."""
    x, y, _ = grounding.offsets.unbind(-1)
    return torch.stack([2 * torch.atan2(y, x), (torch.hypot(x, y).clamp(min=1) / TYPICAL_RANGE).log()], dim=-1)


def _compute_cell_weights(grounding: GroundingTargets) -> Float[Tensor, "batch cells 2"]:
    """Return weights that sum to 1 for each visible goal, however many cells it covers."""
    return grounding.goals / grounding.goals.sum(1, keepdim=True).clamp(min=1)
