"""A custom head that predicts arcs, each with a constant curvature, a constant slope and a stop point."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flyvla.head import Chunk, Context, Head, HeadShape, Targets


@dataclass
class ArcConfig:
    width: int = 128


class ArcHead(Head):
    Config = ArcConfig
    noise_shape = (0,)  # it predicts waypoints, and takes no noise
    spacing: Tensor

    def __init__(self, config: ArcConfig, shape: HeadShape) -> None:
        super().__init__()
        # The trunk runs this token after the prompt, and returns it as `context.queries`.
        self.queries = nn.Parameter(0.02 * torch.randn(1, shape.width))
        self.readout = nn.Sequential(
            nn.Linear(shape.width + shape.state_size, config.width), nn.SiLU(), nn.Linear(config.width, 4)
        )
        self.register_buffer("along", torch.arange(1, shape.horizon + 1) / shape.horizon)
        self.register_buffer("spacing", torch.ones(()))

    def fit(self, chunks: Iterable[Chunk]) -> None:
        """Set the waypoint spacing from `chunks`. Buffers are saved in every policy directory and bundle."""
        self.spacing.copy_(torch.cat([chunk.waypoints[:, 0, :3].norm(dim=-1) for chunk in chunks]).median())

    def losses(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return the losses, summed over the batch. Waypoints after the expert's stop are excluded."""
        waypoints, stop = self._predict_arc(context)
        errors = (waypoints - targets.chunk.waypoints[..., :3]).abs().sum(-1) / self.spacing
        stops = F.binary_cross_entropy_with_logits(stop, targets.chunk.stop, reduction="none")
        return {"arc": (errors * (1 - targets.chunk.stop)).mean(1).sum(), "stop": stops.mean(1).sum()}

    def predict(self, context: Context, noise: Tensor) -> Chunk:
        waypoints, stop = self._predict_arc(context)
        return Chunk(waypoints, stop.sigmoid())

    def _predict_arc(self, context: Context) -> tuple[Tensor, Tensor]:
        features = torch.cat([context.queries[:, 0], context.state], dim=-1)
        bearing, turn, slope, end = self.readout(features).float()[..., None].unbind(1)
        # A chord's heading is half of its arc's turn. The chord is approximated as being as long as the arc.
        heading = bearing + turn * self.along / 2
        distance = self.spacing * len(self.along) * self.along
        waypoints = torch.stack([distance * heading.cos(), distance * heading.sin(), distance * slope], dim=-1)
        return waypoints, 10 * (self.along - end - 1)
