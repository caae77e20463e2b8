"""Evaluation of the metrics that heads declare in `Head.metric_names`. This module imports torch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from flyvla.console import console, track_progress
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.reasoning.labels import ReasoningLabeler
from flyvla.datamodules.source import Source
from flyvla.datamodules.targets import MissingTargetError
from flyvla.datamodules.views import reproject_episodes
from flyvla.distributed import SINGLE_PROCESS, DistributedContext
from flyvla.episode import Episode
from flyvla.errors import require
from flyvla.policy.model import Policy
from flyvla.policy.observation import move_to_device


def compute_head_metrics(
    policy: Policy,
    episodes: Sequence[Episode],
    source: Source,
    *,
    batch_size: int,
    seed: int,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> dict[str, dict[str, float]]:
    """Return `{head: {metric: mean}}` for the heads of `policy`, averaged over all frames of `episodes`.

    Frames run in batches of `batch_size`, with torch's generator seeded from `seed`. A head whose targets `source`
    cannot supply is skipped with a message. Every rank of `distributed` must call this with the same `episodes`.
    """
    # Training weights would repeat frames.
    episodes = [replace(episode, weight=1.0) for episode in episodes]
    if policy.cameras:
        episodes = reproject_episodes(episodes, policy.cameras, policy.config.observation.image_size)
    metrics = {}
    for head_name, head in policy.heads.items():
        if not head.metric_names:
            continue
        try:
            dataset = _build_dataset(policy, head_name, episodes, source)
        except MissingTargetError as error:
            console.print(f"The metrics of heads.{head_name} are not computed. {error}")
            continue
        local_sums = _sum_metrics(policy, head_name, dataset, batch_size=batch_size, seed=seed, distributed=distributed)
        batch_sums = [sums for rank_sums in distributed.all_gather(local_sums) for sums in rank_sums]
        metrics[head_name] = _average_metrics(head_name, head.metric_names, batch_sums)
    return {head_name: means for head_name, means in metrics.items() if means}


def _build_dataset(policy: Policy, head_name: str, episodes: Sequence[Episode], source: Source) -> NavigationDataset:
    """Return the dataset with only that head's targets. A reasoning head gets ground-truth completions."""
    head = policy.heads[head_name]
    labeler = None
    if reasoning := head.reasoning:
        # A teacher's rationales cover only the training split.
        thinking = reasoning.thinking and source.has_landmarks
        labeler = ReasoningLabeler(policy.config.waypoints, reasoning.relabel, thinking)
    return NavigationDataset(
        episodes,
        policy.preprocessor,
        policy.config.waypoints,
        target_names=head.target_names,
        labeler=labeler,
        source=source,
    )


@torch.no_grad()
def _sum_metrics(
    policy: Policy,
    head_name: str,
    dataset: NavigationDataset,
    *,
    batch_size: int,
    seed: int,
    distributed: DistributedContext,
) -> list[dict[str, tuple[float, int]]]:
    """Return the sum and the count of each metric's values, without NaNs, for each batch of this rank."""
    head = policy.heads[head_name]
    device = next(policy.parameters()).device
    batch_starts = range(0, len(dataset), batch_size)[distributed.rank_slice]
    batch_sums = []
    for start in track_progress(batch_starts, f"Metrics of heads.{head_name}", len(batch_starts)):
        keys = [(index, False) for index in range(start, min(start + batch_size, len(dataset)))]
        batch = move_to_device(dataset.build_batch(keys), device)
        contexts = policy(batch.observation, completion_ids=batch.targets.completion_ids, head_names=[head_name])
        # A seed per batch makes a metric that samples noise independent of the world size.
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(seed + start)
            values_by_name = head.compute_metrics(contexts[head_name], batch.targets)
        shapes = {name: list(values.shape) for name, values in values_by_name.items()}
        expected_shapes = {name: [len(batch)] for name in head.metric_names}
        require(
            shapes == expected_shapes,
            f"heads.{head_name}: compute_metrics returned the shapes {shapes}, expected {expected_shapes}. "
            "Return one value per sample for each of metric_names.",
        )
        sums = {}
        for name, values in values_by_name.items():
            valid_values = values[~values.isnan()].cpu().double()
            sums[name] = (float(valid_values.sum()), len(valid_values))
        batch_sums.append(sums)
    return batch_sums


def _average_metrics(
    head_name: str, metric_names: Sequence[str], batch_sums: Sequence[dict[str, tuple[float, int]]]
) -> dict[str, float]:
    """Return the mean of each metric that has at least one value."""
    means = {}
    for name in metric_names:
        totals, counts = zip(*(sums[name] for sums in batch_sums), strict=True)
        require(
            all(map(math.isfinite, totals)),
            f'heads.{head_name}: compute_metrics returned an infinite "{name}", which metrics.json cannot store. '
            "Return NaN for a sample that the metric does not apply to.",
        )
        if sum(counts):
            # fsum is exact, so the result does not depend on how the batches were assigned to ranks.
            means[name] = math.fsum(totals) / sum(counts)
    return means
