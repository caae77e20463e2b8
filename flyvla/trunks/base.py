"""A functional forward pass over the stock transformers modules, shared by training, inference and export."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flyvla.errors import require
from flyvla.runtime.preprocessor import ChatTemplate
from flyvla.trunks.attention import LayerState, Rotary, build_attention_bias, self_attention
from flyvla.trunks.config import LoraConfig
from flyvla.trunks.gated_delta import linear_attention

# `use_merged_lora` copies the adapted weights only up to this count. Above it, the memory outweighs the speedup.
MAX_COPIED_WEIGHT_COUNT = 1 << 28


@dataclass(frozen=True)
class ImageInputConfig:
    """The image size in pixels, and the per-channel normalization. The field names are stored in policies."""

    width: int
    height: int
    mean: list[float]
    std: list[float]

    def compute_token_grid(self, cell_size: int) -> tuple[int, int]:
        """Return the row and column counts of image tokens, if a token covers `cell_size` by `cell_size` pixels."""
        require(
            self.width % cell_size == self.height % cell_size == 0,
            f"observation.image_size is [{self.width}, {self.height}], expected multiples of {cell_size}.",
        )
        return self.height // cell_size, self.width // cell_size


@dataclass(frozen=True)
class DecoderInput:
    """A batch of token sequences for the decoder. Padding may only precede or follow a sequence."""

    # Level 0 is the input. Qwen3-VL's DeepStack adds level i to the output of layer i - 1.
    embeddings: Float[Tensor, "batch levels tokens width"]
    positions: Int[Tensor, "batch tokens 3"]
    mask: Bool[Tensor, "batch tokens"]

    @staticmethod
    def from_text(
        embeddings: Float[Tensor, "batch tokens width"], start_position: Int[Tensor, " batch"]
    ) -> "DecoderInput":
        """Return `embeddings` as text tokens, with consecutive position ids from `start_position`."""
        batch_size, token_count, _ = embeddings.shape
        offsets = torch.arange(token_count, device=embeddings.device)[:, None].expand(-1, 3)
        return DecoderInput(
            embeddings=embeddings[:, None],
            positions=start_position[:, None, None] + offsets,
            mask=start_position.new_ones(batch_size, token_count, dtype=torch.bool),
        )

    def __getitem__(self, tokens: slice) -> "DecoderInput":
        return DecoderInput(
            embeddings=self.embeddings[:, :, tokens], positions=self.positions[:, tokens], mask=self.mask[:, tokens]
        )

    def select_rows(self, indices: Int[Tensor, " rows"]) -> "DecoderInput":
        """Return the batch rows at `indices`."""
        return DecoderInput(
            embeddings=self.embeddings.index_select(0, indices),
            positions=self.positions.index_select(0, indices),
            mask=self.mask.index_select(0, indices),
        )

    def append_text(self, embeddings: Float[Tensor, "batch suffix width"]) -> "DecoderInput":
        """Return these sequences followed by `embeddings` as text tokens."""
        suffix = DecoderInput.from_text(embeddings, self.next_position)
        return DecoderInput(
            embeddings=torch.cat([self.embeddings, pad_levels(embeddings, self.embeddings.shape[1])], dim=2),
            positions=torch.cat([self.positions, suffix.positions], dim=1),
            mask=torch.cat([self.mask, suffix.mask], dim=1),
        )

    @property
    def next_position(self) -> Int[Tensor, " batch"]:
        """The position id of the next token. After an image, it differs from the token count."""
        return self.positions.amax(dim=(1, 2)) + 1


@dataclass(frozen=True)
class KvCache:
    """The state of each layer after a prefix. It is immutable, so it can be shared and backpropagated through."""

    layers: list[LayerState]
    mask: Bool[Tensor, "batch tokens"]

    def select_rows(self, indices: Int[Tensor, " rows"]) -> "KvCache":
        """Return the batch rows at `indices`. The gradients of a repeated row accumulate in the original."""
        layers = [(first.index_select(0, indices), second.index_select(0, indices)) for first, second in self.layers]
        return KvCache(layers=layers, mask=self.mask[indices])


class Trunk(nn.Module, ABC):
    """The vision tower and the decoder of the transformers `model`, for images that match `image_config`."""

    template: ChatTemplate
    pixel_scale: Tensor
    pixel_shift: Tensor
    rotary_axes: Tensor
    checkpointing = False  # whether each decoder layer's activations are recomputed in the backward pass

    def __init__(self, model: Any, image_config: ImageInputConfig) -> None:
        super().__init__()
        self.model = model
        self.image_input_config = image_config
        self.width: int = self.decoder.config.hidden_size
        mean = torch.tensor(image_config.mean)
        std = torch.tensor(image_config.std)
        self.register_buffer("pixel_scale", 1 / (255 * std), persistent=False)
        self.register_buffer("pixel_shift", -mean / std, persistent=False)
        self.register_buffer("rotary_axes", _compute_rotary_axes(self.decoder.rotary_emb), persistent=False)

    @property
    @abstractmethod
    def decoder(self) -> Any:
        """The transformers text model."""

    @abstractmethod
    def _encode(self, pixels: Float[Tensor, "batch height width 3"]) -> Tensor:
        """Run the vision tower on the normalized `pixels`."""

    def get_image_processor_config(self) -> dict[str, Any]:
        """Return the settings with which a transformers image processor matches this trunk, without resizing."""
        return {
            "image_mean": self.image_input_config.mean,
            "image_std": self.image_input_config.std,
            "do_resize": False,
        }

    def encode_images(
        self, images: UInt8[Tensor, "batch height width 3"]
    ) -> Float[Tensor, "batch levels tokens width"]:
        """Normalize `images`, and return their token embeddings at each DeepStack level."""
        return self._encode(images.float() * self.pixel_scale + self.pixel_shift)

    def embed(self, ids: Int[Tensor, "batch tokens"]) -> Float[Tensor, "batch tokens width"]:
        """Return the input embeddings of the token `ids`."""
        return self.decoder.embed_tokens(ids)

    def compute_logits(self, hidden: Float[Tensor, "*tokens width"]) -> Float[Tensor, "*tokens vocabulary"]:
        """Apply the output layer to the decoder's `hidden` states."""
        return self.model.lm_head(hidden)

    def forward(
        self, inputs: DecoderInput, cache: KvCache | None = None
    ) -> tuple[Float[Tensor, "batch tokens width"], KvCache]:
        """Run the decoder on `inputs`, which follow `cache`. Return the final hidden states and the extended cache."""
        mask = torch.cat([cache.mask, inputs.mask], dim=1) if cache else inputs.mask
        indices = torch.arange(mask.shape[1], device=mask.device)
        bias = build_attention_bias((indices <= indices[-inputs.mask.shape[1] :, None]) & mask[:, None, None])
        rotary = self._compute_rotary(inputs.positions)

        hidden, *deepstack = inputs.embeddings.unbind(1)
        layers = []
        for index, layer in enumerate(self.decoder.layers):
            past = cache.layers[index] if cache else None
            hidden, present = self.run_layer(layer, hidden, inputs.mask, rotary, bias, past)
            layers.append(present)
            if index < len(deepstack):
                hidden = hidden + deepstack[index]
        return self.decoder.norm(hidden), KvCache(layers=layers, mask=mask)

    def run_layer(self, layer: Any, *inputs: Any) -> tuple[Tensor, LayerState]:
        """Run the decoder `layer` on `inputs`, with activation checkpointing if it is enabled."""
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(_run_layer, layer, *inputs, use_reentrant=False)
        return _run_layer(layer, *inputs)

    def get_language_parameters(self) -> list[nn.Parameter]:
        """Return the trainable parameters of the decoder and the output layer."""
        parameters = dict.fromkeys([*self.decoder.parameters(), *self.model.lm_head.parameters()])
        return [parameter for parameter in parameters if parameter.requires_grad]

    def add_lora(self, lora: LoraConfig) -> None:
        """Add the adapters that `lora` describes to every linear layer of the decoder, and freeze all other weights."""
        import peft

        self.requires_grad_(False)
        targets = {
            name.rpartition(".")[2] for name, module in self.decoder.named_modules() if isinstance(module, nn.Linear)
        }
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=sorted(targets))
        peft.inject_adapter_in_model(config, self.decoder)

    def merge_lora(self) -> None:
        """Merge any LoRA adapters into the weights. The trunk can then be used only for inference."""
        for name, module in self._get_lora_modules().items():
            module.merge()
            self.decoder.set_submodule(name, module.get_base_layer())

    @contextmanager
    def use_merged_lora(self) -> Iterator[None]:
        """Run a small trunk on merged copies of its LoRA layers, which need one operator call instead of five.

        Merging in place and unmerging would leave rounding errors in the frozen weights.
        """
        lora_modules = self._get_lora_modules()
        try:
            if sum(module.weight.numel() for module in lora_modules.values()) <= MAX_COPIED_WEIGHT_COUNT:
                for name, module in lora_modules.items():
                    self.decoder.set_submodule(name, copy.deepcopy(module))
                self.merge_lora()
            yield
        finally:
            for name, module in lora_modules.items():
                self.decoder.set_submodule(name, module)

    def _get_lora_modules(self) -> dict[str, Any]:
        # peft is slow to import, and no adapter exists unless it has been imported.
        if "peft" not in sys.modules:
            return {}
        from peft.tuners.lora import LoraLayer

        return {name: module for name, module in self.decoder.named_modules() if isinstance(module, LoraLayer)}

    def _compute_rotary(self, positions: Int[Tensor, "batch tokens 3"]) -> Rotary:
        rotary_embedding = self.decoder.rotary_emb
        angles = positions.index_select(-1, self.rotary_axes).float() * rotary_embedding.inv_freq.float()
        angles = torch.cat([angles, angles], dim=-1)[:, None]
        return angles.cos() * rotary_embedding.attention_scaling, angles.sin() * rotary_embedding.attention_scaling


