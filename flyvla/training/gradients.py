"""Gradient clipping for plain and sharded parameters."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from flyvla.policy.sharding import gather_full_tensor


@torch.no_grad()
def clip_gradients(parameters: Sequence[Tensor], limit: float, by_value: bool = False) -> Tensor:
    """Clip the gradients of `parameters` to a global norm of `limit`, or each element if `by_value`; 0 disables it.

    Return the global norm before clipping.
    """
    # A foreach kernel cannot mix sharded and plain tensors.
    partitions: dict[bool, dict[Tensor, Tensor]] = defaultdict(dict)
    for parameter in parameters:
        if parameter.grad is not None:
            partitions[isinstance(parameter, DTensor)][parameter] = parameter.grad
    norms = [gather_full_tensor(get_total_norm(partition.values())) for partition in partitions.values()]
    norm = norms[0] if len(norms) == 1 else get_total_norm(norms)
    for partition in partitions.values() if limit else ():
        if by_value:
            torch.nn.utils.clip_grad_value_(partition, limit)
        else:
            clip_grads_with_norm_(partition, limit, norm)
    return norm
