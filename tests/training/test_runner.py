import csv
import itertools
import shutil
import signal

import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file

from flyvla.config.schema import load_recipe
from flyvla.datamodules.generation.city import City
from flyvla.errors import UserError
from flyvla.loading import open_pilot
from flyvla.policy.serialization import load_policy
from flyvla.stages.optimizer import MuonAdamW
from flyvla.stages.sft import SftStage
from flyvla.training.runner import train


def read_weights(directory):
    return load_file(directory / "model.safetensors")


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.fixture
def inject_fault(monkeypatch):
    """Applies `fault` to the losses of step `step_index`, which counts the steps of all stages from this call."""
    prepare_step = SftStage.prepare_step
    compute_losses = SftStage.compute_losses

    def patch_stage(step_index, fault):
        step_counter = itertools.count()
        is_faulty_step = False

        def count_step(stage, batch):
            nonlocal is_faulty_step
            is_faulty_step = next(step_counter) == step_index
            return prepare_step(stage, batch)

        def compute_faulty_losses(stage, assignment):
            losses = compute_losses(stage, assignment)
            return fault(losses) if is_faulty_step else losses

        monkeypatch.setattr(SftStage, "prepare_step", count_step)
        monkeypatch.setattr(SftStage, "compute_losses", compute_faulty_losses)

    return patch_stage


def raise_system_error(_):
    raise SystemError


def test_training_reduces_and_logs_loss(trained_policy):
    (log_directory,) = trained_policy.parent.glob("logs/sft/version_*")
    with (log_directory / "metrics.csv").open() as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    assert len(losses) == 40 and sum(losses[-10:]) < 0.8 * sum(losses[:10])
    assert list(log_directory.glob("events.out.tfevents*"))
    assert load_policy(trained_policy.parent / "stages" / "sft").trained_steps == 40


@pytest.mark.parametrize(("failing_step", "worker_count"), [(6, 0), (8, 1)], ids=["between stages", "in second stage"])
def test_resumed_run_matches_uninterrupted_run(
    small_overrides, tmp_path, inject_fault, capsys, failing_step, worker_count
):
    stage = "stages.more={objective: sft, steps: 4, batch_size: 4, memory: events, prior: motion, held_out: null}"
    overrides = [
        *small_overrides,
        stage,
        "heads.language={}",
        "questions.source=city",
        "machine.checkpoint_minutes=1e-9",
    ]
    expected = read_weights(train(load_recipe("demo", overrides), tmp_path / "uninterrupted"))
    inject_fault(failing_step, raise_system_error)
    with pytest.raises(SystemError):
        train(load_recipe("demo", overrides), tmp_path / "resumed")
    assert load_policy(tmp_path / "resumed" / "policy").trained_steps == failing_step

    # The run reaches this fault only if it repeats a step.
    inject_fault(10 - failing_step, raise_system_error)
    capsys.readouterr()
    resumed = train(load_recipe("demo", [*overrides, f"machine.workers={worker_count}"]), tmp_path / "resumed")
    torch.testing.assert_close(read_weights(resumed), expected, rtol=0, atol=0)
    assert load_policy(resumed).trained_steps == 10
    assert "more: 100%" in capsys.readouterr().out


def test_sigterm_saves_current_step_and_exits_with_nonzero_status(small_overrides, tmp_path, inject_fault):
    original_handler = signal.getsignal(signal.SIGTERM)
    inject_fault(2, lambda losses: signal.raise_signal(signal.SIGTERM) or losses)
    with pytest.raises(SystemExit, match="143"):
        train(load_recipe("demo", small_overrides), tmp_path)
    assert load_policy(tmp_path / "policy").trained_steps == 3
    assert signal.getsignal(signal.SIGTERM) == original_handler


def test_non_finite_loss_keeps_last_finite_policy(small_overrides, tmp_path, inject_fault):
    inject_fault(2, lambda losses: {name: loss * torch.nan for name, loss in losses.items()})
    with pytest.raises(UserError, match="not finite at step 2"):
        train(load_recipe("demo", [*small_overrides, "machine.checkpoint_minutes=1e-9"]), tmp_path)
    assert all(tensor.isfinite().all() for tensor in read_weights(tmp_path / "policy").values())


