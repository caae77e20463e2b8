import numpy as np
import pytest
import torch
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from flyvla.policy.serialization import save_policy
from flyvla.trunks.base import DecoderInput


@pytest.mark.parametrize("family", ["nano", "qwen3_vl", "qwen3_5", "small_smolvlm"])
def test_transformers_loads_trunk_with_lora_merged(family, request, make_policy, run_cli, tmp_path):
    trunk = "nano" if family == "nano" else f"{request.getfixturevalue(family)}, lora: {{rank: 2}}"
    policy = make_policy(
        f"trunk={{name: {trunk}, random_weights: {'smol' in family}}}", "observation.image_size=[64,64]"
    )
    save_policy(policy, tmp_path / "policy", "{}")
    output_directory = tmp_path / "trunk"
    run_cli("save-trunk", tmp_path / "policy", "--out", output_directory)
    assert "is not empty" in run_cli("save-trunk", tmp_path / "policy", "--out", output_directory, status=2)

    model, loading_info = AutoModelForImageTextToText.from_pretrained(output_directory, output_loading_info=True)
    assert not any(loading_info.values())
    ids = AutoTokenizer.from_pretrained(output_directory)("fly to the red tower", return_tensors="pt").input_ids
    assert ids[0].tolist() == policy.preprocessor.tokenizer.encode("fly to the red tower").ids
    hidden, _ = policy.trunk(DecoderInput.from_text(policy.trunk.embed(ids), torch.zeros(1, dtype=torch.long)))
    torch.testing.assert_close(model(input_ids=ids).logits, policy.trunk.compute_logits(hidden), atol=1e-4, rtol=1e-4)

    frame = np.random.default_rng(0).integers(256, size=(1, 64, 64, 3), dtype=np.uint8)
    stock_features = model.model.get_image_features(
        **AutoImageProcessor.from_pretrained(output_directory)(list(frame), return_tensors="pt")
    )
    features = policy.trunk.encode_images(torch.from_numpy(frame))[0, 0]
    torch.testing.assert_close(stock_features.pooler_output[0], features, atol=1e-3, rtol=1e-3)

    reloaded = make_policy(f"trunk.name={output_directory}", "observation.image_size=[64,64]")
    torch.testing.assert_close(reloaded.trunk.embed(ids), policy.trunk.embed(ids))


def test_generation_stops_at_end_of_turn(qwen3_5, make_policy, run_cli, tmp_path):
    save_policy(make_policy(f"trunk.name={qwen3_5}"), tmp_path / "policy", "{}")
    run_cli("save-trunk", tmp_path / "policy", "--out", tmp_path / "trunk")
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "trunk")
    expected = AutoTokenizer.from_pretrained(qwen3_5).convert_tokens_to_ids("<|im_end|>")
    assert model.generation_config.eos_token_id == model.config.text_config.eos_token_id == expected
