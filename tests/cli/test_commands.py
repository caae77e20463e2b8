import csv
import json

import numpy as np
import pytest
import typer
from PIL import Image

from flyvla.cli import app
from flyvla.datamodules.generation.city import City
from flyvla.runtime.pilot import Pilot
from flyvla.waypoints import Plan


@pytest.fixture
def frame_path(tmp_path):
    Image.effect_noise((160, 90), 60).save(tmp_path / "frame.png")
    return tmp_path / "frame.png"


def test_command_names_do_not_depend_on_function_names():
    commands = typer.main.get_command(app).commands
    assert set(commands) == {
        *("train", "eval", "score", "predict", "ask", "data"),
        *("export", "save-trunk", "engine", "verify", "fly", "serve"),
    }
    assert set(commands["data"].commands) == {"generate", "import", "annotate", "inspect"}


def test_eval_matches_score_and_bundle(run_cli, trained_policy, bundle, small_overrides, tmp_path):
    for name, policy in {"policy": trained_policy, "bundle": bundle}.items():
        output = run_cli("eval", policy, "eval.splits=[val]", "eval.seed=2", "--out", tmp_path / name)
        assert all(row in output for row in ("policy", "expert", "blind", "wrong_instruction", "wrong_shape"))
    metrics = json.loads((tmp_path / "policy/metrics.json").read_text())["val"]
    bundle_metrics = json.loads((tmp_path / "bundle/metrics.json").read_text())["val"]
    assert metrics["episodes"] == 6 and bundle_metrics["ne"] == pytest.approx(metrics["ne"], abs=2)

    run_cli("data", "generate", *small_overrides, "eval.seed=2", "--split", "val", "--out", tmp_path / "val")
    scores = json.loads(run_cli("score", tmp_path / "val", tmp_path / "policy" / "flights.jsonl"))
    for key in ("sr", "osr", "ne", "outcomes"):
        assert scores[key] == metrics[key]
    assert json.loads(run_cli("data", "inspect", tmp_path / "val", "--json"))["episodes"] == 6

    run_cli(
        "eval",
        trained_policy,
        "data.source=stored",
        f"data.splits.unseen={tmp_path / 'val'}",
        "--out",
        tmp_path / "open",
    )
    open_loop = json.loads((tmp_path / "open" / "metrics.json").read_text())["unseen"]
    assert 0 < open_loop["ade"] < open_loop["fde"] and "sr" not in open_loop


def test_predict_is_seeded_and_accepts_flow_steps(run_cli, trained_policy, bundle, frame_path):
    def predict_plan(policy, *options):
        output = json.loads(run_cli("predict", policy, "--image", frame_path, "--instruction", "Fly on.", *options))
        return np.column_stack([output["waypoints"], output["stop"]])

    plan = predict_plan(trained_policy, "--seed", 1)
    assert plan.shape == (12, 5)
    np.testing.assert_allclose(predict_plan(bundle, "--seed", 1), plan, atol=1e-3)
    assert (predict_plan(trained_policy, "--seed", 2) != plan).any()
    assert (predict_plan(trained_policy, "--seed", 1, "--flow-steps", 5) != plan).any()


def test_predict_prints_named_head_outputs(run_cli, trained_policy, frame_path, monkeypatch):
    arguments = ["predict", trained_policy, "--image", frame_path, "--instruction", "Fly on."]
    assert "outputs" not in json.loads(run_cli(*arguments))
    outputs = {"depth/map": np.array([[0.123456, 2]], np.float32), "depth/label": np.array(3)}
    monkeypatch.setattr(Pilot, "step", lambda *_, **__: Plan(np.zeros((12, 4)), np.zeros(12), outputs=outputs))
    assert json.loads(run_cli(*arguments))["outputs"] == {"depth/map": [[0.1235, 2]], "depth/label": 3}


