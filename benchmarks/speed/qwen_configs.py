"""Qwen model directories without weights, for `trunk.random_weights`: a config, an image processor and a tokenizer."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from flyvla.actions import ACTIONS
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.datamodules.reasoning.ground_truth import get_rationale_vocabulary
from flyvla.replies import TAGS

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]


def build_qwen3_5_config(
    depth: int = 24, vision_depth: int = 12, vocab_size: int = 248_320, width_divisor: int = 1
) -> dict[str, Any]:
    """Return the config of Qwen3.5-0.8B, with `depth` decoder layers, `vision_depth` blocks and `vocab_size` tokens.

    Its widths and head counts are divided by `width_divisor`.
    """
    linear_head_count = 16 // width_divisor
    text_config = {
        "hidden_size": 1024 // width_divisor,
        "intermediate_size": 3584 // width_divisor,
        "num_hidden_layers": depth,
        "num_attention_heads": max(2, linear_head_count // 2),
        "num_key_value_heads": 2,
        "head_dim": 256,
        "vocab_size": vocab_size,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "mrope_section": [11, 11, 10],
            "partial_rotary_factor": 0.25,
        },
        "linear_num_key_heads": linear_head_count,
        "linear_num_value_heads": linear_head_count,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "full_attention_interval": min(4, depth),
    }
    vision_config = {
        "hidden_size": 768 // width_divisor,
        "depth": vision_depth,
        "num_heads": max(1, 12 // width_divisor),
    }
    return _build_model_config("qwen3_5", text_config, vision_config)


def build_qwen3_vl_config(
    depth: int = 36, vision_depth: int = 24, vocab_size: int = 151_936, width_divisor: int = 1
) -> dict[str, Any]:
    """Return the config of Qwen3-VL-4B, with `depth` decoder layers, `vision_depth` blocks and `vocab_size` tokens.

    Its widths and head counts are divided by `width_divisor`.
    """
    text_config = {
        "hidden_size": 2560 // width_divisor,
        "intermediate_size": 9728 // width_divisor,
        "num_hidden_layers": depth,
        "num_attention_heads": 32 // width_divisor,
        "num_key_value_heads": max(1, 8 // width_divisor),
        "head_dim": 128,
        "vocab_size": vocab_size,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
    }
    vision_config = {
        "hidden_size": 1024 // width_divisor,
        "depth": vision_depth,
        "num_heads": 16 // width_divisor,
        "deepstack_visual_indexes": [index for index in (5, 11, 17) if index < vision_depth] or [0],
    }
    return _build_model_config("qwen3_vl", text_config, vision_config)


CONFIG_BUILDERS = {"qwen3_5": build_qwen3_5_config, "qwen3_vl": build_qwen3_vl_config}


def save_model_files(output_directory: Path, model_config: dict[str, Any]) -> Path:
    """Write `model_config`, an image processor config and a tokenizer to `output_directory`, and return it."""
    tokenizer = _train_tokenizer()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|endoftext|>", eos_token="<|im_end|>"
    ).save_pretrained(output_directory)
    AutoConfig.for_model(
        **model_config,
        vision_start_token_id=tokenizer.token_to_id("<|vision_start|>"),
        vision_end_token_id=tokenizer.token_to_id("<|vision_end|>"),
        image_token_id=tokenizer.token_to_id("<|image_pad|>"),
    ).save_pretrained(output_directory)
    processor_config = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 16,
        "do_resize": False,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (output_directory / "preprocessor_config.json").write_text(json.dumps(processor_config))
    return output_directory


def _train_tokenizer() -> Tokenizer:
    """Return a tokenizer with one token per word of the city and the chat format, as the real one has for most."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False)
    texts = ["user", "assistant", "\n\n", *ACTIONS, *get_rationale_vocabulary(), *City(CityConfig()).get_instructions()]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(list(TAGS))
    return tokenizer


def _build_model_config(model_type: str, text_config: dict[str, Any], vision_config: dict[str, Any]) -> dict[str, Any]:
    vision_config = vision_config | {
        "intermediate_size": 4 * vision_config["hidden_size"],
        "out_hidden_size": text_config["hidden_size"],
        "num_position_embeddings": 2304,
    }
    return {
        "model_type": model_type,
        "text_config": text_config,
        "vision_config": vision_config,
        "tie_word_embeddings": True,
    }
