"""Computes the metrics of one validation run."""

from collections import defaultdict

import torch

from flyvla.datamodules.batch import MicroBatch
from flyvla.head import VqaTargets
from flyvla.stages.base import Stage
from flyvla.stages.metric_means import MetricMeans
from flyvla.stages.supervised_losses import count_loss_terms, get_head_name, sum_losses
from flyvla.training.validation_data import ValidationData


class Validator:
    """Accumulates the metrics of `stage` on `data`. `val/` ones exist in every stage, `held_out/` ones are its own."""

    def __init__(self, stage: Stage, data: ValidationData) -> None:
        self._stage = stage
        self._data = data
        self._loss_means = MetricMeans(stage.execution.distributed)
        self._objective_means = MetricMeans(stage.execution.distributed)

    def update(self, micro_batch: MicroBatch) -> None:
        """Add the losses of every head on `micro_batch`, and the objective's own metrics."""
        term_counts = count_loss_terms(self._stage.policy, micro_batch)
        for name, loss in sum_losses(self._stage.policy, micro_batch).items():
            term_count = float(term_counts.get(name, len(micro_batch)))
            self._loss_means.update({name: [float(loss) / max(term_count, 1)]}, weight=term_count)
        if not isinstance(micro_batch.targets, VqaTargets):
            self._objective_means.update(self._stage.validate_micro_batch(self._data.navigation, micro_batch))

    def compute_sample_metrics(self) -> dict[str, float]:
        """Return the means of all updates on all ranks: each loss, their sum for each head, and their total."""
        losses = self._loss_means.compute()
        metrics: dict[str, float] = defaultdict(float, {"val/loss": sum(losses.values())})
        for name, loss in losses.items():
            metrics[f"val/{get_head_name(name)}/loss"] += loss
        metrics = {f"val/{name}": loss for name, loss in losses.items()} | metrics
        return metrics | {f"held_out/{name}": value for name, value in self._objective_means.compute().items()}

    def compute_rollout_metrics(self) -> dict[str, float]:
        """Roll out the validation episodes, if there are any, and return the closed-loop metrics."""
        if not (rollout_validator := self._data.rollout_validator):
            return {}
        with torch.autocast(self._stage.execution.device, enabled=False):
            results = rollout_validator.compute_metrics(self._stage.policy, self._stage.execution.distributed)
        metrics = {"val/sr": results["sr"], "val/ne": results["ne"]}
        if self._stage.rollout_validator:
            metrics |= {f"held_out/{name}": value for name, value in results.items()}
        return metrics
