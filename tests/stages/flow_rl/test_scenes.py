"""The `openflyv2-rl` recipe on data in OpenFly's layout, which has several scenes and no validation split."""

import io
import itertools
import json
import socket
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from flyvla.config.schema import load_recipe
from flyvla.policy.serialization import save_policy
from flyvla.stages.flow_rl.scenes import schedule_simulators
from flyvla.training.builder import build_stages
from flyvla.training.runner import train
from flyvla.worlds.simulators.base import stop_launched_simulator

SIMULATOR = Path(__file__).parents[3] / "benchmarks/simulator.py"
# Each scene has a distinct altitude, so a pose in a simulator's log identifies the scene of its episode.
ALTITUDES = {"env_a": 300, "env_b": 900, "env_unavailable": 1500}


@pytest.fixture
def load_small_recipe(write_openfly, qwen3_5, tmp_path):
    records = [
        {
            "image_path": f"{scene}/{index}",
            "gpt_instruction": "Fly on.",
            "action": [1] * 12 + [0],
            "index_list": list(range(13)),
            "pos": [[3 * step, 10 * index, altitude] for step in range(13)],
            "yaw": [0] * 13,
        }
        for index in range(10)
        for scene, altitude in ALTITUDES.items()
    ]
    Image.new("RGB", (64, 36)).save(frame := io.BytesIO(), "PNG")
    write_openfly(tmp_path / "OpenFly", records, [frame.getvalue()], "parquet")
    overrides = [
        f"data.root={tmp_path / 'OpenFly'}",
        f"trunk.name={qwen3_5}",
        "observation={image_size: [64, 64], max_instruction_tokens: 80, max_answer_tokens: 48}",
        "heads={flow: {width: 32, depth: 1, heads: 2}, language: null}",
        "questions=null",
        "machine={accelerator: cpu, devices: 1, workers: 0}",
    ]
    parent = load_recipe("openflyv2", overrides)
    save_policy(build_stages(parent).pop()[1].policy, tmp_path / "start", parent.to_yaml())
    stage = "stages.rl={tasks: 4, batch_size: 1, group_size: 2, updates: 1, epochs: 1, starts: {decisions: 3}}"
    return lambda *extra_overrides: load_recipe(
        "openflyv2-rl", [*overrides, f"start={tmp_path / 'start'}", stage, *extra_overrides]
    )


def test_validation_episodes_are_excluded_from_training_tasks(load_small_recipe, write_site, tmp_path, capsys):
    world = write_site(tmp_path)[0]
    recipe = load_small_recipe(*(world.replace("data.world", f"data.worlds.{scene}") for scene in ("env_a", "env_b")))
    stage = build_stages(recipe).pop()[1].stage
    validation_ids = {episode.id for episode in stage.rollout_validator.episodes}
    task_ids = {episode.id for points in stage.task_sampler.start_points.values() for episode, _ in points}
    assert sorted(episode.scene for episode in stage.rollout_validator.episodes) == ["env_a", "env_b"]
    assert len(task_ids) == 18 and not task_ids & validation_ids
    output = " ".join(capsys.readouterr().err.split())
    assert "20 of 30 training episodes" in output and "no world for: env_unavailable" in output


def test_scenes_on_one_port_are_launched_sequentially(load_small_recipe, tmp_path, capsys, request):
    request.addfinalizer(stop_launched_simulator)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    worlds = {}
    for scene in ("env_a", "env_b"):
        command = [sys.executable, SIMULATOR, "airsim", tmp_path / scene, "--port", port, "--size", 64, 36]
        worlds[scene] = {"type": "airsim", "port": port, "command": list(map(str, command))}
    stage = "stages.rl={scene_cycles: 1, held_out: {times: 1}}"
    train(load_small_recipe(f"data.worlds={json.dumps(worlds)}", stage), tmp_path / "run")

    for scene in worlds:
        requests = map(json.loads, (tmp_path / scene).read_text().splitlines())
        altitudes = [-request[3][0]["position"]["z_val"] for request in requests if request[2] == "simSetVehiclePose"]
        assert altitudes and all(abs(altitude - ALTITUDES[scene]) < 300 for altitude in altitudes)
    output = " ".join(capsys.readouterr().err.split())
    # Each scene starts once for the first validation, once for training and once for the last validation.
    assert output.count("Starting the simulator") == 6
    assert "does not check training rollouts for collisions in: env_a, env_b" in output


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=12), st.integers(1, 300), st.integers(1, 8))
def test_rounds_are_proportional_to_weights_and_grouped_by_scene(weights, round_count, cycle_count):
    schedule = schedule_simulators(dict(enumerate(weights)), round_count, cycle_count)
    counts = Counter(schedule)
    assert len(schedule) == round_count
    assert all(abs(counts[key] - round_count * weight / sum(weights)) < 1.001 for key, weight in enumerate(weights))
    assert len(list(itertools.groupby(schedule))) <= cycle_count * len(weights)
