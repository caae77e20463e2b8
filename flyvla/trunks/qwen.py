"""The Qwen3-VL and Qwen3.5 trunks, which have the same vision tower."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import vision_utils

from flyvla.runtime.preprocessor import ChatTemplate
from flyvla.trunks.attention import Rotary, apply_rotary_embedding
from flyvla.trunks.base import ImageInputConfig, Trunk


class Qwen3VlTrunk(Trunk):
    """Qwen3-VL, with DeepStack. Subclasses override the attributes that define the chat template."""

    prompt_prefix = "<|im_start|>user\n"
    image_prefix = "<|vision_start|>"
    image_suffix = "<|vision_end|>"
    prompt_suffix = "<|im_end|>\n<|im_start|>assistant\n"
    answer_prefix = ""
    turn_separator = "\n" + prompt_prefix
    generation_prefix = ""
    box_scale = 1000  # the relative coordinates of its grounding pretraining

    interpolation_indices: Tensor
    interpolation_weights: Tensor
    patch_cos: Tensor
    patch_sin: Tensor

    def __init__(self, model: Any, image_config: ImageInputConfig) -> None:
        super().__init__(model, image_config)
        tower = model.model.visual
        merge_size = tower.spatial_merge_size
        row_count, column_count = image_config.compute_token_grid(tower.patch_size * merge_size)
        self.template = ChatTemplate(
            opening=self.prompt_prefix,
            lead="",
            image_opening=self.image_prefix,
            image_closing=self.image_suffix,
            closing=self.prompt_suffix,
            rows=row_count,
            columns=column_count,
            spatial_positions=True,
            answer_opening=self.answer_prefix,
            next_turn=self.turn_separator,
            generation_prefix=self.generation_prefix,
            box_scale=self.box_scale,
        )

        # All images have the same size, so the tables that depend only on the patch grid are precomputed.
        grid = torch.tensor([[1, row_count * merge_size, column_count * merge_size]])
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=merge_size,
        )
        cos, sin = tower.rotary_emb(weights, vision_utils.get_vision_position_ids(grid, merge_size))
        self.register_buffer("interpolation_indices", indices, persistent=False)
        self.register_buffer("interpolation_weights", weights, persistent=False)
        self.register_buffer("patch_cos", cos, persistent=False)
        self.register_buffer("patch_sin", sin, persistent=False)

    @property
    def decoder(self) -> Any:
        """The transformers text model."""
        return self.model.model.language_model

    def get_image_processor_config(self) -> dict[str, Any]:
        """Return the settings with which Qwen's image processor reproduces this trunk's preprocessing."""
        vision_config = self.model.config.vision_config
        return super().get_image_processor_config() | {
            "image_processor_type": "Qwen2VLImageProcessor",
            "merge_size": vision_config.spatial_merge_size,
            "patch_size": vision_config.patch_size,
            "temporal_patch_size": vision_config.temporal_patch_size,
        }

    def _encode(self, pixels: Float[Tensor, "batch height width 3"]) -> Tensor:
        tower = self.model.model.visual
        merge_size = tower.spatial_merge_size
        patch_size = tower.patch_size
        batch_size = pixels.shape[0]
        # The patches that merge into one token are adjacent in the sequence.
        patches = pixels.reshape(
            batch_size, self.template.rows, merge_size, patch_size, self.template.columns, merge_size, patch_size * 3
        ).permute(0, 1, 4, 2, 5, 3, 6)
        # An image is repeated along the time axis, so the 3D convolution is a matmul with weights summed over time.
        projection = tower.patch_embed.proj
        weight = projection.weight.sum(2).permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(patches.reshape(batch_size, -1, weight.shape[1]), weight, projection.bias)
        hidden = hidden + (tower.pos_embed(self.interpolation_indices) * self.interpolation_weights[..., None]).sum(1)

        mergers = self._get_deepstack_mergers()
        deepstack = []
        for index, block in enumerate(tower.blocks):
            hidden = hidden + _run_vision_attention(block.attn, block.norm1(hidden), (self.patch_cos, self.patch_sin))
            hidden = hidden + block.mlp(block.norm2(hidden))
            if index in mergers:
                deepstack.append(mergers[index](hidden))
        levels = [tower.merger(hidden), *deepstack]
        return torch.stack([level.view(batch_size, -1, self.width) for level in levels], dim=1)

    def _get_deepstack_mergers(self) -> dict[int, nn.Module]:
        """Return the DeepStack mergers, by the index of the vision block whose output they read."""
        tower = self.model.model.visual
        return dict(zip(tower.deepstack_visual_indexes, tower.deepstack_merger_list, strict=True))


class Qwen35Trunk(Qwen3VlTrunk):
    """Qwen3.5, with linear attention in most decoder layers and without DeepStack."""

    generation_prefix = "<think>\n\n</think>\n\n"

    def _get_deepstack_mergers(self) -> dict[int, nn.Module]:
        return {}


def _run_vision_attention(module: Any, hidden: Float[Tensor, "batch patches width"], rotary: Rotary) -> Tensor:
    query, key, value = module.qkv(hidden).unflatten(-1, (3, module.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    output = F.scaled_dot_product_attention(
        apply_rotary_embedding(query, rotary), apply_rotary_embedding(key, rotary), value
    )
    return module.proj(output.transpose(1, 2).flatten(2))
