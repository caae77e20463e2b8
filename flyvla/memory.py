"""Motion-Adaptive Memory (OpenFlyV2 section 4.3): encodes each finished event as a few tokens."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from flyvla.runtime.events import ACTION_SIZE, EventConfig
from flyvla.trunks.attention import cross_attention

MOTION_WIDTH = 32
HEAD_SIZE = 32


class MotionAdaptiveMemory(nn.Module):
    """Equation 1, for events as `config` segments them, a trunk of `width`, and frames of `cells` tokens.

    `encode` is F_MAM, whose result is constant for an event and can be cached. `assemble` adds E_age.
    """

    def __init__(self, config: EventConfig, width: int, cells: int) -> None:
        super().__init__()
        self.heads = max(1, width // HEAD_SIZE) if width % HEAD_SIZE == 0 else 1
        self.convolutions = nn.ModuleList(
            nn.Conv1d(size, MOTION_WIDTH, 3, padding=1) for size in (ACTION_SIZE + 1, MOTION_WIDTH)
        )
        self.query_in = nn.Linear(MOTION_WIDTH, width)
        self.offsets = nn.Embedding(config.tokens, width)
        self.places = nn.Embedding(2 * cells, width)  # embeds a patch's anchor and its position in that anchor
        self.patch_norm = nn.LayerNorm(width)
        self.key_in = nn.Linear(width, width, bias=False)
        self.value_in = nn.Linear(width, width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )
        self.norm = nn.LayerNorm(width)
        # The oldest event ended at most `count` events of maximum length ago.
        self.age = nn.Embedding(config.count * config.max_length, width)
        self.empty = nn.Embedding(config.tokens, width)
        for table, scale in ((self.offsets, 0.3), (self.places, 0.3), (self.age, 0.02), (self.empty, 0.02)):
            nn.init.normal_(table.weight, std=scale)
        # Small initial outputs, so that they barely disturb a trunk that was trained without these tokens.
        nn.init.constant_(self.norm.weight, 0.1)

    def encode(
        self,
        actions: Float[Tensor, "events steps 4"],
        lengths: Int[Tensor, " events"],
        patches: Float[Tensor, "events patches width"],
    ) -> Float[Tensor, "events tokens width"]:
        """Encode events from their `actions`, padded beyond `lengths`, and the `patches` of both their anchors."""
        queries = self.query_in(self._encode_motion(actions, lengths))[:, None] + self.offsets.weight
        fused = queries + self.attention_out(
            self._attend_to_patches(queries, self.patch_norm(patches) + self.places.weight)
        )
        return self.norm(fused + self.mlp(fused))

    def assemble(
        self, contents: Float[Tensor, "batch slots tokens width"], ages: Int[Tensor, "batch slots"]
    ) -> Float[Tensor, "batch memory width"]:
        """Add the embeddings of `ages` to the encoded events `contents`. A slot with a negative age is empty."""
        aged = contents + self.age(ages.clamp(min=0))[:, :, None]
        return torch.where(ages[..., None, None] >= 0, aged, self.empty.weight).flatten(1, 2)

    def _encode_motion(self, actions: Tensor, lengths: Tensor) -> Float[Tensor, "events motion"]:
        """Apply the temporal convolution and masked mean pooling."""
        steps = torch.arange(1, actions.shape[1] + 1, device=actions.device)
        valid = (steps <= lengths[:, None])[:, None].float()
        # Mean pooling discards the event's length, so each action also carries its time index.
        hidden = torch.cat([actions.mT, valid * steps / actions.shape[1]], dim=1)
        for convolution in self.convolutions:
            hidden = F.silu(convolution(hidden * valid))
        return (hidden * valid).sum(-1) / lengths[:, None]

    def _attend_to_patches(self, queries: Tensor, patches: Tensor) -> Float[Tensor, "events tokens width"]:
        attended = cross_attention(
            queries, patches, key_weight=self.key_in.weight, value_weight=self.value_in.weight, head_count=self.heads
        )
        return attended + self.value_in.bias
