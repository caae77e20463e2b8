"""Softmax attention over the stock projections of Llama, Qwen3-VL and Qwen3.5, with an explicit KV cache."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional as F

Rotary = tuple[Tensor, Tensor]  # cosines and sines, each [..., tokens, rotated channels]
LayerState = tuple[Tensor, Tensor]  # keys and values, or the convolution state and the recurrent state

# Finite, so that a fully masked row gives no NaN, and within the range of fp16.
MASKED_BIAS = -3e4


def build_attention_bias(mask: Bool[Tensor, "..."]) -> Float[Tensor, "..."]:
    """Return an additive bias that restricts attention to the positions where `mask` is true."""
    return torch.where(mask, 0.0, MASKED_BIAS)


def apply_rotary_embedding(states: Float[Tensor, "batch heads tokens size"], rotary: Rotary) -> Tensor:
    """Rotate the leading channels of `states` by the angles of `rotary`. Any other channels are unchanged."""
    cos, sin = rotary
    rotary_size = cos.shape[-1]
    rotated = states[..., :rotary_size]
    first_half = rotated[..., : rotary_size // 2]
    second_half = rotated[..., rotary_size // 2 :]
    rotated = (rotated * cos + torch.cat([-second_half, first_half], dim=-1) * sin).to(states.dtype)
    return rotated if rotary_size == states.shape[-1] else torch.cat([rotated, states[..., rotary_size:]], dim=-1)


def self_attention(
    module: Any,
    hidden: Float[Tensor, "batch tokens width"],
    rotary: Rotary,
    bias: Float[Tensor, "batch 1 tokens keys"],
    past: LayerState | None,
) -> tuple[Tensor, LayerState]:
    """Run the transformers attention `module` on `hidden`, and return its output and the extended keys and values.

    `rotary` encodes the positions of `hidden`, `bias` is the additive mask, and `past` holds cached keys and values.
    """
    head_size = module.head_dim
    query = module.q_proj(hidden).unflatten(-1, (module.config.num_attention_heads, -1))
    key = module.k_proj(hidden).unflatten(-1, (-1, head_size))
    value = module.v_proj(hidden).unflatten(-1, (-1, head_size))
    gate = None
    if query.shape[-1] > head_size:
        # Qwen3.5 projects an output gate together with each query head.
        query, gate = query.chunk(2, dim=-1)
    if module.config.model_type.startswith("qwen3"):
        query = module.q_norm(query)
        key = module.k_norm(key)
    value = value.transpose(1, 2)
    query = apply_rotary_embedding(query.transpose(1, 2).to(value.dtype), rotary)
    key = apply_rotary_embedding(key.transpose(1, 2).to(value.dtype), rotary)
    if past is not None:
        past_key, past_value = past
        key = torch.cat([past_key, key], dim=2)
        value = torch.cat([past_value, value], dim=2)

    # Query heads that share a key head are concatenated along the token axis, so that no backend repeats the cache.
    group_size = module.num_key_value_groups
    query = query.unflatten(1, (-1, group_size)).flatten(2, 3)
    output = F.scaled_dot_product_attention(query, key, value, bias.repeat(1, 1, group_size, 1), scale=module.scaling)
    output = output.unflatten(2, (group_size, -1)).flatten(1, 2).transpose(1, 2)
    if gate is not None:
        output = output * gate.sigmoid()
    return module.o_proj(output.flatten(2)), (key, value)


def cross_attention(
    queries: Float[Tensor, "batch queries width"],
    context: Float[Tensor, "batch tokens context"],
    key_weight: Float[Tensor, "width context"],
    value_weight: Float[Tensor, "width context"],
    head_count: int,
    bias: Float[Tensor, "batch 1 1 tokens"] | None = None,
) -> Float[Tensor, "batch queries width"]:
    """Attend from `queries` to `context` with `head_count` heads and the additive mask `bias`.

    `key_weight` is applied to the queries and `value_weight` to the pooled context. With few queries, that is cheaper
    than computing keys and values. A key bias would have no effect, and a value bias can be added to the result.
    """
    key_weight = key_weight.unflatten(0, (head_count, -1))
    value_weight = value_weight.unflatten(0, (head_count, -1))
    batch_size, query_count, width = queries.shape
    head_size = width // head_count
    context_width = context.shape[-1]
    projected = queries.reshape(-1, head_count, head_size).transpose(0, 1) * head_size**-0.5 @ key_weight
    scores = projected.transpose(0, 1).reshape(batch_size, query_count * head_count, context_width) @ context.mT
    pooled = (scores if bias is None else scores + bias[:, 0]).softmax(-1) @ context
    output = value_weight @ pooled.view(-1, head_count, context_width).permute(1, 2, 0)
    return output.permute(2, 0, 1).reshape(queries.shape)
