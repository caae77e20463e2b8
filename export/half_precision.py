"""Conversion to fp16 or bf16. Only the matmuls of large linear layers and the embedding tables are converted.

They hold nearly all weights and computation. Norms, softmax, rotary angles, residual sums, the recurrent state and the
waypoints stay in fp32.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flyvla.policy.model import Policy

# A layer with fewer input or output features handles precision-sensitive values, such as an action or a decay rate.
MIN_FEATURE_COUNT = 32
# An int8 bundle uses fp16 for the layers that it does not quantize.
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.float16}


class ReducedPrecisionLayer(nn.Module):
    """Base class of the replacements of `layer`. It keeps the fp32 `weight` and `bias`, which a head may read."""

    def __init__(self, layer: nn.Linear | nn.Embedding) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias if isinstance(layer, nn.Linear) else None

    def add_bias(self, product: Tensor) -> Tensor:
        """Convert `product` to fp32, and add the bias if there is one."""
        return product.float() if self.bias is None else product.float() + self.bias


class HalfLinear(ReducedPrecisionLayer):
    """Computes the matmul of `layer` in `dtype`."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self.matrix = nn.Buffer(layer.weight.detach().T.to(dtype).contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the layer to `inputs`, and return fp32."""
        return self.add_bias(inputs.to(self.matrix.dtype) @ self.matrix)


class HalfEmbedding(ReducedPrecisionLayer):
    """The input or output embedding `layer` in `dtype`. Both use one layout, so tied weights are stored once."""

    def __init__(self, layer: nn.Linear | nn.Embedding, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self.table = nn.Buffer(layer.weight.detach().to(dtype))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return logits if `inputs` are hidden states, or embeddings if they are token ids, in fp32."""
        if inputs.is_floating_point():
            return self.add_bias(F.linear(inputs.to(self.table.dtype), self.table))
        return self.add_bias(F.embedding(inputs, self.table))


def find_convertible_layers(policy: Policy, head_name: str) -> dict[str, nn.Linear]:
    """Return the large linear layers of the trunk and of the head `head_name` by their names in `policy`."""
    parents = {"trunk": policy.trunk, f"heads.{head_name}": policy.heads[head_name]}
    return {
        name: module
        for prefix, parent in parents.items()
        for name, module in parent.named_modules(prefix=prefix)
        if type(module) is nn.Linear
        and min(module.weight.shape) >= MIN_FEATURE_COUNT
        and module is not policy.trunk.model.lm_head
    }


def convert_precision(policy: Policy, head_name: str, precision: str, int8_layers: Mapping[str, nn.Module]) -> None:
    """Convert the trunk and the head `head_name` to `precision`, using `int8_layers` where they exist.

    `policy` is modified in place, and is then only usable for tracing.
    """
    dtype = DTYPES[precision]
    trunk = policy.trunk
    for name, layer in find_convertible_layers(policy, head_name).items():
        policy.set_submodule(name, int8_layers.get(name) or HalfLinear(layer, dtype))
    trunk.decoder.embed_tokens = HalfEmbedding(trunk.decoder.embed_tokens, dtype)
    trunk.model.lm_head = HalfEmbedding(trunk.model.lm_head, dtype)