def test_user_errors_are_raised_before_long_work_and_change_no_file(
    run_cli, trained_policy, bundle, frame_path, copy_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(City, "generate", None)
    monkeypatch.chdir(tmp_path)
    corrupt_policy = copy_directory(trained_policy)
    (corrupt_policy / "model.safetensors").write_bytes(b"")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "notes.txt").write_text("notes")
    original_paths = sorted(tmp_path.rglob("*"))

    for arguments, message in [
        (["train", "demo", "stages.sft.stpes=3"], 'Did you mean "stages.sft.steps"'),
        (["train", "missing.yaml"], "missing.yaml cannot be read"),
        (["train", "openfly-smol", "data.root=missing"], "missing is not a directory"),
        (["train", "demo", "observation.max_instruction_tokens=8"], "the limit is 8 tokens"),
        (["train", "demo", "--out", "notes"], "is not empty"),
        (["train", "demo", "eval.splits=[unsen]"], 'Did you mean "unseen"'),
        (["train", "demo", "eval.head=grounding"], "action head"),
        (["eval", "missing"], "missing does not exist"),
        (["eval", trained_policy.parent], "Did you mean"),
        (["eval", corrupt_policy], "model.safetensors is corrupt"),
        (["eval", trained_policy, "eval.splits=[val,unsen]"], 'Did you mean "unseen"'),
        (["eval", trained_policy, "heads.flow.width=8"], "only eval.*, data.* and questions.*"),
        (["export", corrupt_policy, "--out", "bundle"], "model.safetensors is corrupt"),
        (["export", trained_policy, "--out", "notes"], "is not empty"),
        (["export", trained_policy, "--out", trained_policy], "is not empty"),
        (["predict", bundle, "--image", "missing.png", "--instruction", "Fly."], "missing.png cannot be read"),
        (["predict", bundle, "--image", frame_path, "--instruction", "fly " * 500], "500 tokens"),
        (["data", "inspect", "missing.json"], "missing.json does not exist"),
    ]:
        error = run_cli(*arguments, status=2)
        assert message in error and len(error.splitlines()) <= 3
    assert sorted(tmp_path.rglob("*")) == original_paths


@pytest.mark.download
def test_smolvlm_with_lora_trains_on_real_openfly_files_exports_and_predicts(
    run_cli, smolvlm, real_data_directory, write_openfly, tmp_path
):
    """The frames are paired with the annotations arbitrarily, so this does not test accuracy."""
    frames = sorted((real_data_directory / "openfly" / "frames").glob("*/*.jpg"))
    records = json.loads((real_data_directory / "openfly" / "annotations.json").read_text())
    records = sorted(records, key=lambda record: len(record["gpt_instruction"]))[:4]
    for layout, subset in {"parquet": records[:2], "folders": records[2:]}.items():
        write_openfly(tmp_path / "openfly", subset, [frame.read_bytes() for frame in frames], layout)
    (tmp_path / "openfly" / "Annotation" / "train.json").write_text(json.dumps(records))

    observation = "observation={image_size: [128, 128], history: 1, max_instruction_tokens: 32}"
    stage = "stages.sft={steps: 20, batch_size: 4, optimiser: {lr: 1e-3}}"
    run_cli("train", "openfly-smol", f"data.root={tmp_path / 'openfly'}", observation, stage, "--out", tmp_path / "run")
    with (tmp_path / "run/logs/sft/version_0/metrics.csv").open() as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    assert sum(losses[-8:]) / 8 < 0.7 * sum(losses[:3]) / 3

    run_cli("export", tmp_path / "run/policy", "--out", tmp_path / "bundle")
    options = ["--image", frames[0], "--instruction", records[0]["gpt_instruction"]]
    expected = json.loads(run_cli("predict", tmp_path / "run/policy", *options))
    actual = json.loads(run_cli("predict", tmp_path / "bundle", *options))
    np.testing.assert_allclose(actual["waypoints"], expected["waypoints"], atol=0.01)
