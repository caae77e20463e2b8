"""Qwen3.5's gated delta rule with an explicit state, using only operators that ONNX and TensorRT support."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional as F

from flyvla.trunks.attention import LayerState

CHUNK_SIZE = 32


def linear_attention(
    module: Any,
    hidden: Float[Tensor, "batch tokens width"],
    mask: Bool[Tensor, "batch tokens"],
    past: LayerState | None,
) -> tuple[Tensor, LayerState]:
    """Run the transformers Gated DeltaNet `module` on `hidden`, and return its output and its new state.

    `mask` is false for padding. `past` holds the last inputs of the convolution and the recurrent state.
    """
    batch_size, token_count, _ = hidden.shape
    head_count = module.num_v_heads
    # A zero input does not update the state, so left padding leaves it at zero.
    hidden = hidden * mask[..., None]
    inputs = module.in_proj_qkv(hidden)
    if past is None:
        conv_state = inputs.new_zeros(batch_size, module.conv_kernel_size - 1, module.conv_dim)
        state = hidden.new_zeros(batch_size, head_count, module.head_k_dim, module.head_v_dim, dtype=torch.float32)
    else:
        conv_state, state = past
    inputs = torch.cat([conv_state, inputs], dim=1)
    beta_logits = module.in_proj_b(hidden)
    decay_logits = module.in_proj_a(hidden)

    apply_rule = _apply_fused_rule if should_use_fused_kernel(hidden) else _apply_exportable_rule
    with torch.autocast(hidden.device.type, enabled=False):
        convolved = _convolve_depthwise(inputs, module.conv1d.weight[:, 0].float())
        query, key, value = F.silu(convolved).split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
        output, state = apply_rule(
            query=query.unflatten(-1, (module.num_k_heads, -1)),
            key=key.unflatten(-1, (module.num_k_heads, -1)),
            value=value.unflatten(-1, (head_count, -1)),
            beta=beta_logits.float().sigmoid(),
            log_decay=-module.A_log.float().exp() * F.softplus(decay_logits.float() + module.dt_bias),
            state=state,
        )
    gated = module.norm(output.to(inputs.dtype), module.in_proj_z(hidden).unflatten(-1, (head_count, -1)))
    return module.out_proj(gated.flatten(2)), (inputs[:, token_count:], state)


def should_use_fused_kernel(hidden: Tensor) -> bool:
    """Return whether the fused kernel applies to `hidden`. It needs bf16 and several tokens, and cannot be exported."""
    return hidden.is_cuda and torch.is_autocast_enabled("cuda") and hidden.shape[1] > 1


def apply_delta_rule(
    query: Float[Tensor, "batch heads tokens key"],
    key: Float[Tensor, "batch heads tokens key"],
    value: Float[Tensor, "batch heads tokens value"],
    beta: Float[Tensor, "batch heads tokens 1"],
    log_decay: Float[Tensor, "batch heads tokens 1"],
    state: Float[Tensor, "batch heads key value"],
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final state of the gated delta rule, computed in chunks.

    Each token scales `state` by the exponential of `log_decay`, moves `key @ state` toward `value` by the fraction
    `beta`, and outputs `query @ state`.
    """
    token_count = query.shape[2]
    if token_count == 1:
        state = state * log_decay.exp()
        state = state + key.mT * (beta * (value - key @ state))
        return query @ state, state
    query, key, value, beta, log_decay = (
        F.pad(tensor, (0, 0, 0, -token_count % CHUNK_SIZE)).unflatten(2, (-1, CHUNK_SIZE))
        for tensor in (query, key, value, beta, log_decay)
    )
    causal = torch.ones(CHUNK_SIZE, CHUNK_SIZE, device=query.device).tril()
    # A triangular matmul replaces cumsum, which TensorRT has computed incorrectly.
    cumulative_log_decay = causal @ log_decay
    pairwise_decay = ((cumulative_log_decay - cumulative_log_decay.mT) * causal).exp() * causal
    decay_from_start = cumulative_log_decay.exp()
    decay_to_end = (cumulative_log_decay[..., -1:, :] - cumulative_log_decay).exp()
    total_decay = cumulative_log_decay[..., -1:, :].exp()

    inverse = _invert_unit_lower_triangular((key * beta) @ key.mT * pairwise_decay)
    # The tensors are unbound once, because the gradient of each indexed chunk would have the size of the whole tensor.
    value_updates = (inverse @ (value * beta)).unbind(2)
    key_updates = (inverse @ (key * beta * decay_from_start)).unbind(2)
    decayed_queries = (query * decay_from_start).unbind(2)
    scores = (query @ key.mT * pairwise_decay).unbind(2)
    decayed_keys = (key * decay_to_end).unbind(2)
    outputs = []
    for index, chunk_decay in enumerate(total_decay.unbind(2)):
        delta = value_updates[index] - key_updates[index] @ state
        outputs.append(decayed_queries[index] @ state + scores[index] @ delta)
        state = state * chunk_decay + decayed_keys[index].mT @ delta
    return torch.cat(outputs, dim=2)[:, :, :token_count], state


