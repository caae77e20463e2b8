"""The SmolVLM2 trunk."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from flyvla.errors import require
from flyvla.runtime.preprocessor import ChatTemplate
from flyvla.trunks.base import ImageInputConfig, Trunk


class SmolVlmTrunk(Trunk):
    """SmolVLM2, with each image encoded as a single tile."""

    patch_positions: Tensor

    def __init__(self, model: Any, image_config: ImageInputConfig) -> None:
        super().__init__(model, image_config)
        embeddings = model.model.vision_model.embeddings
        row_count, column_count = image_config.compute_token_grid(embeddings.patch_size * model.config.scale_factor)
        require(
            row_count == column_count,
            f"observation.image_size is [{image_config.width}, {image_config.height}], expected a square for SmolVLM.",
        )
        self.template = ChatTemplate(
            opening="<|im_start|>User:",
            lead=" ",
            image_opening="<fake_token_around_image><global-img>",
            image_closing="<fake_token_around_image>",
            closing="<end_of_utterance>\nAssistant:",
            rows=row_count,
            columns=column_count,
            spatial_positions=False,
            answer_end="<end_of_utterance>",
            next_turn="\nUser:",
        )
        # A patch uses the position embedding of the bucket that it starts in, with the rounding of the stock model.
        bucket_count = embeddings.num_patches_per_side
        patches_per_side = image_config.width // embeddings.patch_size
        patch_offsets = torch.arange(patches_per_side) * (1.0 / torch.tensor(patches_per_side))
        buckets = torch.bucketize(patch_offsets, torch.arange(1 / bucket_count, 1.0, 1 / bucket_count), right=True)
        self.register_buffer("patch_positions", (buckets[:, None] * bucket_count + buckets).flatten(), persistent=False)

    @property
    def decoder(self) -> Any:
        """The transformers text model."""
        return self.model.model.text_model

    def get_image_processor_config(self) -> dict[str, Any]:
        """Return the settings with which SmolVLM's image processor matches this trunk."""
        return super().get_image_processor_config() | {
            "image_processor_type": "SmolVLMImageProcessor",
            "do_image_splitting": False,
            "max_image_size": {"longest_edge": self.image_input_config.width},
        }

    def _encode(self, pixels: Float[Tensor, "batch height width 3"]) -> Tensor:
        tower = self.model.model.vision_model
        hidden = tower.embeddings.patch_embedding(pixels.permute(0, 3, 1, 2)).flatten(2).mT
        hidden = (hidden + tower.embeddings.position_embedding(self.patch_positions)).contiguous()
        for layer in tower.encoder.layers:
            hidden = layer(hidden, None)
        return self.model.model.connector(tower.post_layernorm(hidden))[:, None]