def pad_levels(
    embeddings: Float[Tensor, "batch tokens width"], level_count: int
) -> Float[Tensor, "batch levels tokens width"]:
    """Pad `embeddings` with zeros to `level_count` DeepStack levels, since only image tokens have further levels."""
    return nn.functional.pad(embeddings[:, None], (0, 0, 0, 0, 0, level_count - 1))


def _run_layer(
    layer: Any, hidden: Tensor, mask: Tensor, rotary: Rotary, bias: Tensor, past: LayerState | None
) -> tuple[Tensor, LayerState]:
    normalized = layer.input_layernorm(hidden)
    if layer.mlp.config.model_type.startswith("qwen3_5") and layer.block_type == "linear_attention":
        attention_output, present = linear_attention(layer.linear_attn, normalized, mask=mask, past=past)
    else:
        attention_output, present = self_attention(layer.self_attn, normalized, rotary=rotary, bias=bias, past=past)
    hidden = hidden + attention_output
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden)), present


def _compute_rotary_axes(rotary: Any) -> Int[Tensor, " frequencies"]:
    """Return the position axis (time, row or column) of each frequency of `rotary`. Qwen's M-RoPE interleaves them."""
    axes = torch.zeros(len(rotary.inv_freq), dtype=torch.long)
    if rotary.config.model_type.startswith(("qwen3_vl", "qwen3_5")):
        for axis, frequency_count in enumerate(rotary.mrope_section[1:], start=1):
            axes[axis : 3 * frequency_count : 3] = axis
    return axes