def _apply_fused_rule(
    query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Call the transformers function, which uses the kernel of flash-linear-attention if that is installed."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    return torch_chunk_gated_delta_rule(
        query.bfloat16(),
        key.bfloat16(),
        value.bfloat16(),
        g=log_decay,
        beta=beta.bfloat16(),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )


def _apply_exportable_rule(
    query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Call `apply_delta_rule` with the [batch, tokens, heads, ...] layout of `_apply_fused_rule`."""
    head_count = value.shape[2]
    output, state = apply_delta_rule(
        query=_normalize_and_repeat_heads(query, head_count, norm=query.shape[-1] ** -0.5),
        key=_normalize_and_repeat_heads(key, head_count),
        value=value.transpose(1, 2),
        beta=beta.mT[..., None],
        log_decay=log_decay.mT[..., None],
        state=state,
    )
    return output.transpose(1, 2), state


def _convolve_depthwise(
    inputs: Float[Tensor, "batch tokens channels"], weight: Float[Tensor, "channels kernel"]
) -> Tensor:
    """Convolve each channel of `inputs` with its row of `weight`, without padding."""
    channel_count, kernel_size = weight.shape
    if inputs.is_cpu and not torch.compiler.is_exporting():
        # conv2d on a channels-last image of width 1. With gradients, conv1d takes six times as long.
        image = inputs.float()[:, :, None].permute(0, 3, 1, 2)
        return F.conv2d(image, weight[:, None, :, None], groups=channel_count).squeeze(3).mT
    output_length = inputs.shape[1] - kernel_size + 1
    output = inputs[:, :output_length] * weight[:, 0]
    for offset in range(1, kernel_size):
        output = torch.addcmul(output, inputs[:, offset : offset + output_length], weight[:, offset])
    return output


def _invert_unit_lower_triangular(matrix: Float[Tensor, "... chunk chunk"]) -> Tensor:
    """Invert the identity plus the strictly lower triangle of `matrix`, by blocks that double in size.

    The Neumann series by repeated squaring is shorter, but overflows on nearly equal keys, as in a uniform sky.
    """
    indices = torch.arange(CHUNK_SIZE, device=matrix.device)
    levels = torch.arange(CHUNK_SIZE.bit_length() - 1, device=matrix.device)
    block_indices = (indices // 2 ** levels[:, None])[:, None]
    lower_left_masks = ((block_indices.mT == block_indices + 1) & (block_indices % 2 == 0)).float()
    inverse = torch.eye(CHUNK_SIZE, device=matrix.device) - matrix * lower_left_masks[0]
    for level in range(1, len(levels)):
        inverse = inverse - inverse @ (matrix * lower_left_masks[level]) @ inverse
    return inverse


def _normalize_and_repeat_heads(
    states: Float[Tensor, "batch tokens heads size"], head_count: int, norm: float = 1.0
) -> Float[Tensor, "batch repeated_heads tokens size"]:
    """Scale each vector of `states` to the L2 norm `norm`, and repeat the heads until there are `head_count`."""
    states = (states * (norm * torch.rsqrt(states.square().sum(-1, keepdim=True) + 1e-6))).transpose(1, 2)
    return states[:, :, None].expand(-1, -1, head_count // states.shape[1], -1, -1).flatten(1, 2)
