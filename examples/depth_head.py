"""An auxiliary head that predicts the distance at each image token. It requests a target, a metric and an output."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flyvla.head import Context, Head, HeadShape, Targets


@dataclass
class DepthHeadConfig:
    max_distance: float = 300.0  # meters; larger distances and the sky are clamped to it


class DepthHead(Head):
    Config = DepthHeadConfig
    target_names = ("depth",)  # received as targets["depth"]
    metric_names = ("relative_error",)  # written to metrics.json
    output_names = ("distance",)  # returned as plan.outputs["depth/distance"], for a head named `depth`

    def __init__(self, config: DepthHeadConfig, shape: HeadShape) -> None:
        super().__init__()
        self.max_distance = config.max_distance
        self.image_grid = shape.image_grid
        self.readout = nn.Linear(shape.width, 1)

    def losses(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return the L1 error of the log distance, averaged over the cells and summed over the batch."""
        errors = self._predict_distance(context).log() - self._pool_depth(targets["depth"]).log()
        return {"log_distance": errors.abs().mean((1, 2)).sum()}

    def compute_metrics(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return the mean relative error of each sample."""
        ratios = self._predict_distance(context) / self._pool_depth(targets["depth"])
        return {"relative_error": (ratios - 1).abs().mean((1, 2))}

    def predict_outputs(self, context: Context) -> dict[str, Tensor]:
        """Return the distances in meters, as [batch, rows, columns]."""
        return {"distance": self._predict_distance(context)}

    def _predict_distance(self, context: Context) -> Tensor:
        log_fractions = self.readout(context.image).float()[..., 0] - 1
        return self.max_distance * torch.exp(log_fractions).unflatten(1, self.image_grid)

    def _pool_depth(self, depth: Tensor) -> Tensor:
        """Return the geometric mean of `depth` [batch, height, width] in each cell."""
        return F.adaptive_avg_pool2d(depth.clamp(0.1, self.max_distance).log(), self.image_grid).exp()
