"""The GRPO loss."""

from jaxtyping import Bool, Float
from torch import Tensor


def compute_grpo_losses(
    log_probs: Float[Tensor, "rows completion"],
    reference_log_probs: Float[Tensor, "rows completion"],
    advantages: Float[Tensor, " rows"],
    completion_mask: Bool[Tensor, "rows completion"],
) -> tuple[Tensor, Tensor]:
    """Return the policy loss and the KL estimate of each completion, averaged over the tokens in `completion_mask`.

    The policy loss weights `log_probs` by `advantages`, and the KL is taken against `reference_log_probs`.
    Each batch is sampled on-policy and used for one update, so the importance ratio is 1 and needs no clipping.
    """
    ratios = (log_probs - log_probs.detach()).exp()
    reference_log_ratios = reference_log_probs - log_probs
    weights = ratios * completion_mask / completion_mask.sum(1, keepdim=True)
    policy_loss = -(weights * advantages[:, None]).sum(1)
    kl = (weights * (reference_log_ratios.exp() - reference_log_ratios - 1)).sum(1)
    return policy_loss, kl
