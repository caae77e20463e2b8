"""Files of format version 1 still load, and give their original results. Never regenerate the stored fixtures."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from flyvla.config.schema import load_evaluation_config
from flyvla.datamodules.arrow_store import read_episodes
from flyvla.loading import open_pilot
from flyvla.training.module import PolicyModule

V1_DIRECTORY = Path(__file__).parent / "stored" / "v1"
# Both runs were terminated after 2 of their 4 steps.
RUN_OVERRIDES = [
    "trunk.nano={width: 16, depth: 1, vision_width: 8, head_size: 8, patch: 4, vocabulary: 300}",
    "observation.image_size=[32,16]",
    "heads.flow={width: 8, depth: 1, heads: 1}",
    "stages.sft={steps: 4, batch_size: 4, micro_batch_size: 2}",
    "machine={accelerator: cpu, cpu_processes: 1}",
]
DATA_OVERRIDES = {
    "run": ["data={episodes: 2, cities: 1, image_size: [32,16], cache: run/data}"],
    "flights-run": ["data={source: flights, root: flights}", "heads.grounding=null", "stages.sft.mirror=false"],
}


@pytest.fixture
def expected():
    return json.loads((V1_DIRECTORY / "expected.json").read_text())


def compute_policy_outputs(directory):
    """Return a VQA answer, and the last plan of a mission that is long enough to store events in the memory."""
    pilot = open_pilot(directory)
    mission = pilot.start("Fly to the red tower.", seed=1)
    frame = np.arange(64 * 32 * 3).reshape(32, 64, 3)
    for step in range(4):
        plan = pilot.step(mission, (frame * (step + 1)).astype("uint8"), step * np.array([30, 2, 1, 0.1]))
    answer = pilot.ask(frame.astype("uint8"), "What colour is the tower?") if pilot.supports_vqa else None
    return {"plan": np.column_stack([plan.waypoints, plan.stop]).round(5).tolist(), "answer": answer}


def list_text_fields(episode):
    landmark_labels = [episode.landmarks[index].label for index in episode.route]
    return [episode.id, episode.scene, episode.instruction, dict(episode.decoys), *landmark_labels]


def compute_array_means(episode):
    frames = episode.frames
    images = [sequence[index] for sequence in (frames.images, frames.landmark_ids) for index in range(len(frames))]
    pixels = np.hstack(list(map(np.ravel, images)))
    arrays = (episode.poses, episode.goals, episode.arrivals, frames.steps, frames.poses, pixels)
    return [float(np.mean(array)) for array in arrays]


@pytest.mark.parametrize(
    ("name", "expected_key"), [("policy", "policy"), ("bundle", "policy"), ("lora-policy", "lora-policy")]
)
def test_stored_policy_or_bundle_reproduces_original_outputs(name, expected_key, expected):
    outputs = compute_policy_outputs(V1_DIRECTORY / name)
    np.testing.assert_allclose(outputs["plan"], expected[expected_key]["plan"], atol=2e-3)
    assert outputs["answer"] == expected[expected_key]["answer"]


def test_commands_accept_stored_files(run_cli, limit_rollout_steps, tmp_path):
    assert "passes" in run_cli("verify", V1_DIRECTORY / "bundle", "--backend", "onnxruntime")
    run_cli("eval", V1_DIRECTORY / "policy", "--quick", "eval.episodes=1", "--out", tmp_path / "eval")
    data = [
        "data.source=stored",
        f"data.splits={{train: {V1_DIRECTORY / 'data-set'}, unseen: {V1_DIRECTORY / 'data-set'}}}",
    ]
    overrides = [*data, "questions=null", f"start={V1_DIRECTORY / 'policy'}", "stages.sft.steps=1"]
    run_cli("train", V1_DIRECTORY / "policy" / "recipe.yaml", *overrides, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/policy/config.json").read_text())["trained_steps"] == 151


def test_stored_dataset_has_original_contents(expected):
    for episode, summary in zip(read_episodes(V1_DIRECTORY / "data-set").episodes, expected["data-set"], strict=True):
        assert list_text_fields(episode) == summary["told"]
        assert compute_array_means(episode) == pytest.approx(summary["means"], rel=1e-3)


@pytest.fixture
def stored_runs(write_flights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_flights(Path("flights"), [f"flight-{index}" for index in range(10)])
    for name in DATA_OVERRIDES:
        shutil.copytree(V1_DIRECTORY / name, name)


def read_held_out_ids(policy):
    source = load_evaluation_config(Path(policy, "recipe.yaml"), [], trust_code=False)[0].build()
    return {split: [episode.id for episode in source.read(split)] for split in ("val", "unseen")}


@pytest.mark.parametrize("name", DATA_OVERRIDES)
def test_unfinished_run_resumes_with_original_command(name, stored_runs, run_cli):
    for _ in range(2):
        run_cli("train", "demo", *RUN_OVERRIDES, *DATA_OVERRIDES[name], "--out", name)
    assert json.loads(Path(name, "policy/config.json").read_text())["trained_steps"] == 4
    (metrics_file,) = Path(name).glob("logs/sft/*/metrics.csv")
    rows = csv.DictReader(metrics_file.read_text().splitlines())
    assert [row["step"] for row in rows if row["loss"]] == ["2", "3"]


@pytest.mark.parametrize(("name", "resumed_steps"), [("grpo-run", ["2", "3"]), ("flow-rl-run", ["6", "7"])])
def test_unfinished_rl_run_resumes_to_weights_of_uninterrupted_version_1_run(
    name, resumed_steps, run_cli, tmp_path, monkeypatch
):
    """The expected file has the trained parameters after the last step, before any best weights are restored."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(V1_DIRECTORY / "rl", ".", dirs_exist_ok=True)
    shutil.copytree(V1_DIRECTORY / "run" / "data", "run/data")
    on_train_end = PolicyModule.on_train_end
    last_weights = {}

    def record_last_weights(module):
        last_weights.update({key: tensor.clone() for key, tensor in module.policy.state_dict().items()})
        on_train_end(module)

    monkeypatch.setattr(PolicyModule, "on_train_end", record_last_weights)
    run_cli("train", f"{name}/recipe.yaml", "--out", name)
    (metrics_file,) = Path(name).glob("logs/*/*/metrics.csv")
    rows = csv.DictReader(metrics_file.read_text().splitlines())
    assert [row["step"] for row in rows if row["loss"]] == resumed_steps

    start_weights = load_file("rl-start-policy/model.safetensors")
    expected_weights = start_weights | load_file(f"{name}-expected.safetensors")
    torch.testing.assert_close({key: last_weights[key] for key in start_weights}, expected_weights, atol=1e-5, rtol=0)
    # In the flow RL run, the validation before the first step has the best score.
    expected_final_weights = start_weights if name == "flow-rl-run" else expected_weights
    final_weights = load_file(f"{name}/policy/model.safetensors")
    final_weights = {key: final_weights[key] for key in start_weights}
    torch.testing.assert_close(final_weights, expected_final_weights, atol=1e-5, rtol=0)


