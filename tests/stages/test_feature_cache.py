import pytest
import torch
from safetensors.torch import load_file

from flyvla.config.schema import load_recipe
from flyvla.training.runner import train
from flyvla.trunks.base import Trunk


@pytest.mark.parametrize("tuning", ["trunk.lora.rank=2", "trunk.frozen=true"])
def test_cache_encodes_each_image_once_and_does_not_change_weights(
    tuning, qwen3_vl, small_overrides, tmp_path, monkeypatch
):
    observation = "observation={image_size: [64, 32], history: 2, max_instruction_tokens: 400}"
    overrides = [*small_overrides, f"trunk.name={qwen3_vl}", tuning, observation, "data.episodes=1"]
    encode_images = Trunk.encode_images
    images_by_limit = {}
    weights = []

    def record_images(trunk, images):
        images_by_limit[feature_gib] += [image.numpy().tobytes() for image in images]
        return encode_images(trunk, images)

    monkeypatch.setattr(Trunk, "encode_images", record_images)
    for feature_gib in (0, 1e-5, 1):
        images_by_limit[feature_gib] = []
        recipe = load_recipe("demo", [*overrides, f"stages.sft.feature_gib={feature_gib:f}"])
        weights.append(load_file(train(recipe, tmp_path / str(feature_gib)) / "model.safetensors"))
    unique_count = len(set(images_by_limit[0]))
    assert len(images_by_limit[0]) > len(images_by_limit[1e-5]) > len(images_by_limit[1]) == unique_count
    torch.testing.assert_close(weights[1:], weights[:1] * 2, atol=0, rtol=0)
