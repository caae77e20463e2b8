"""Two CPU ranks, compared with one process."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from flyvla.config.schema import load_recipe
from flyvla.policy.serialization import load_policy
from flyvla.training.runner import train

TOLERANCE = {"atol": 2e-4, "rtol": 0}
FLYVLA = [sys.executable, "-m", "flyvla"]
TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture(autouse=True)
def subprocess_environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(TEST_DIRECTORY), str(TEST_DIRECTORY.parents[1])]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.syspath_prepend(TEST_DIRECTORY)


@pytest.fixture(scope="module")
def vqa_overrides(small_overrides):
    """A step has two or three navigation micro-batches, and every other step a question. `more` has one sample."""
    return [
        *small_overrides,
        "stages.sft={steps: 4, batch_size: 9, micro_batch_size: 3, question_share: 0.06}",
        "stages.sft.held_out={samples: 7, episodes: 0, times: 2}",
        "stages.more={objective: sft, steps: 2, batch_size: 1, question_share: 0.5, memory: events, prior: motion}",
        "stages.more.held_out=null",
        "heads.language={}",
        "questions.source=city",
    ]


@pytest.fixture(scope="module")
def single_process_run(vqa_overrides, tmp_path_factory):
    return train(load_recipe("demo", vqa_overrides), tmp_path_factory.mktemp("single")).parent


def run_process(*arguments, expected_status=0):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=400)
    assert result.returncode == expected_status, result.stderr
    return result


def create_interruption(**arguments):
    return f"machine.callbacks.interruption={json.dumps({'type': 'probes:Interruption', **arguments})}"


def read_weights(directory):
    return load_file(directory / "model.safetensors")


def read_metrics(run_directory, stage_name):
    (path,) = run_directory.glob(f"logs/{stage_name}/version_*/metrics.csv")
    rows = csv.DictReader(path.read_text().splitlines())
    return [{name: float(value) for name, value in row.items() if value} for row in rows]


def assert_same_run(actual, expected, stage_names):
    for name in stage_names:
        torch.testing.assert_close(
            read_weights(actual / "stages" / name), read_weights(expected / "stages" / name), **TOLERANCE
        )
        torch.testing.assert_close(read_metrics(actual, name), read_metrics(expected, name), atol=1e-3, rtol=1e-3)


def test_ddp_under_torchrun_matches_single_process(vqa_overrides, single_process_run, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = run_process(
        *torchrun, "--nproc-per-node=2", "-m", "flyvla", "train", "demo", *vqa_overrides, "--out", tmp_path
    )
    assert result.stderr.count("in 2 processes") == 2
    assert result.stdout.count("Policy:") == 1
    assert_same_run(tmp_path, single_process_run, ["sft", "more"])
    assert read_metrics(tmp_path, "sft")[-1]["val/language/loss"] > 0


def test_fsdp_matches_single_process_and_holds_half_of_each_tensor_type(vqa_overrides, single_process_run, tmp_path):
    probe = f"machine.callbacks.memory={{type: 'probes:MemoryProbe', directory: {tmp_path}}}"
    machine = "machine={devices: 2, strategy: fsdp, activation_checkpointing: true}"
    run_process(*FLYVLA, "train", "demo", *vqa_overrides, machine, probe, "--out", tmp_path / "run")
    assert_same_run(tmp_path / "run", single_process_run, ["sft", "more"])
    for name in ("sft-0", "sft-1", "more-0", "more-1"):
        fractions = json.loads((tmp_path / f"{name}.json").read_text())
        assert fractions == pytest.approx({"parameters": 0.5, "gradients": 0.5, "optimizer": 0.5}, abs=0.01)


@pytest.mark.parametrize("strategy_name", ["ddp", "fsdp"])
def test_stock_strategy_in_user_script_matches_single_process(
    strategy_name, vqa_overrides, single_process_run, tmp_path
):
    run_process(sys.executable, TEST_DIRECTORY / "user_script.py", strategy_name, tmp_path, *vqa_overrides)
    weights = read_weights(tmp_path / "uninterrupted")
    torch.testing.assert_close(weights, read_weights(single_process_run / "stages/sft"), **TOLERANCE)
    torch.testing.assert_close(read_weights(tmp_path / "resumed"), weights, atol=0, rtol=0)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["val/loss"] == pytest.approx(read_metrics(single_process_run, "sft")[-1]["val/loss"], rel=1e-3)
    if strategy_name == "ddp":
        assert (result["backward_count"], result["reduction_count"]) == (8, 4)


def test_run_resumes_across_strategies_and_world_sizes(vqa_overrides, single_process_run, tmp_path):
    overrides = [*vqa_overrides, "machine.checkpoint_minutes=1e-9"]
    with pytest.raises(SystemExit):
        train(
            load_recipe("demo", [*overrides, create_interruption(stage="sft", step=0, signal_name="SIGTERM")]), tmp_path
        )
    fsdp_command = [*FLYVLA, "train", "demo", *overrides, "machine={devices: 2, strategy: fsdp}", "--out", tmp_path]
    # The first signal reaches only rank 1. The second leaves a checkpoint from after a validation run.
    interruption = create_interruption(stage="sft", step=1, signal_name="SIGTERM", rank=1)
    run_process(*fsdp_command, interruption, expected_status=128 + signal.SIGTERM)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["sft.distcp"]
    assert load_policy(tmp_path / "policy").trained_steps == 2
    interruption = create_interruption(stage="sft", step=3, signal_name="SIGKILL")
    run_process(*fsdp_command, interruption, expected_status=-signal.SIGKILL)
    assert load_policy(tmp_path / "policy").trained_steps == 3
    policy_directory = train(load_recipe("demo", overrides), tmp_path)
    torch.testing.assert_close(read_weights(policy_directory), read_weights(single_process_run / "policy"), **TOLERANCE)
    assert not any((tmp_path / "checkpoints").iterdir())


def test_fsdp_shards_lora_grpo_and_flow_rl(freefly_overrides, qwen3_5, tmp_path):
    overrides = [
        *freefly_overrides,
        f"trunk={{name: {qwen3_5}, lora: {{rank: 2}}}}",
        "observation={history: 0}",
        "heads.flow={width: 32, depth: 1}",
        "stages={glance: null, sft: {steps: 2, batch_size: 2, micro_batch_size: 1, optimiser: {name: adamw}}}",
        "stages.grpo={steps: 2, batch_size: 3, micro_batch_size: 1, group_size: 2, held_out: {samples: 3}}",
    ]
    train(load_recipe("freefly-nano", overrides), tmp_path / "single")
    overrides += [
        "stages.flow_rl={head: flow, tasks: 3, batch_size: 3, micro_batch_size: 2, starts: {decisions: 2}}",
        "stages.flow_rl.held_out={samples: 2, episodes: 1, times: 1, keep_best: null}",
    ]
    probe = f"machine.callbacks.memory={{type: 'probes:MemoryProbe', directory: {tmp_path}}}"
    run = tmp_path / "fsdp"
    run_process(
        *FLYVLA, "train", "freefly-nano", *overrides, "machine={devices: 2, strategy: fsdp}", probe, "--out", run
    )
    assert_same_run(run, tmp_path / "single", ["sft", "grpo"])
    before = read_weights(run / "stages/grpo")
    after = read_weights(run / "stages/flow_rl")
    changed_names = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed_names == {name for name in before if name.startswith("heads.flow.expert.")}
    assert load_policy(run / "policy").trained_steps == 8
    for name in ("grpo-0", "flow_rl-0"):
        assert max(json.loads((tmp_path / f"{name}.json").read_text()).values()) < 0.55


def test_ddp_grpo_samples_and_scores_each_prompt_once(freefly_overrides, freefly_policy, tmp_path):
    overrides = [*freefly_overrides, f"start={freefly_policy}", "stages={glance: null, sft: null}"]
    train(load_recipe("freefly-nano", overrides), tmp_path / "single")
    run_process(*FLYVLA, "train", "freefly-nano", *overrides, "machine.devices=2", "--out", tmp_path / "ddp")
    metrics = read_metrics(tmp_path / "ddp", "grpo")
    assert any("held_out/reward" in row for row in metrics)
    torch.testing.assert_close(metrics, read_metrics(tmp_path / "single", "grpo"), atol=1e-3, rtol=1e-3)


def test_ddp_flow_rl_distributes_tasks_and_validation_episodes(rl_overrides, v2_policy, tmp_path):
    def add_reward(name):
        return [
            *rl_overrides,
            f"stages.rl.rewards.record={{function: 'probes:record_task', file: {tmp_path}/{name}.txt}}",
        ]

    def read_tasks(name, process_count):
        # Each process first checks the rewards on one expert path.
        return [line.split(" ", 1) for line in (tmp_path / f"{name}.txt").read_text().splitlines()[process_count:]]

    train(load_recipe("openflyv2-nano-rl", add_reward("single")), tmp_path / "single")
    run_process(
        *FLYVLA, "train", "openflyv2-nano-rl", *add_reward("ddp"), "machine.devices=2", "--out", tmp_path / "ddp"
    )
    assert sorted(task for _, task in read_tasks("ddp", 2)) == sorted(task for _, task in read_tasks("single", 1))
    assert len({process_id for process_id, _ in read_tasks("ddp", 2)}) == 2
    initial_metrics = read_metrics(tmp_path / "ddp", "rl")[0]
    assert "val/sr" in initial_metrics
    assert initial_metrics == pytest.approx(read_metrics(tmp_path / "single", "rl")[0], abs=0.1)
    before = read_weights(v2_policy)
    after = read_weights(tmp_path / "ddp/policy")
    assert all(name.startswith("heads.flow.expert.") for name in before if not torch.equal(before[name], after[name]))


def test_distributed_evaluation_rolls_out_each_episode_once(bundle, run_cli, tmp_path):
    run_cli("eval", bundle, "eval.episodes=5", "--out", tmp_path / "1")
    run_process(*FLYVLA, "eval", bundle, "eval.episodes=5", "--devices", 2, "--out", tmp_path / "2")
    for name in ("flights.jsonl", "metrics.json"):
        assert (tmp_path / "2" / name).read_text() == (tmp_path / "1" / name).read_text()
    assert json.loads((tmp_path / "2" / "metrics.json").read_text())["unseen"]["episodes"] == 5


def test_failure_on_one_rank_ends_the_job_and_one_process_resumes_it(small_overrides, tmp_path, capfd):
    machine = "machine={devices: 2, checkpoint_minutes: 1e-9}"
    interruption = create_interruption(stage="sft", step=2, rank=1)
    arguments = [*FLYVLA, "train", "demo", *small_overrides, machine, interruption, "--out", tmp_path / "run"]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=400)
    # Lightning's launcher kills rank 0 if it notices the failure first.
    assert result.returncode in (2, -signal.SIGKILL)
    assert "An image is corrupt." in result.stderr and "Traceback" not in result.stderr

    resumed = train(load_recipe("demo", small_overrides), tmp_path / "run")
    assert "resumed from its checkpoint" in capfd.readouterr().err
    uninterrupted = train(load_recipe("demo", small_overrides), tmp_path / "uninterrupted")
    torch.testing.assert_close(read_weights(resumed), read_weights(uninterrupted), **TOLERANCE)


@pytest.fixture
def scontrol_log(tmp_path, monkeypatch):
    """Put a mock `scontrol` on the PATH, and return the file that receives its arguments."""
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/scontrol.log\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path / "scontrol.log"


def test_slurm_array_task_is_requeued_after_the_last_step_of_a_stage(
    vqa_overrides, scontrol_log, tmp_path, monkeypatch
):
    for name, value in {"JOB_ID": 9, "ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    interruption = create_interruption(stage="sft", step=3, signal_name="SIGUSR1")
    arguments = ["train", "demo", *vqa_overrides, interruption, "--out", tmp_path / "run"]
    run_process(*FLYVLA, *arguments, expected_status=128 + signal.SIGTERM)
    assert scontrol_log.read_text() == "requeue 7_2\n"
    assert [path.name for path in (tmp_path / "run/stages").iterdir()] == ["sft"]


def test_slurm_job_is_requeued_between_steps_and_resumes(small_overrides, scontrol_log, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    slurm = {
        "JOB_ID": 7,
        "JOB_NAME": "train",
        "STEP_ID": 0,
        "NTASKS": 2,
        "NTASKS_PER_NODE": 2,
        "NNODES": 1,
        "NODEID": 0,
    }
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    interruption = create_interruption(stage="sft", step=2, signal_name="SIGUSR1", rank=1)
    processes = [
        subprocess.Popen(
            [*FLYVLA, "train", "demo", *small_overrides, interruption, "--out", tmp_path / "run"],
            env=environment
            | {f"SLURM_{name}": str(value) for name, value in (slurm | {"PROCID": rank, "LOCALID": rank}).items()},
        )
        for rank in range(2)
    ]
    assert [process.wait(timeout=400) for process in processes] == [128 + signal.SIGTERM, 0]
    assert scontrol_log.read_text() == "requeue 7\n"

    resumed = train(load_recipe("demo", small_overrides), tmp_path / "run")
    assert (tmp_path / "run/logs/sft/version_1/metrics.csv").read_text().count("\n") == 1 + 3
    uninterrupted = train(load_recipe("demo", small_overrides), tmp_path / "uninterrupted")
    torch.testing.assert_close(read_weights(resumed), read_weights(uninterrupted), **TOLERANCE)
