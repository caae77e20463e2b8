import copy
import csv

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from flyvla.config.schema import load_recipe
from flyvla.datamodules.generation.city import City
from flyvla.errors import UserError
from flyvla.policy.serialization import load_policy
from flyvla.stages.flow_rl.stage import FlowRlStage
from flyvla.stages.validation import RolloutValidator
from flyvla.training.builder import build_stages
from flyvla.training.module import PolicyModule
from flyvla.training.runner import train
from flyvla.trunks.base import Trunk
from flyvla.worlds.rendering.mesh import MeshWorld


@pytest.fixture
def create_recipe(rl_overrides):
    return lambda *overrides: load_recipe("openflyv2-nano-rl", [*rl_overrides, *overrides])


def read_weights(directory):
    return load_file(directory / "model.safetensors")


def read_metric(run_directory, name):
    with (run_directory / "logs" / "rl" / "version_0" / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def reward_altitude(rollout, scale=1.0):
    return scale * rollout.flight.poses[-1, 2]


def return_nan(rollout):
    return np.nan


def test_only_expert_trains_and_each_round_starts_at_ratio_one(create_recipe, v2_policy, tmp_path):
    user_reward = f"stages.rl.rewards.altitude={{function: '{__name__}:reward_altitude', scale: 0.01}}"
    recipe = create_recipe("stages.rl.held_out=null", user_reward)
    before = read_weights(v2_policy)
    after = read_weights(train(recipe, tmp_path))
    assert before.keys() == after.keys()
    changed_names = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed_names == {name for name in before if name.startswith("heads.flow.expert.")}

    assert [gap == 0 for gap in read_metric(tmp_path, "ratio_gap")] == [True, False, False, False] * 2
    assert [kl == 0 for kl in read_metric(tmp_path, "divergence")] == [True] + [False] * 7
    expected_rewards = sum(
        section.get("weight", 1) * np.array(read_metric(tmp_path, f"reward/{name}"))
        for name, section in recipe.stages["rl"].config.rewards.items()
    )
    assert read_metric(tmp_path, "reward") == pytest.approx(expected_rewards, abs=1e-5)
    assert min(read_metric(tmp_path, "reward/altitude")) > 0.1


def test_trunk_runs_once_per_observation_and_not_during_updates(create_recipe, monkeypatch):
    _, module = build_stages(create_recipe()).pop()
    stage = module.stage
    row_counts = []
    frame_counts = []
    forward = Trunk.forward
    render = MeshWorld.render
    monkeypatch.setattr(Trunk, "forward", lambda *args: row_counts.append(len(args[1].mask)) or forward(*args))
    monkeypatch.setattr(MeshWorld, "render", lambda *args: frame_counts.append(len(args[1])) or render(*args))
    stage.setup_training()
    stage.prepare_step(stage.load_batch(0))
    rollout_row_counts = list(row_counts)
    # The first call encodes each task's instruction.
    assert row_counts[0] == stage.config.batch_size and sum(row_counts[1:]) == sum(frame_counts)

    row_counts.clear()
    for step in range(stage.steps_per_round):
        for assignment in stage.prepare_step(stage.load_batch(step)):
            stage.compute_losses(assignment)
    assert row_counts == rollout_row_counts


@pytest.mark.parametrize("best_index", range(3))
def test_stage_keeps_weights_with_best_success_rate(create_recipe, tmp_path, monkeypatch, best_index):
    validated_weights = []
    compute_metrics = RolloutValidator.compute_metrics

    def record_weights(pilot, *args, **kwargs):
        head = pilot.backend.graphs["step"].policy.heads["flow"]
        validated_weights.append(head.expert.action_out.weight.clone())
        # Validation uses the inference sampler, not the stochastic one.
        assert pilot.noise_shape == (12, 4) and head.config.steps == 1
        return []

    def compute_mock_metrics(*args):
        compute_metrics(*args)
        return {"sr": 50.0 + (len(validated_weights) == best_index + 1), "ne": 9.0}

    monkeypatch.setattr("flyvla.stages.validation.roll_out_pilot", record_weights)
    monkeypatch.setattr(RolloutValidator, "compute_metrics", compute_mock_metrics)
    final_weight = read_weights(train(create_recipe(), tmp_path))["heads.flow.expert.action_out.weight"]
    matches = [torch.equal(final_weight, weight) for weight in validated_weights]
    assert matches == [index == best_index for index in range(3)]


@pytest.mark.parametrize("failing_step", [4, 6], ids=["between rounds", "within a round"])
def test_resumed_stage_matches_uninterrupted_stage(create_recipe, tmp_path, monkeypatch, failing_step):
    recipe = create_recipe("machine.checkpoint_minutes=1e-9")
    prepare_step = FlowRlStage.prepare_step
    on_train_end = PolicyModule.on_train_end
    final_states = []

    def prepare_allowed_step(stage, batch):
        if batch.index not in allowed_steps:
            raise SystemError
        return prepare_step(stage, batch)

    def record_final_state(module):
        """Record the last weights, since the best ones may be from before the interruption."""
        state = [module.stage.state_dict(), module.get_trained_parameters(), vars(module.best_weights)]
        final_states.append(copy.deepcopy(state))
        on_train_end(module)

    monkeypatch.setattr(PolicyModule, "on_train_end", record_final_state)
    expected = read_weights(train(recipe, tmp_path / "uninterrupted"))

    monkeypatch.setattr(FlowRlStage, "prepare_step", prepare_allowed_step)
    allowed_steps = range(failing_step)
    with pytest.raises(SystemError):
        train(recipe, tmp_path / "resumed")
    allowed_steps = range(failing_step, 8)
    torch.testing.assert_close(read_weights(train(recipe, tmp_path / "resumed")), expected, rtol=0, atol=0)
    expected_state, resumed_state = final_states
    torch.testing.assert_close(resumed_state, expected_state, rtol=0, atol=0)


def test_stage_inherits_history_from_preceding_sft_stage(small_overrides, tmp_path):
    stages = ["stages.sft.history=1", "stages.flow_rl={tasks: 2, batch_size: 2, held_out: null}"]
    recipe = load_recipe("demo", [*small_overrides, *stages, "heads.flow.yaw=true", "waypoints.spacing=null"])
    policy = load_policy(train(recipe, tmp_path))
    assert (policy.config.observation.history, policy.trained_steps) == (1, 10)


def test_missing_world_is_reported_before_training(small_overrides, tmp_path, monkeypatch):
    recipe = load_recipe("demo", [*small_overrides, "stages.flow_rl={}"])
    City(recipe.data.config).read("train")
    monkeypatch.setattr(City, "get_instructions", lambda _: ["Fly."])
    monkeypatch.setattr(City, "world", lambda *_: None)
    with pytest.raises(UserError, match="no world for the scene city-train"):
        train(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("start=null", "needs a trained policy"),
        ("start=nowhere", "start: nowhere does not exist"),
        ("heads.more={type: flow}", "cannot train new modules"),
        ("stages.rl.group_size=1", "at least 2"),
        ("stages.rl.flow_times=[1, 1]", "must fall from 1"),
        ("stages.rl.starts.shares.trun=1", 'Did you mean "turn"'),
        ("stages.rl.explores.turn=[]", "would be identical"),
        ("stages.rl.held_out.splits=[test]", 'Unknown split "test"'),
        ("stages.rl.rewards.progres={}", 'Did you mean "progress"'),
        ("stages.rl.rewards.progress.scale=2", '"progress" failed.*scale'),
        (f"stages.rl.rewards.invalid.function={__name__}:return_nan", '"invalid" failed: it gave nan'),
    ],
)
def test_invalid_setting_is_reported_before_training(create_recipe, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        train(create_recipe(override), tmp_path / "run")
    assert not (tmp_path / "run").exists()
