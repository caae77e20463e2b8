import json
import socket

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from flyvla.errors import UserError
from flyvla.policy.serialization import WEIGHTS_FILE, create_policy, describe_policy, load_policy, save_policy
from flyvla.storage.manifest import POLICY


def assert_same_tensors(actual, expected):
    torch.testing.assert_close(dict(actual.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(actual.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


@pytest.fixture
def orphaned_policy(pretrained_trunk, make_policy):
    """A LoRA policy whose base model no longer exists."""
    policy = make_policy(f"trunk.name={pretrained_trunk}", "trunk.lora.rank=2", "observation.image_size=[64,64]")
    policy.heads["flow"].range.high.fill_(7)
    policy.config.trunk.name = "deleted/model"
    return policy


def test_policy_loads_without_network_or_base_model(orphaned_policy, tmp_path, monkeypatch):
    save_policy(orphaned_policy, tmp_path / "policy", "{}")
    monkeypatch.setattr(socket, "socket", None)
    loaded = load_policy(tmp_path / "policy")
    assert_same_tensors(loaded, orphaned_policy)
    expected_ids = orphaned_policy.preprocessor.tokenize_instruction("Fly on.")
    assert loaded.preprocessor.tokenize_instruction("Fly on.") == expected_ids


def test_create_policy_restores_described_policy_without_network(orphaned_policy, monkeypatch):
    orphaned_policy.trained_steps = 3
    description = describe_policy(orphaned_policy)
    assert json.loads(json.dumps(description)) == description
    monkeypatch.setattr(socket, "socket", None)
    created = create_policy(description, trust_code=False)
    created.load_state_dict(orphaned_policy.state_dict())
    assert_same_tensors(created, orphaned_policy)
    assert created.config == orphaned_policy.config and created.trained_steps == 3
    assert describe_policy(created)["tokenizer"] == description["tokenizer"]


def test_create_policy_requires_trust_code_for_external_heads(make_policy):
    description = describe_policy(make_policy())
    description["heads"]["flow"]["type"] = "external:Head"
    with pytest.raises(UserError, match="--trust-code"):
        create_policy(description, trust_code=False)


def test_state_dict_argument_replaces_weights_and_stores_tied_weights_once(qwen3_5, make_policy, tmp_path):
    overrides = (f"trunk.name={qwen3_5}", "observation.image_size=[64,64]")
    policy = make_policy(*overrides)
    source = make_policy(*overrides)
    assert source.trunk.model.lm_head.weight is source.trunk.decoder.embed_tokens.weight
    source.trunk.model.lm_head.weight.data += 1
    gathered = {key: tensor.clone() for key, tensor in source.state_dict().items()}
    save_policy(policy, tmp_path / "actual", "{}", state_dict=gathered)
    save_policy(source, tmp_path / "expected", "{}")
    assert (
        load_file(tmp_path / "actual" / WEIGHTS_FILE).keys() == load_file(tmp_path / "expected" / WEIGHTS_FILE).keys()
    )
    assert_same_tensors(load_policy(tmp_path / "actual"), source)


def test_mismatched_state_dict_is_rejected(make_policy, tmp_path):
    policy = make_policy()
    state_dict = policy.state_dict()
    for invalid, message in (
        ({}, "lacks the key"),
        (state_dict | {"extra": torch.zeros(1)}, "extra"),
        (state_dict | {"heads.flow.range.high": torch.zeros(99)}, r"shape \[99\]"),
    ):
        with pytest.raises(ValueError, match=message):
            save_policy(policy, tmp_path / "policy", "{}", state_dict=invalid)
    assert not (tmp_path / "policy").exists()


@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors", "tokenizer.json", "recipe.yaml"])
@pytest.mark.parametrize("corruption", ["missing", "truncated", "bit flip"])
def test_error_names_corrupted_file(trained_policy, copy_directory, file_name, corruption):
    path = copy_directory(trained_policy) / file_name
    content = bytearray(path.read_bytes())
    if corruption == "missing":
        path.unlink()
    elif corruption == "truncated":
        path.write_bytes(content[: len(content) // 2])
    else:
        # In the config, change a digit, so that the JSON still parses.
        content[content.index(b"12.0") if file_name == "config.json" else len(content) // 2] ^= 2
        path.write_bytes(content)
    with pytest.raises(UserError, match=file_name):
        load_policy(path.parent)


@pytest.mark.parametrize(
    ("edit_config", "message"),
    [
        (lambda config: config.update(format_version=99), "Upgrade flyvla"),
        (lambda config: config.pop("waypoints"), "corrupt.*waypoints"),
        (lambda config: config["heads"].pop("grounding"), "does not fit"),
        (lambda config: config["heads"]["flow"].update(depth=3), "does not fit"),
        (lambda config: config["heads"]["flow"].update(type="external:Head"), "--trust-code"),
    ],
)
def test_incompatible_config_is_rejected(trained_policy, copy_directory, edit_config, message):
    directory = copy_directory(trained_policy)
    config = json.loads((directory / "config.json").read_text())
    edit_config(config)
    (directory / "config.json").unlink()
    POLICY.write_manifest(directory, config)
    with pytest.raises(UserError, match=message):
        load_policy(directory)


def test_model_card_describes_policy_and_is_not_overwritten_after_edit(trained_policy, copy_directory):
    directory = copy_directory(trained_policy)
    card = ModelCard.load(directory / "README.md")
    assert card.data.library_name == "flyvla" and "128 by 64 pixels, and 2 past frames" in card.text
    save_policy(load_policy(directory), directory, "{}")
    (directory / "README.md").write_text("Trained over our campus.")
    with pytest.raises(UserError, match=r"would delete README\.md"):
        save_policy(load_policy(directory), directory, "{}")


def test_save_policy_never_deletes_user_files(trained_policy, copy_directory):
    directory = copy_directory(trained_policy)
    (directory / "notes.txt").write_text("user notes")
    with pytest.raises(UserError, match=r"notes\.txt"):
        save_policy(load_policy(directory), directory, "{}")
    assert (directory / "notes.txt").read_text() == "user notes"
