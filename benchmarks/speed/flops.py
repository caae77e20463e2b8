"""FLOP counts and the machine's peak FLOP/s, which give a lower bound on the time of a round."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from flyvla.policy.device import select_device

from .timer import RoundTimer


def time_matmul(timer: RoundTimer) -> None:
    """Run one large matmul per round, in the precision that the benchmarks use on this device."""
    device = select_device()
    is_cuda = device == "cuda"
    size = 8192 if is_cuda else 2048
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if is_cuda else torch.float32)
    name = torch.cuda.get_device_name() if is_cuda else f"{torch.get_num_threads()} CPU threads"
    timer.end_round(device=device, name=name, flop_count=2 * size**3)
    while True:
        matrix @ matrix
        timer.end_round()


def create_flop_counter() -> FlopCounterMode:
    """Return a counter of matmul FLOPs. torch has no formula for CPU attention, and overcounts grouped convolutions."""
    formulas = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _count_attention_backward_flops,
        torch.ops.aten.convolution_backward: _count_convolution_backward_flops,
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    # Per-module tracking fails when tokens are sampled from a KV cache that requires gradients.
    counter.mod_tracker = nullcontext()
    counter.mod_tracker.parents = {"Global"}
    return counter


def _count_attention_flops(query_shape: torch.Size, key_shape: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * query_shape.numel() * key_shape[2]


def _count_attention_backward_flops(
    gradient_shape: torch.Size, query_shape: torch.Size, key_shape: torch.Size, *_: Any, **__: Any
) -> int:
    return 10 * query_shape.numel() * key_shape[2]


def _count_convolution_backward_flops(
    gradient_shape: torch.Size, input_shape: torch.Size, weight_shape: torch.Size, *options: Any, **_: Any
) -> int:
    needs_input_gradient, needs_weight_gradient = options[-1][:2]
    return 2 * gradient_shape.numel() * weight_shape[1:].numel() * (needs_input_gradient + needs_weight_gradient)