def test_run_of_changed_recipe_resumes_with_command_from_error_message(stored_runs, run_cli):
    Path("changed.yaml").write_text("{extends: demo, stages: {sft: {pool: 2}}}")
    error = run_cli("train", "changed.yaml", *RUN_OVERRIDES, *DATA_OVERRIDES["run"], "--out", "run", status=2)
    run_cli(*shlex.split(error.partition("its own settings: flyvla")[2]))
    assert Path("run/stages/sft").is_dir()


def test_edited_recipe_file_is_rejected(stored_runs, run_cli):
    recipe_file = Path("run/recipe.yaml")
    recipe_file.write_text(recipe_file.read_text().replace("pool: 8", "pool: 2"))
    assert "was edited" in run_cli("train", recipe_file, "--out", "run", status=2)


def test_run_and_its_policy_keep_their_split(stored_runs, run_cli):
    expected = {"val": ["flight-3"], "unseen": ["flight-5"]}
    assert read_held_out_ids("flights-run/policy") == expected
    Path("flights").rename("moved")
    run_cli(
        "train", "flights-run/recipe.yaml", "data.root=moved", "stages.sft.optimiser.lr=1e-4", "--out", "flights-run"
    )
    assert read_held_out_ids("flights-run/policy") == expected


def test_loading_policy_of_unfinished_run_prints_warning(stored_runs, capsys):
    open_pilot("run/policy")
    assert "unfinished run: it was saved after 2 steps" in capsys.readouterr().err
