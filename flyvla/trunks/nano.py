"""The Qwen3-VL architecture at a size that trains from scratch on a CPU."""

import math
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import Qwen3VLConfig

from flyvla.runtime.preprocessor import SURROGATE_PATTERN
from flyvla.trunks.base import ImageInputConfig
from flyvla.trunks.config import NanoConfig
from flyvla.trunks.qwen import Qwen3VlTrunk
from flyvla.vqa import PERCENT_SCALE


class NanoTrunk(Qwen3VlTrunk):
    """A small Qwen3-VL. Its chat template is minimal: none is pretrained, and every token adds latency to a step."""

    prompt_prefix = "<|im_start|>"
    image_prefix = ""
    image_suffix = ""
    prompt_suffix = ""
    answer_prefix = "<|endoftext|>"
    turn_separator = prompt_prefix
    box_scale = PERCENT_SCALE


def train_tokenizer(texts: Iterable[str], vocab_size: int, special_tokens: Iterable[str] = ()) -> Tokenizer:
    """Train a BPE tokenizer of at most `vocab_size` tokens on `texts`, with the additional `special_tokens`.

    It is byte-level, so that it can encode words that are not in `texts`.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", *special_tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # The trainer rejects surrogates. The preprocessor reports such text later, with its source.
    texts = (SURROGATE_PATTERN.sub(" ", text) for text in texts)
    # Digits are not merged, so that close numbers share a token prefix.
    tokenizer.train_from_iterator((re.sub(r"\d", " ", text) for text in texts), trainer)
    return tokenizer


def build_model_config(nano: NanoConfig, vocab_size: int, image_config: ImageInputConfig) -> Any:
    """Return the transformers config with the dimensions of `nano`, for `vocab_size` tokens and `image_config`."""
    head_count = nano.width // nano.head_size
    frequency_count = nano.head_size // 2
    spatial_frequency_count = frequency_count // 3
    text_config = {
        "vocab_size": vocab_size,
        "hidden_size": nano.width,
        "intermediate_size": 2 * nano.width,
        "num_hidden_layers": nano.depth,
        "num_attention_heads": head_count,
        "num_key_value_heads": head_count,
        "head_dim": nano.head_size,
        "initializer_range": nano.init_scale,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1000.0,
            "mrope_section": [
                frequency_count - 2 * spatial_frequency_count,
                spatial_frequency_count,
                spatial_frequency_count,
            ],
        },
    }
    vision_config = {
        "hidden_size": nano.vision_width,
        "intermediate_size": 2 * nano.vision_width,
        "out_hidden_size": nano.width,
        "depth": nano.vision_depth,
        "num_heads": nano.vision_width // nano.head_size,
        "patch_size": nano.patch,
        "temporal_patch_size": 1,
        "spatial_merge_size": 2,
        "num_position_embeddings": math.ceil(max(image_config.width, image_config.height) / nano.patch) ** 2,
        "deepstack_visual_indexes": [],
        "initializer_range": nano.init_scale,
    }
    return Qwen3VLConfig(text_config=text_config, vision_config=vision_config, tie_word_embeddings=True)
