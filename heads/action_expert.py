"""The action expert: a transformer over a state token and action tokens, which attends to the trunk."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from flyvla.head import Context, HeadShape
from flyvla.trunks.attention import build_attention_bias, cross_attention

TIME_FREQUENCIES = 8


@dataclass(frozen=True)
class ExpertConditioning:
    """The inputs that are the same for all flow steps of one chunk."""

    state: Float[Tensor, "batch 1 width"]
    summary: Float[Tensor, "batch 1 width"]
    hidden: Float[Tensor, "batch tokens context"]
    bias: Float[Tensor, "batch 1 1 tokens"]


class ActionExpert(nn.Module):
    """Predicts velocities of `channels` channels for `shape`, with `depth` layers of `width` and `heads`."""

    def __init__(self, shape: HeadShape, channels: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.context_norm = nn.LayerNorm(shape.width)
        self.state_in = nn.Linear(shape.state_size, width)
        self.motion_in = nn.Linear(shape.width, width)
        self.action_in = nn.Linear(channels + 2 * TIME_FREQUENCIES, width)
        self.waypoint_embedding = nn.Embedding(shape.horizon, width)
        self.layers = nn.ModuleList(ExpertLayer(width, shape.width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.action_out = nn.Linear(width, channels)
        nn.init.normal_(self.waypoint_embedding.weight, std=0.3)
        # The initial prediction then ignores the noise, which a one-step policy has to learn anyway.
        nn.init.zeros_(self.action_in.weight)
        nn.init.zeros_(self.action_out.weight)

    def build_conditioning(self, context: Context) -> ExpertConditioning:
        """Project `context` once for all flow steps."""
        state = self.state_in(context.state)[:, None]
        return ExpertConditioning(
            state=state,
            summary=state + self.motion_in(self.context_norm(context.queries)),
            hidden=self.context_norm(context.hidden),
            bias=build_attention_bias(context.mask)[:, None, None],
        )

    def forward(
        self,
        actions: Float[Tensor, "batch horizon channels"],
        tau: Float[Tensor, "batch horizon"],
        conditioning: ExpertConditioning,
    ) -> Float[Tensor, "batch horizon channels"]:
        """Return the velocity of `actions` at flow time `tau`, given `conditioning` (equation 4)."""
        angles = tau[..., None] * torch.arange(1, TIME_FREQUENCIES + 1, device=tau.device) * (math.pi / 2)
        tokens = self.action_in(torch.cat([actions, angles.sin(), angles.cos()], dim=-1))
        tokens = torch.cat([conditioning.state, tokens + self.waypoint_embedding.weight + conditioning.summary], dim=1)
        for layer in self.layers:
            tokens = layer(tokens, conditioning)
        # At tau = 1 the velocity is the source minus the action, so the layers need not propagate the source.
        return actions - self.action_out(self.norm(tokens[:, 1:]))

    def apply_euler_step(
        self, actions: Tensor, tau: Tensor, conditioning: ExpertConditioning, step_size: Tensor
    ) -> Tensor:
        """Move `actions` from flow time `tau` by `step_size`, given `conditioning` (equation 5)."""
        return actions - self(actions, tau, conditioning) * step_size


class ExpertLayer(nn.Module):
    """Cross-attention to states of `context_width`, self-attention and an MLP, of `width` and with `heads`."""

    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.self_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.self_out = nn.Linear(width, width)
        self.query_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.context_in = nn.Linear(context_width, 2 * width)
        self.cross_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, conditioning: ExpertConditioning) -> Tensor:
        """Return `tokens` after attending to `conditioning.hidden` and to each other."""
        width = tokens.shape[-1]
        attended = cross_attention(
            self.query_in(tokens),
            conditioning.hidden,
            key_weight=self.context_in.weight[:width],
            value_weight=self.context_in.weight[width:],
            head_count=self.heads,
            bias=conditioning.bias,
        )
        tokens = tokens + self.cross_out(attended + self.context_in.bias[width:])
        query, key, value = self.self_in(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        tokens = tokens + self.self_out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)
