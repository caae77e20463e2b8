import csv
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.loading import open_pilot
from flyvla.replies import Reply

EXAMPLES = Path(__file__).parents[1] / "examples"
# `datasets` imports torch whenever it is installed, so hide the package instead of checking sys.modules.
CLI_WITHOUT_TORCH = """
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *arguments: None if name == "torch" else find_spec(name, *arguments)
from flyvla.cli import main
main()
"""


@pytest.fixture(autouse=True)
def change_to_repository_root(monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)


def read_logged_values(run, stage, column):
    with (run / "logs" / stage / "version_0" / "metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_arc_head_trains_evaluates_and_exports(run_cli, small_overrides, tmp_path):
    assert len((EXAMPLES / "arc_head.py").read_text().splitlines()) < 60
    run_cli("train", "examples/arc_head.yaml", *small_overrides, "stages.sft.steps=30", "--out", tmp_path)
    losses = read_logged_values(tmp_path, "sft", "arc/arc")
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
    assert "--trust-code" in run_cli("eval", tmp_path / "policy", status=2)
    run_cli("export", tmp_path / "policy", "--out", tmp_path / "bundle", "--trust-code")
    # A bundle contains the head's graph, and imports nothing.
    for name, options in {"policy": ["--trust-code"], "bundle": []}.items():
        run_cli("eval", tmp_path / name, "--quick", "eval.episodes=2", *options)
    expected = read_metrics(tmp_path / "policy-eval")
    exported = read_metrics(tmp_path / "bundle-eval")
    assert exported["unseen"]["ne"] == pytest.approx(expected["unseen"]["ne"], abs=0.5)


def test_depth_head_trains_reports_metrics_and_returns_outputs(run_cli, small_overrides, limit_rollout_steps, tmp_path):
    run_cli("train", "examples/depth_head.yaml", *small_overrides, "stages.sft.steps=30", "--out", tmp_path)
    losses = read_logged_values(tmp_path, "sft", "depth/log_distance")
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:10])
    printed = run_cli("eval", tmp_path / "policy", "--quick", "eval.episodes=2", "--trust-code")
    assert 0 < read_metrics(tmp_path / "policy-eval")["unseen"]["heads"]["depth"]["relative_error"] < 5
    assert "relative_error" in printed and "relative_error" in (tmp_path / "policy-eval/report.html").read_text()

    run_cli("export", tmp_path / "policy", "--out", tmp_path / "bundle", "--trust-code")
    pilots = [open_pilot(tmp_path / "policy", trust_code=True), open_pilot(tmp_path / "bundle")]
    frame = np.random.default_rng(0).integers(256, size=(64, 128, 3), dtype=np.uint8)
    expected, exported = (pilot.step(pilot.start("Fly on."), frame).outputs["depth/distance"] for pilot in pilots)
    assert expected.shape == (4, 8) and (expected > 0).all()
    np.testing.assert_allclose(exported, expected, rtol=1e-3)

    # A bundle has no head code, so its evaluation has no head metrics, and works where torch cannot be imported.
    arguments = ["eval", tmp_path / "bundle", "--quick", "eval.episodes=1"]
    subprocess.run([sys.executable, "-c", CLI_WITHOUT_TORCH, *arguments], check=True)
    assert "heads" not in read_metrics(tmp_path / "bundle-eval")["unseen"]


def test_depth_head_fails_before_training_on_data_without_a_world(run_cli, write_flights, tmp_path):
    root = write_flights(tmp_path / "flights", ["ash", "elm", "oak"])
    overrides = [f"data={{source: flights, root: {root}}}", "heads.grounding=null", "machine.cpu_processes=1"]
    message = run_cli("train", "examples/depth_head.yaml", *overrides, "--out", tmp_path / "run", status=2)
    assert 'requests the "depth" target' in message and not (tmp_path / "run/logs").exists()


def test_swapped_head_trains_on_a_frozen_trunk(run_cli, small_overrides, trained_policy, tmp_path):
    overrides = [*small_overrides, f"start={trained_policy}", "stages.sft.steps=20"]
    run_cli("train", "examples/swapped_head.yaml", *overrides, "--out", tmp_path)
    before, after = (load_file(directory / "model.safetensors") for directory in (trained_policy, tmp_path / "policy"))
    assert {name for name in after if name in before} == {name for name in before if name.startswith("trunk")}
    assert all(torch.equal(before[name], after[name]) for name in before.keys() & after)
    losses = read_logged_values(tmp_path, "sft", "waypoint/stop")
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


def test_flow_and_dual_heads_share_a_trunk_and_both_predict_waypoints(run_cli, freefly_overrides, tmp_path):
    overrides = [override for override in freefly_overrides if "grpo" not in override]
    stages = "stages={glance: {steps: 2}, sft: {steps: 2}}"
    run_cli("train", "examples/two_heads.yaml", *overrides, stages, "--out", tmp_path)
    assert read_logged_values(tmp_path, "sft", "flow/velocity") and read_logged_values(tmp_path, "sft", "dual/text")
    pilots = [open_pilot(tmp_path / "policy", head) for head in ("flow", "dual")]
    frame = np.zeros((9, 9, 3), "uint8")
    flow, dual = (pilot.step(pilot.start("Fly on."), frame) for pilot in pilots)
    assert flow.waypoints.any() and flow.reply is None and dual.reply


def test_custom_reward_scores_completions_in_grpo(run_cli, freefly_overrides, freefly_policy, tmp_path):
    (episode,) = City(CityConfig()).sample("val", 1, 0)
    target = episode.landmarks[episode.route[0]].label
    other = next(landmark.label for landmark in episode.landmarks if landmark.label != target)
    replies = [Reply("", text, "stop") for text in (f"The {target} is far.", f"The {target}, the {other}.", None)]
    assert runpy.run_path("examples/own_reward.py")["keeps_to_the_route"](replies, [episode] * 3) == [1, -1, 0]

    overrides = [override for override in freefly_overrides if not override.startswith(("stages.glance", "stages.sft"))]
    run_cli("train", "examples/own_reward.yaml", *overrides, f"start={freefly_policy}", "--out", tmp_path)
    assert len(read_logged_values(tmp_path, "grpo", "reward/route")) == 2


def test_heads_and_memory_learn_in_a_plain_loop(capsys):
    runpy.run_path("examples/plain_loop.py")["main"](episodes=4, epochs=12)
    *losses, waypoint = capsys.readouterr().out.splitlines()
    assert float(losses[-1].split()[1]) < 0.6 * float(losses[0].split()[1])
    assert json.loads(waypoint.partition(":")[2])[0] > 1


def test_rendering_example_writes_an_animation(bundle, tmp_path):
    example = runpy.run_path("examples/film_flight.py")["main"]
    example.__globals__.update(WIDTH=64, HEIGHT=32)
    example(bundle, tmp_path / "flight.webp")
    with Image.open(tmp_path / "flight.webp") as animation:
        assert animation.n_frames > 1
