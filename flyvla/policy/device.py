"""Device and precision selection."""

import ctypes
import platform
from typing import Any

import torch

from flyvla.errors import require

# Parameters of mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def select_device(accelerator: str = "auto") -> str:
    """Return `accelerator` if it is available, or for "auto" the first available of cuda, mps and cpu."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if accelerator == "auto":
        return next(name for name in is_available if is_available[name])
    require(
        is_available[accelerator],
        f"machine.accelerator is {accelerator}, but torch finds no such device. Set machine.accelerator=auto.",
    )
    return accelerator


def select_precision(precision: str, device: str) -> Any:
    """Return `precision`, or for "auto" bf16-mixed if `device` supports bf16 natively, and otherwise 32-true.

    fp16 is never selected, because it overflows in Qwen's vision towers.
    """
    if precision != "auto":
        return precision
    return "bf16-mixed" if device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "32-true"


def disable_malloc_trimming() -> None:
    """Make glibc retain freed memory.

    By default it returns activations to the system after each step, and the next step page-faults them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
