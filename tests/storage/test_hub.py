"""Loading policies by Hub id. huggingface_hub runs offline, on a cache with the layout of a real download."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants

from flyvla.errors import UserError
from flyvla.loading import open_pilot
from flyvla.storage.hub import find_policy

COMMIT = "1" * 40


@pytest.fixture
def add_to_hub_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add_repository(directory, name):
        root = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        blobs = shutil.copytree(directory, root / "blobs")
        snapshot = root / "snapshots" / COMMIT
        snapshot.mkdir(parents=True)
        (root / "refs").mkdir()
        for file in blobs.iterdir():
            (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
        for reference in ("main", "v1"):
            (root / "refs" / reference).write_text(COMMIT)

    return add_repository


def predict_first_waypoints(policy):
    pilot = open_pilot(policy)
    return pilot.step(pilot.start("Fly on."), np.zeros((9, 16, 3), "uint8")).waypoints


def test_hub_id_and_local_directory_give_same_waypoints(add_to_hub_cache, trained_policy, bundle):
    for name, directory in {"lab/policy": trained_policy, "lab/bundle": bundle}.items():
        add_to_hub_cache(directory, name)
        np.testing.assert_array_equal(predict_first_waypoints(name), predict_first_waypoints(directory))
    assert find_policy("lab/policy@v1") == find_policy("lab/policy")


def test_commands_and_start_accept_hub_id(add_to_hub_cache, trained_policy, small_overrides, run_cli, tmp_path):
    add_to_hub_cache(trained_policy, "lab/policy")
    run_cli("eval", "lab/policy", "--quick", "eval.episodes=1")
    assert (tmp_path / "policy-eval" / "metrics.json").exists()
    run_cli("train", "demo", *small_overrides, "start=lab/policy", "stages.sft.steps=1", "--out", "run")
    assert json.loads((tmp_path / "run/policy/config.json").read_text())["trained_steps"] == 41


def test_non_policy_repository_and_mistyped_path_are_rejected(add_to_hub_cache, trained_policy, qwen3_5, tmp_path):
    add_to_hub_cache(qwen3_5, "lab/model")
    add_to_hub_cache(trained_policy, "runs/dmeo")
    (tmp_path / "runs").mkdir()
    for name, cause in {
        "lab/model": "does not describe a flyvla policy",
        "lab/none": "lab/none is not a directory, and cannot be downloaded",
        "runs/dmeo": "runs/dmeo does not exist",
    }.items():
        with pytest.raises(UserError, match=cause):
            open_pilot(name)
