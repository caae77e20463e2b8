"""Named means over all ranks."""

import math
from collections.abc import Mapping, Sequence

import torch
from torchmetrics import MeanMetric

from flyvla.distributed import DistributedContext


class MetricMeans:
    """A `MeanMetric` for each name. Heads and reward functions choose the names, so ranks may have different ones."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._metrics: dict[str, MeanMetric] = {}

    def update(self, values_by_name: Mapping[str, Sequence[float]], weight: float = 1.0) -> None:
        """Add each value in `values_by_name` to the mean of its name, with `weight`."""
        for name, values in values_by_name.items():
            if len(values) and weight:
                tensor = torch.tensor(values, dtype=torch.float32)
                self._get_metric(name).update(tensor, torch.full_like(tensor, weight))

    def compute(self) -> dict[str, float]:
        """Return the mean of each name that any rank has updated. Every rank must call it."""
        names = sorted(set().union(*self._distributed.all_gather(list(self._metrics))))
        for name in set(names) - self._metrics.keys():
            self._get_metric(name).update(0.0, weight=0.0)
        return {name: float(self._metrics[name].compute()) for name in names}

    def _get_metric(self, name: str) -> MeanMetric:
        if name not in self._metrics:
            # The default strategy would drop the NaNs of a diverged model, and "disable" would ignore the weights.
            self._metrics[name] = MeanMetric(nan_strategy=math.nan, process_group=self._distributed.control_group)
        return self._metrics[name]


def compute_means(values_by_name: Mapping[str, Sequence[float]], distributed: DistributedContext) -> dict[str, float]:
    """Return the mean of each name in `values_by_name`, over all ranks of `distributed`."""
    means = MetricMeans(distributed)
    means.update(values_by_name)
    return means.compute()
