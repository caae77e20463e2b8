"""The heads' supervised losses on one micro-batch, for SFT and for the validation of every stage."""

from collections.abc import Mapping

from torch import Tensor

from flyvla.datamodules.batch import MicroBatch
from flyvla.head import VqaTargets
from flyvla.policy.model import Policy

VQA_PREFIX = "questions/"


def sum_losses(policy: Policy, micro_batch: MicroBatch, past_gradients: bool = True) -> dict[str, Tensor]:
    """Return each loss of `policy` as `HEAD/TERM` or `questions/HEAD/TERM`, weighted and summed over `micro_batch`.

    Without `past_gradients`, the vision tower gets no gradient from past frames.
    """
    targets = micro_batch.targets
    if isinstance(targets, VqaTargets):
        context = policy.compute_vqa_context(micro_batch.observation)
        losses_by_head = {
            name: head.answer_losses(context, targets) for name, head in policy.heads.items() if head.learns_answers
        }
    else:
        contexts = policy(micro_batch.observation, past_gradients, targets.completion_ids)
        losses_by_head = {name: policy.heads[name].losses(context, targets) for name, context in contexts.items()}
    weighted = {
        head_name: {term: policy.config.heads[head_name].weight * loss for term, loss in losses.items()}
        for head_name, losses in losses_by_head.items()
    }
    return _flatten_names(weighted, micro_batch)


def count_loss_terms(policy: Policy, micro_batch: MicroBatch) -> dict[str, Tensor]:
    """Return the number of terms in `micro_batch` of each loss of `policy` that does not have one per sample."""
    targets = micro_batch.targets
    counts_by_head = {
        name: head.answer_counts(targets) if isinstance(targets, VqaTargets) else head.counts(targets)
        for name, head in policy.heads.items()
    }
    return _flatten_names(counts_by_head, micro_batch)


def get_head_name(loss_name: str) -> str:
    """Return the head of a `loss_name` from `sum_losses`."""
    is_vqa = loss_name.startswith(VQA_PREFIX) and loss_name.count("/") > 1
    return loss_name.split("/")[is_vqa]


def _flatten_names(values_by_head: Mapping[str, Mapping[str, Tensor]], micro_batch: MicroBatch) -> dict[str, Tensor]:
    prefix = VQA_PREFIX if isinstance(micro_batch.targets, VqaTargets) else ""
    return {
        f"{prefix}{head_name}/{term}": value
        for head_name, values in values_by_head.items()
        for term, value in values.items()
    }
