"""Creates a trunk with random or pretrained weights, or rebuilds one from the description in a saved policy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, ImageProcessingMixin
from transformers.initialization import no_init_weights

from flyvla.console import console
from flyvla.errors import UserError, require, require_choice
from flyvla.runtime.preprocessor import ChatTemplate
from flyvla.trunks import nano
from flyvla.trunks.base import ImageInputConfig, Trunk
from flyvla.trunks.config import TrunkConfig
from flyvla.trunks.qwen import Qwen3VlTrunk, Qwen35Trunk
from flyvla.trunks.smolvlm import SmolVlmTrunk
from flyvla.vqa import PERCENT_SCALE

PRETRAINED = {
    "smolvlm": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "qwen3.5": "Qwen/Qwen3.5-0.8B",
    "qwen3-vl": "Qwen/Qwen3-VL-4B-Instruct",
}
# For a model with random weights and no tokenizer files.
FALLBACK_SPECIAL_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<think>", "</think>", "<end_of_utterance>"]
FAMILIES: dict[str, type[Trunk]] = {
    "nano": nano.NanoTrunk,
    "smolvlm": SmolVlmTrunk,
    "qwen3_5": Qwen35Trunk,
    "qwen3_vl": Qwen3VlTrunk,
}


def create_trunk(
    config: TrunkConfig, image_size: list[int], texts: Iterable[str], tags: Sequence[str] = ()
) -> tuple[Trunk, Tokenizer]:
    """Create the trunk that `config` describes, for images of `image_size` (width, height), and its tokenizer.

    If the model has no tokenizer, one is trained on `texts`. The `nano` tokenizer gets one token for each of `tags`.
    """
    width, height = image_size
    if config.name == "nano":
        tokenizer = nano.train_tokenizer(texts, config.nano.vocabulary)
        tokenizer.add_tokens(list(tags))
        image_config = ImageInputConfig(width=width, height=height, mean=[0.5] * 3, std=[0.25] * 3)
        model = _create_model(nano.build_model_config(config.nano, tokenizer.get_vocab_size(), image_config))
        return nano.NanoTrunk(model, image_config), tokenizer

    if "/" not in config.name and not Path(config.name).is_dir():
        require_choice("trunk.name", config.name, ["nano", *PRETRAINED])
    source = PRETRAINED.get(config.name, config.name)
    model_config = load_pretrained(AutoConfig.from_pretrained, source)
    require_choice(f"model type of {source}:", model_config.model_type, set(FAMILIES) - {"nano"})
    pretrained_tokenizer = load_pretrained(AutoTokenizer.from_pretrained, source)
    tokenizer = pretrained_tokenizer.backend_tokenizer
    # Every family starts a chat turn with this token.
    if tokenizer.token_to_id("<|im_start|>") is None or not has_vocabulary(pretrained_tokenizer):
        require(
            config.random_weights,
            f"trunk.name: {source} has no tokenizer for its model type. Add the model's tokenizer.json to it.",
        )
        console.print(f"{source} has no tokenizer. Training one on the data, because trunk.random_weights=true.")
        tokenizer = nano.train_tokenizer(texts, config.nano.vocabulary, FALLBACK_SPECIAL_TOKENS)
    processor_config, _ = load_pretrained(ImageProcessingMixin.get_image_processor_dict, source)
    image_config = ImageInputConfig(
        width=width, height=height, mean=processor_config["image_mean"], std=processor_config["image_std"]
    )
    model = _create_model(model_config) if config.random_weights else _load_model(source)
    trunk = FAMILIES[model_config.model_type](model, image_config)
    _configure_trainable_parameters(trunk, config)
    return trunk, tokenizer


def has_vocabulary(tokenizer: Any) -> bool:
    """Return whether the transformers `tokenizer` encodes words. Without its files, it has only special tokens."""
    return "fly" in tokenizer.decode(tokenizer.encode("fly")).replace(" ", "")


def serialize_trunk(trunk: Trunk) -> dict[str, Any]:
    """Return a JSON-compatible description of `trunk`, without its weights."""
    family = next(name for name, trunk_class in FAMILIES.items() if type(trunk) is trunk_class)
    return {
        "family": family,
        "pixel_format": asdict(trunk.image_input_config),
        "template": asdict(trunk.template),
        "model": trunk.model.config.to_dict(),
    }


def rebuild_trunk(config: TrunkConfig, description: dict[str, Any]) -> Trunk:
    """Create a trunk with uninitialized weights from the `description` that `serialize_trunk` returned.

    `config` freezes it or adds LoRA adapters.
    """
    with no_init_weights():
        model = _create_model(AutoConfig.for_model(**description["model"]))
    model.tie_weights()
    trunk = FAMILIES[description["family"]](model, ImageInputConfig(**description["pixel_format"]))
    restore_template(trunk, description)
    _configure_trainable_parameters(trunk, config)
    return trunk


def restore_template(trunk: Trunk, description: dict[str, Any]) -> None:
    """Set the chat template and box scale of `trunk` to those that the trunk of `description` was trained with."""
    if "template" in description:
        trunk.template = ChatTemplate(**description["template"])
        return
    # Format version 1 stores no template. It has percent boxes, and the generation prefix in every turn.
    prompt_suffix = trunk.template.closing + trunk.template.generation_prefix
    trunk.template = replace(trunk.template, closing=prompt_suffix, generation_prefix="", box_scale=PERCENT_SCALE)


def load_pretrained(load: Callable[..., Any], source: str, key: str = "trunk.name", **options: Any) -> Any:
    """Return `load(source, **options)`. A failure raises a UserError that names the recipe key `key`."""
    try:
        return load(source, **options)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"{key}: {source} cannot be loaded. {error}") from error


def _configure_trainable_parameters(trunk: Trunk, config: TrunkConfig) -> None:
    if config.frozen:
        trunk.requires_grad_(False)
    if config.lora:
        trunk.add_lora(config.lora)


def _create_model(model_config: Any) -> Any:
    return AutoModelForImageTextToText.from_config(model_config, dtype=torch.float32)


def _load_model(source: str) -> Any:
    model, loading_info = load_pretrained(
        AutoModelForImageTextToText.from_pretrained, source, dtype=torch.float32, output_loading_info=True
    )
    # transformers initializes missing weights randomly, and only warns.
    missing_keys = sorted(loading_info["missing_keys"])
    require(
        not missing_keys,
        f"trunk.name: {source} is missing {len(missing_keys)} of its weights, such as {missing_keys[:3]}. "
        "Use a complete checkpoint.",
    )
    return model
