import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from flyvla.errors import UserError
from flyvla.trunks.base import DecoderInput, ImageInputConfig
from flyvla.trunks.loading import FAMILIES


def get_trainable_names(policy):
    return {name for name, parameter in policy.trunk.named_parameters() if parameter.requires_grad}


def test_frozen_and_lora_select_trainable_parameters(pretrained_trunk, make_policy):
    overrides = [f"trunk.name={pretrained_trunk}", "observation.image_size=[64,64]"]
    full_policy = make_policy(*overrides)
    assert get_trainable_names(full_policy) == {name for name, _ in full_policy.trunk.named_parameters()}
    assert not get_trainable_names(make_policy(*overrides, "trunk.frozen=true"))
    adapter_names = get_trainable_names(make_policy(*overrides, "trunk.lora.rank=2"))
    assert adapter_names and all("lora_" in name for name in adapter_names)


def test_gradients_propagate_through_kv_cache(qwen3_5, make_policy):
    trunk = make_policy(f"trunk.name={qwen3_5}").trunk
    embeddings = torch.randn(1, 1, 40, trunk.width, requires_grad=True)
    inputs = DecoderInput(
        embeddings=embeddings,
        positions=torch.arange(40)[None, :, None].expand(-1, -1, 3),
        mask=torch.ones(1, 40, dtype=torch.bool),
    )
    full_hidden, _ = trunk(inputs)
    _, cache = trunk(inputs[:35])
    suffix_hidden, _ = trunk(inputs[35:], cache)
    (expected,) = torch.autograd.grad(full_hidden[:, 35:].sin().sum(), embeddings)
    (actual,) = torch.autograd.grad(suffix_hidden.sin().sum(), embeddings)
    assert expected[:, :, :35].abs().max() > 0.01
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_missing_weights_are_rejected_without_random_weights(qwen3_vl, copy_directory, make_policy):
    directory = copy_directory(qwen3_vl)
    weights = load_file(directory / "model.safetensors")
    del weights[next(name for name in weights if "q_proj" in name)]
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="is missing 1 of its weights"):
        make_policy(f"trunk.name={directory}")
    (directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match="cannot be loaded"):
        make_policy(f"trunk.name={directory}")
    assert make_policy(f"trunk.name={directory}", "trunk.random_weights=true").trunk.width == 48


def test_missing_tokenizer_is_rejected_without_random_weights(qwen3_5, copy_directory, make_policy):
    directory = copy_directory(qwen3_5)
    for file in directory.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        make_policy(f"trunk.name={directory}")
    preprocessor = make_policy(f"trunk.name={directory}", "trunk.random_weights=true").preprocessor
    assert len(preprocessor.tokenize_instruction("the red tower")) == 3


def test_unknown_trunk_and_invalid_image_size_are_rejected(tmp_path, make_policy):
    with pytest.raises(UserError, match='Did you mean "smolvlm"'):
        make_policy("trunk.name=smolvm")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(UserError, match="gpt2"):
        make_policy(f"trunk.name={tmp_path}")
    with pytest.raises(UserError, match="multiples of 16"):
        make_policy("observation.image_size=[100,64]")


@pytest.mark.parametrize(
    ("name", "width", "level_count"), [("Qwen3.5-0.8B", 1024, 1), ("Qwen3-VL-4B-Instruct", 2560, 4)]
)
def test_qwen_trunks_encode_256_pixel_image_as_64_tokens(real_data_directory, name, width, level_count):
    config = AutoConfig.from_pretrained(real_data_directory / "qwen" / name)
    # The text model does not affect the image features, so it is reduced to one layer and a tiny vocabulary.
    config.text_config.update({"num_hidden_layers": 1, "vocab_size": 8})
    trunk = FAMILIES[config.model_type](
        AutoModelForImageTextToText.from_config(config, dtype=torch.float32),
        ImageInputConfig(width=256, height=256, mean=[0.5] * 3, std=[0.5] * 3),
    )
    with torch.no_grad():
        assert trunk.encode_images(torch.zeros(1, 256, 256, 3, dtype=torch.uint8)).shape == (1, level_count, 64, width)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "small_smolvlm"])
def test_tokenizer_with_only_special_tokens_is_rejected(family, request, copy_directory, make_policy):
    directory = copy_directory(Path(request.getfixturevalue(family)))
    (directory / "tokenizer.json").unlink()
    added_tokens = {"1": {"content": "<|im_start|>", "special": True}}
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added_tokens}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="tokenizer"):
        make_policy(f"trunk.name={directory}", "observation.image_size=[64,64]")
