"""A faster CPU matmul for linear layers at the small batch sizes of decoding."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

MAX_ROW_COUNT = 128
MIN_WEIGHT_COUNT = 1 << 16


class SmallBatchLinearMode(TorchFunctionMode):
    """Computes `F.linear` as `(weight @ inputs.T).T`. On the CPU, torch's order takes up to three times as long."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3:
            inputs, weight, bias = args
            rows = inputs.flatten(0, -2) if inputs.ndim > 1 else inputs[None]
            if len(rows) <= MAX_ROW_COUNT and weight.numel() >= MIN_WEIGHT_COUNT:
                product = (weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
                return product if bias is None else product + bias
        return function(*args, **kwargs or {})


def select_linear_mode(hidden: Tensor) -> AbstractContextManager[Any]:
    """Return a `SmallBatchLinearMode` if `hidden` is on the CPU and wide, and otherwise a null context.

    The mode intercepts every operator, which costs a narrow trunk more than it saves.
    """
    return SmallBatchLinearMode() if hidden.is_cpu and hidden.shape[-1] ** 2 >= MIN_WEIGHT_COUNT else nullcontext()
