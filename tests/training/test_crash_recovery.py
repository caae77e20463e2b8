"""A run with every objective crashes repeatedly, and still ends with the weights of an uninterrupted run."""

import csv
import multiprocessing
import signal
from pathlib import Path

import torch
from safetensors.torch import load_file

from flyvla.config.schema import load_recipe
from flyvla.policy.serialization import load_policy
from flyvla.training.runner import train

STAGE_OVERRIDES = [
    "heads.flow={width: 32, depth: 1}",
    "stages.glance=null",
    "stages.sft={steps: 6, batch_size: 4, micro_batch_size: 2}",
    "stages.sft.held_out={samples: 4, episodes: 0, times: 3, keep_best: val/loss}",
    "stages.grpo={steps: 3, batch_size: 2, beta: 1.0, held_out: null}",
    "stages.flow_rl={head: flow, tasks: 4, batch_size: 2, updates: 1, starts: {decisions: 2}, optimiser: {lr: 1e-3}}",
    "stages.flow_rl.held_out={samples: 4, episodes: 2, times: 1}",
    "machine.checkpoint_minutes=1e-9",
]
# The fault, its stage, its step counted from 0, and the number of steps that the run's policy has afterward.
# The SFT stage validates before step 0, and after steps 1, 3 and 5.
FAULTS = [
    ("kill_process", "sft", 1, 1),
    ("kill_during_validation", "sft", 1, 1),
    ("kill_during_checkpoint_write", "sft", 2, 2),
    ("limit_file_size", "sft", 3, 3),
    ("kill_between_policy_renames", "sft", 4, None),
    ("limit_file_size", "sft", 5, 4),
    ("kill_process", "grpo", 2, 8),
    ("kill_process", "flow_rl", 1, 10),
    ("kill_during_policy_write", "flow_rl", 3, 12),
]


def read_validation_losses(run_directory):
    """Return the distinct (step, loss) pairs that the SFT stage logged in all of its attempts."""
    files = run_directory.glob("logs/sft/version_*/metrics.csv")
    rows = (row for file in files for row in csv.DictReader(file.read_text().splitlines()))
    return {(int(row["step"]), float(row["val/loss"])) for row in rows if row.get("val/loss")}


def test_crashes_do_not_change_final_weights(freefly_overrides, freefly_policy, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    import fault_injection

    overrides = [override for override in freefly_overrides if not override.startswith("stages")]
    overrides += [f"start={freefly_policy}", *STAGE_OVERRIDES]
    run_directory = tmp_path / "run"
    log_file = tmp_path / "log"
    initial_step_count = load_policy(freefly_policy).trained_steps
    # The fork server imports flyvla once for all processes.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["flyvla.training.runner"])
    for fault, stage, step, expected_step_count in FAULTS:
        injector = f"{{type: 'fault_injection:FaultInjector', fault: {fault}, stage: {stage}, step: {step}}}"
        arguments = ["train", "freefly-nano", *overrides, f"machine.callbacks.fault={injector}"]
        process = context.Process(
            target=fault_injection.run_cli, args=([*arguments, "--out", str(run_directory)], log_file)
        )
        process.start()
        process.join(timeout=200)
        log = log_file.read_text()
        if fault == "limit_file_size":
            assert process.exitcode == 2 and "File too large" in log and str(run_directory) in log, log
        else:
            assert process.exitcode == -signal.SIGKILL, log
        if expected_step_count is not None:
            assert load_policy(run_directory / "policy").trained_steps == initial_step_count + expected_step_count

    directories = (run_directory, tmp_path / "uninterrupted")
    for directory in directories:
        train(load_recipe("freefly-nano", overrides), directory)
    for stage in ("sft", "grpo", "flow_rl"):
        actual, expected = (load_file(directory / "stages" / stage / "model.safetensors") for directory in directories)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    actual_losses, expected_losses = map(read_validation_losses, directories)
    assert len(expected_losses) == 4 and actual_losses == expected_losses
    assert [path.name for path in run_directory.rglob(".*")] in ([], [".lock"])
    assert not any((run_directory / "checkpoints").iterdir())
