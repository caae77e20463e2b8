"""FreeFly-Thinking's waypoint head (section 3.2): a special token for each waypoint, regressed with L1."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from flyvla.errors import require_positive
from flyvla.head import Chunk, Context, Head, HeadShape, Targets
from flyvla.heads.action_normalizer import FIXED_RANGE


@dataclass
class WaypointHeadConfig:
    """The settings of `WaypointHead`."""

    width: int = 256
    weight: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "width")


class WaypointHead(Head):
    """An MLP that maps each query to one waypoint and its stop logit."""

    Config = WaypointHeadConfig
    noise_shape = (0,)

    centre: Float[Tensor, "horizon 4"]
    spread: Float[Tensor, "horizon 4"]  # the standard deviation; zero for a coordinate that is constant in the data
    low: Float[Tensor, "horizon 4"]
    high: Float[Tensor, "horizon 4"]

    def __init__(self, config: WaypointHeadConfig, shape: HeadShape) -> None:
        super().__init__()
        self.config = config
        self.queries = nn.Parameter(0.02 * torch.randn(shape.horizon, shape.width))
        self.readout = nn.Sequential(
            nn.LayerNorm(shape.width), nn.Linear(shape.width, config.width), nn.GELU(), nn.Linear(config.width, 5)
        )
        for name, value in {"centre": 0.0, "spread": 1.0, "low": -1e4, "high": 1e4}.items():
            self.register_buffer(name, torch.full((shape.horizon, 4), value))

    def fit(self, chunks: Iterable[Chunk]) -> None:
        """Set the normalization statistics and the output limits from `chunks`."""
        waypoints = torch.cat([chunk.waypoints for chunk in chunks])
        self.centre.copy_(waypoints.mean(0))
        self.spread.copy_(waypoints.std(0, correction=0))
        self.low.copy_(waypoints.amin(0))
        self.high.copy_(waypoints.amax(0))

    @torch.no_grad()
    def widen(self, chunks: Iterable[Chunk]) -> None:
        """Extend the output limits to `chunks`."""
        waypoints = torch.cat([chunk.waypoints for chunk in chunks]).to(self.low)
        self.low = torch.minimum(self.low, waypoints.amin(0))
        self.high = torch.maximum(self.high, waypoints.amax(0))
        # A coordinate with zero spread could never change. Its output is untrained, so zero it to keep the old value.
        is_fixed = self.spread < FIXED_RANGE
        spread = (waypoints - self.centre).square().mean(0).sqrt()
        self.spread = torch.where(is_fixed, spread, self.spread)
        axes = is_fixed.all(0).nonzero()[:, 0]
        for parameter in self.readout[-1].parameters():
            parameter[axes] = 0

    def losses(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return the L1 loss of `context` against `targets` in meters and radians (equation 2), and a stop loss.

        The stop loss is an addition to the paper.
        """
        waypoints, stop_logits = self._decode_queries(context)
        return {
            "waypoints": (waypoints - targets.chunk.waypoints).abs().sum(),
            "stop": F.binary_cross_entropy_with_logits(stop_logits, targets.chunk.stop, reduction="sum"),
        }

    def predict(self, context: Context, noise: Tensor) -> Chunk:
        """Return the chunk for `context`. The head is deterministic, so `noise` is unused."""
        waypoints, stop_logits = self._decode_queries(context)
        # Clamp to the range of the expert's waypoints, whatever the network outputs.
        return Chunk(waypoints.clamp(self.low, self.high), stop_logits.sigmoid())

    def _decode_queries(self, context: Context) -> tuple[Tensor, Tensor]:
        output = self.readout(context.queries).float()
        return self.centre + self.spread * output[..., :4], output[..., 4]
