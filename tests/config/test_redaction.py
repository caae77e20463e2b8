"""A policy, a bundle and a saved trunk contain no secrets and no absolute paths."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest
import yaml

from flyvla.errors import UserError
from flyvla.export.bundle import export_bundle
from flyvla.heads.waypoint import WaypointHead
from flyvla.policy.serialization import load_policy, save_policy
from flyvla.storage.manifest import POLICY

STORED_V1 = Path(__file__).parents[1] / "stored" / "v1"
SECRET = "sk-0123456789"


def find_files_containing(directory, *texts):
    files = (file for file in directory.rglob("*") if file.is_file())
    return [file.name for file in files if any(str(text).encode() in file.read_bytes() for text in texts)]


@pytest.mark.parametrize(
    ("key", "value", "is_published"),
    [
        ("root", "/data/flights", False),
        ("root", "C:\\data\\flights", False),
        ("root", "\\\\server\\flights", False),
        ("root", "~alice/flights", False),
        ("root", "file:///data/flights", False),
        ("root", "${oc.env:DATA,/data/flights}", False),
        ("files", ["a.csv", "/data/b.csv"], False),
        ("url", f"https://alice:{SECRET}@example.org/v1", False),
        ("url", f"https://example.org/v1?sig={SECRET}", False),
        ("api_key", SECRET, False),
        ("hf_token", f"${{oc.env:TOKEN,{SECRET}}}", False),
        ("api_key", "${oc.env:KEY}", True),
        ("key_variable", "JUDGE_KEY", True),
        ("root", "${oc.env:DATA}/flights", True),
        ("root", "~/flights", True),
        ("root", "data/flights", True),
        ("url", "http://localhost:8000/v1", True),
        ("function", "my_lab.rewards:smooth", True),
    ],
)
def test_only_secrets_and_absolute_paths_are_redacted(key, value, is_published, tmp_path):
    save_policy(load_policy(STORED_V1 / "policy"), tmp_path / "policy", yaml.safe_dump({"data": {key: value}}))
    published = yaml.safe_load((tmp_path / "policy/recipe.yaml").read_text())
    assert published == {"data": {key: value if is_published else "???"}}


def test_trained_policy_is_redacted_and_evaluates_inside_its_run_directory(
    run_cli, write_flights, small_smolvlm, tmp_path
):
    root = write_flights(tmp_path / "flights", ["ash", "elm", "oak"])
    run_directory = tmp_path / "run"
    logger = f"{{type: 'lightning.pytorch.loggers:CSVLogger', save_dir: {tmp_path / 'logs'}, name: {SECRET}}}"
    overrides = [
        f"trunk={{name: {small_smolvlm}, random_weights: true}}",
        f"data={{source: flights, root: {root}, cache: {tmp_path / 'cache'}}}",
        f"machine={{accelerator: cpu, cpu_processes: 1, loggers: {{copy: {logger}}}}}",
        "observation.image_size=[64,64]",
        "heads={flow: {width: 8, depth: 1, heads: 1}, grounding: null}",
        "stages.sft={steps: 1, batch_size: 2, mirror: false}",
    ]
    run_cli("train", "demo", *overrides, "--out", tmp_path / "first")
    run_cli("train", "demo", *overrides, f"start={tmp_path / 'first/policy'}", "--out", run_directory)
    run_cli("save-trunk", run_directory / "policy", "--out", tmp_path / "trunk")
    for directory in (run_directory / "policy", run_directory / "stages", tmp_path / "trunk"):
        assert not find_files_containing(directory, SECRET, tmp_path, small_smolvlm)

    run_cli("eval", run_directory / "stages/sft", "--out", tmp_path / "eval")
    policy_copy = shutil.copytree(run_directory / "policy", tmp_path / "copy")
    assert "Add data.root=... to the command" in run_cli("eval", policy_copy, status=2)
    run_cli("eval", policy_copy, f"data.root={root}")
    metrics = [json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("eval", "copy-eval")]
    assert metrics[0]["unseen"]["ade"] == metrics[1]["unseen"]["ade"]


def test_bundle_exported_from_version_1_policy_is_redacted(tmp_path):
    policy = Path(shutil.copytree(STORED_V1 / "flights-run/policy", tmp_path / "policy"))
    recipe = yaml.safe_load((policy / "recipe.yaml").read_text())
    index = json.loads((policy / "config.json").read_text())
    recipe["data"]["root"] = str(tmp_path / "flights")
    recipe["machine"]["loggers"] = {"comet": {"type": "lightning.pytorch.loggers:CometLogger", "api_key": SECRET}}
    (policy / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (policy / "config.json").unlink()
    # The `format_version` in `index` overrides the current one.
    POLICY.write_manifest(policy, index)
    export_bundle(policy, tmp_path / "bundle")
    assert not find_files_containing(tmp_path / "bundle", SECRET, tmp_path, sys.prefix, Path(__file__).parents[2])
    assert yaml.safe_load((tmp_path / "bundle/recipe.yaml").read_text())["data"]["split_method"] == "rank"


@pytest.fixture
def user_head(monkeypatch):
    class UserHead(WaypointHead):
        @dataclass
        class Config(WaypointHead.Config):
            table: str = "table.csv"

    monkeypatch.setitem(sys.modules, "user_code", ModuleType("user_code"))
    sys.modules["user_code"].UserHead = UserHead
    return UserHead


def test_redacted_head_setting_is_read_from_environment(user_head, make_policy, tmp_path, monkeypatch):
    save_policy(make_policy("heads.custom={type: 'user_code:UserHead', table: /data/table.csv}"), tmp_path, "{}")
    assert not find_files_containing(tmp_path, "/data/table.csv")
    with pytest.raises(UserError, match="FLYVLA_HEADS_CUSTOM_TABLE"):
        load_policy(tmp_path, trust_code=True)
    monkeypatch.setenv("FLYVLA_HEADS_CUSTOM_TABLE", "here.csv")
    assert load_policy(tmp_path, trust_code=True).config.heads["custom"].config.table == "here.csv"


def test_exception_in_user_head_is_not_reported_as_corruption(user_head, make_policy, tmp_path):
    save_policy(make_policy("heads.custom={type: 'user_code:UserHead'}"), tmp_path, "{}")
    user_head.__init__ = lambda self, config, shape: config.tabel
    with pytest.raises(AttributeError, match="tabel"):
        load_policy(tmp_path, trust_code=True)
