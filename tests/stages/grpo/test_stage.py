import csv
import sys
import types

import pytest
import torch
from safetensors.torch import load_file

from flyvla.config.schema import load_recipe
from flyvla.errors import UserError
from flyvla.stages.grpo.stage import GrpoStage
from flyvla.training.runner import train


@pytest.fixture
def create_recipe(freefly_overrides, freefly_policy):
    """Creates a recipe with only a GRPO stage, which starts from the SFT stage's policy."""

    def create_grpo_recipe(*overrides):
        grpo_only = [f"start={freefly_policy.parent / 'stages' / 'sft'}", "stages.glance=null", "stages.sft=null"]
        return load_recipe("freefly-nano", [*freefly_overrides, *grpo_only, *overrides])

    return create_grpo_recipe


@pytest.fixture
def user_rewards(monkeypatch):
    """An empty module that recipes can import as `user_rewards`."""
    module = types.ModuleType("user_rewards")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def read_weights(directory):
    return load_file(directory / "model.safetensors")


def read_metric(run_directory, name):
    with (run_directory / "logs" / "grpo" / "version_0" / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


@pytest.mark.parametrize("weight", [0, 0.1])
def test_only_language_and_waypoint_parameters_train(weight, create_recipe, freefly_policy, tmp_path):
    before = read_weights(freefly_policy.parent / "stages" / "sft")
    after = read_weights(train(create_recipe(f"stages.grpo.waypoint_weight={weight}"), tmp_path))
    changed_names = {name for name in before if not torch.equal(before[name], after[name])}
    language_names = {name for name in before if "language_model" in name or "lm_head" in name}
    head_names = {name for name in before if name.startswith(("heads.dual.readout", "heads.dual.q", "heads.dual.log"))}
    assert changed_names == language_names | (head_names if weight else set())


def test_user_reward_increases_when_combined_with_trl_rewards(create_recipe, user_rewards, tmp_path):
    async def reward_right_turns(completions, log_metric, **_):
        log_metric("completion_count", len(completions))
        return [float("right" in completion[0]["content"]) for completion in completions]

    user_rewards.reward_right_turns = reward_right_turns
    rewards = {
        **dict.fromkeys(["action", "grounding", "length"], "null"),
        "right": "{function: 'user_rewards:reward_right_turns', weight: 2}",
        "think": "{function: 'trl.rewards:think_format_reward'}",
        "long": "{function: 'trl.rewards:get_soft_overlong_punishment', max_completion_len: 40, soft_punish_cache: 5}",
    }
    overrides = [f"stages.grpo.rewards.{name}={section}" for name, section in rewards.items()]
    settings = "stages.grpo={steps: 12, held_out: {samples: 32}, optimiser: {lr: 2e-3}}"
    train(create_recipe(*overrides, settings), tmp_path)
    before, after = read_metric(tmp_path, "held_out/reward/right")
    assert after > before + 0.2
    assert min(read_metric(tmp_path, "held_out/reward/think")) > 0.5
    assert set(read_metric(tmp_path, "completion_count")) == {8}


def test_constant_rewards_keep_weights_finite(create_recipe, user_rewards, tmp_path):
    user_rewards.constant = lambda completions, **_: [0.3] * len(completions)
    rewards = (
        "{format: null, action: null, grounding: null, length: null, constant: {function: 'user_rewards:constant'}}"
    )
    weights = read_weights(train(create_recipe(f"stages.grpo.rewards={rewards}"), tmp_path))
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert read_metric(tmp_path, "policy") == [0, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: 1 / 0, 'reward "invalid" failed: ZeroDivisionError'),
        (lambda missing, **_: missing, 'reward "invalid" failed: TypeError.*missing'),
        (lambda **_: [1.0, 2.0], 'reward "invalid" returned 2 scores for 1'),
        (lambda **_: [float("nan")], 'reward "invalid" returned a score that is not finite'),
        (lambda completions: [1.0], "rewards.invalid: user_rewards:invalid does not make a reward"),
    ],
)
def test_invalid_reward_is_reported_before_training(function, message, freefly_overrides, user_rewards, tmp_path):
    user_rewards.invalid = function
    override = "stages.grpo.rewards.invalid.function=user_rewards:invalid"
    with pytest.raises(UserError, match=message):
        train(load_recipe("freefly-nano", [*freefly_overrides, override]), tmp_path)
    assert not any(tmp_path.iterdir())


def test_reward_error_during_training_names_the_reward(create_recipe, user_rewards, tmp_path):
    user_rewards.late = lambda completions, trainer_state, **_: [1 / (1 - trainer_state.global_step)] * len(completions)
    with pytest.raises(UserError, match='reward "late" failed: ZeroDivisionError'):
        train(create_recipe("stages.grpo.rewards.late.function=user_rewards:late"), tmp_path)


def test_resumed_stage_matches_uninterrupted_stage(create_recipe, tmp_path, monkeypatch):
    settings = "stages.grpo={steps: 4, beta: 1.0, optimiser: {lr: 1e-3}}"
    recipe = create_recipe(settings, "machine.checkpoint_minutes=1e-9")
    expected = read_weights(train(recipe, tmp_path / "uninterrupted"))
    prepare_step = GrpoStage.prepare_step

    def prepare_allowed_step(stage, batch):
        if batch.index not in allowed_steps:
            raise SystemError
        return prepare_step(stage, batch)

    monkeypatch.setattr(GrpoStage, "prepare_step", prepare_allowed_step)
    allowed_steps = range(2)
    with pytest.raises(SystemError):
        train(recipe, tmp_path / "resumed")
    allowed_steps = range(2, 4)
    torch.testing.assert_close(read_weights(train(recipe, tmp_path / "resumed")), expected, atol=0, rtol=0)


def test_grpo_requires_reasoning_head(small_overrides, tmp_path):
    with pytest.raises(UserError, match="GRPO needs a head that writes a completion"):
        train(load_recipe("demo", [*small_overrides, "stages.grpo={}"]), tmp_path)