def test_run_resumes_only_with_same_recipe_and_data(small_overrides, tmp_path, inject_fault, monkeypatch):
    monkeypatch.setenv("SEED", "0")
    overrides = [*small_overrides, "data.seed=${oc.env:SEED}"]
    inject_fault(1, raise_system_error)
    with pytest.raises(SystemError):
        train(load_recipe("demo", overrides), tmp_path)
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another process"):
        train(load_recipe("demo", overrides), tmp_path)
    unfinished_files = read_files(tmp_path)

    with pytest.raises(UserError, match=r"stages\.sft\.steps was 6 and is now 7"):
        train(load_recipe("demo", [*overrides, "stages.sft.steps=7"]), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="environment variable"):
        patch.setenv("SEED", "1")
        train(load_recipe("demo", overrides), tmp_path)
    read_episodes = City.read
    with monkeypatch.context() as patch, pytest.raises(UserError, match="data have changed"):
        patch.setattr(City, "read", lambda *args: read_episodes(*args)[1:])
        train(load_recipe("demo", overrides), tmp_path)
    assert read_files(tmp_path) == unfinished_files

    train(load_recipe("demo", [*overrides, "eval.seed=9"]), tmp_path)
    finished_files = read_files(tmp_path)
    shutil.rmtree(tmp_path / "policy")
    train(load_recipe("demo", overrides), tmp_path)
    assert read_files(tmp_path) == finished_files


def test_data_cache_inside_run_directory_is_preserved(small_overrides, tmp_path):
    train(load_recipe("demo", [*small_overrides, f"data.cache={tmp_path / 'data'}", "data.episodes=2"]), tmp_path)
    assert list(tmp_path.glob("data/*/episodes.json"))


def test_recipe_adds_loggers_and_callbacks_and_invalid_ones_fail_before_training(small_overrides, tmp_path):
    logger = f"machine.loggers.copy={{type: 'lightning.pytorch.loggers:CSVLogger', save_dir: {tmp_path / 'copy'}}}"
    callback = "machine.callbacks.rates={type: 'lightning.pytorch.callbacks:LearningRateMonitor'}"
    for invalid_override, message in {
        "machine.callbacks.rates.color=red": "cannot be instantiated",
        "machine.callbacks.rates.type=CSVLogger": "needs an import path",
        "machine.loggers.copy.type=pathlib:Path": "is not a Logger",
    }.items():
        with pytest.raises(UserError, match=message):
            train(load_recipe("demo", [*small_overrides, logger, callback, invalid_override]), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    train(load_recipe("demo", [*small_overrides, logger, callback]), tmp_path / "run")
    (metrics_file,) = tmp_path.glob("copy/**/metrics.csv")
    assert "lr-Muon" in metrics_file.read_text() and "flow/velocity" in metrics_file.read_text()


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_policy_trained_in_bf16_predicts_waypoints_and_answers(v2_overrides, accelerator, tmp_path):
    machine = f"machine={{accelerator: {accelerator}, precision: bf16-mixed}}"
    pilot = open_pilot(train(load_recipe("openflyv2-nano", [*v2_overrides, machine]), tmp_path))
    mission = pilot.start("Fly on.")
    frame = Image.new("RGB", (8, 6))
    plans = [pilot.step(mission, frame, (60 * step, 0, 0, 0)) for step in range(2)]
    assert mission.event_embeddings and plans[-1].waypoints[-1, 0] > 1 and isinstance(pilot.ask(frame, "Where?"), str)


def test_optimizer_state_is_freed_before_next_stage(v2_overrides, tmp_path, monkeypatch):
    optimizers = []

    def create_optimizer(*args):
        assert not any(optimizer.state for optimizer in optimizers)
        optimizers.append(MuonAdamW(*args))
        return optimizers[-1]

    monkeypatch.setattr("flyvla.training.module.MuonAdamW", create_optimizer)
    train(load_recipe("openflyv2-nano", v2_overrides), tmp_path)
    assert len(optimizers) == 2
