"""Group-relative advantages."""

import torch
from jaxtyping import Float
from torch import Tensor

STD_EPSILON = 1e-4


def compute_advantages(rewards: Float[Tensor, "groups members"]) -> Float[Tensor, "groups members"]:
    """Standardize `rewards` within each group. A NaN, which marks an unscored sample, gets an advantage of 0."""
    # Subtract the group's maximum first, so that equal rewards give exactly 0 despite rounding in the mean.
    rewards = rewards - rewards.nan_to_num(nan=-torch.inf).amax(1, keepdim=True)
    centered = (rewards - rewards.nanmean(1, keepdim=True)).nan_to_num(nan=0.0)
    degrees_of_freedom = ((~rewards.isnan()).sum(1, keepdim=True) - 1).clamp(min=1)
    variance = centered.square().sum(1, keepdim=True) / degrees_of_freedom
    return centered / (variance.sqrt() + STD_EPSILON)
