"""Fits the heads' normalization statistics, and caches them, since a large dataset takes minutes to scan."""

import inspect
from pathlib import Path

from torch import Tensor

from flyvla.datamodules.dataset import NavigationDataset
from flyvla.policy.model import Policy
from flyvla.storage.cache import DependencyTracker, load_or_compute


def fit_statistics(policy: Policy, dataset: NavigationDataset, mirror: bool) -> None:
    """Call `fit` of each head of `policy` on `dataset`, which includes mirrored samples if `mirror` is set."""
    for head_name in policy.heads:
        _fit_head(policy, head_name, dataset, mirror)


def widen_statistics(policy: Policy, dataset: NavigationDataset, mirror: bool) -> None:
    """Call `widen` of each head of `policy` on `dataset`, which includes mirrored samples if `mirror` is set.

    The result depends on the trained weights, so it is not cached.
    """
    for head in policy.heads.values():
        head.widen(dataset.iter_chunks(mirror))


def _fit_head(policy: Policy, head_name: str, dataset: NavigationDataset, mirror: bool) -> None:
    head = policy.heads[head_name]

    def compute_statistics(track_dependency: DependencyTracker) -> dict[str, Tensor]:
        """Return the buffers, and each parameter that `fit` initializes."""
        # The cache tracks flyvla's code, but not that of a user's head.
        track_dependency(Path(inspect.getfile(head.fit)))
        initial_sums = {name: parameter.detach().sum() for name, parameter in head.named_parameters()}
        head.fit(dataset.iter_chunks(mirror))
        return {
            name: tensor.clone()
            for name, tensor in head.state_dict().items()
            if name not in initial_sums or tensor.sum() != initial_sums[name]
        }

    cache_key = (
        "statistics",
        type(head),
        policy.config.heads[head_name].config,
        {name: tensor.shape for name, tensor in head.state_dict().items()},
        [float(buffer.sum()) for buffer in head.buffers()],
        dataset.fingerprint,
        policy.config.waypoints,
        mirror and dataset.mirrorable_mask,
    )
    head.load_state_dict(load_or_compute(cache_key, compute_statistics), strict=False)
