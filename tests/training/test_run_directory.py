"""The recipe, data and policy changes that a resumed run accepts or rejects."""

import csv
import json
import shutil
import signal
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from flyvla.config.schema import load_recipe
from flyvla.errors import UserError
from flyvla.policy.serialization import load_policy
from flyvla.stages.sft import SftConfig, SftStage
from flyvla.training.runner import train

TINY_OVERRIDES = [
    "trunk.nano={width: 16, depth: 1, vision_width: 8, head_size: 8, patch: 4, vocabulary: 300}",
    "observation.image_size=[32,16]",
    "heads={flow: {width: 8, depth: 1, heads: 1}, grounding: null}",
    "data={source: flights, root: flights}",
    "stages.sft={steps: 4, batch_size: 4, micro_batch_size: 4, mirror: false, held_out: null}",
    "machine={accelerator: cpu, cpu_processes: 1}",
]


@pytest.fixture(autouse=True)
def flight_logs(write_flights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_flights(Path("flights"), ["ash", "elm", "fir", "oak"])


def run_training(*overrides, output_directory="run"):
    return train(load_recipe("demo", [*TINY_OVERRIDES, *overrides]), output_directory)


def interrupt_training(*overrides, output_directory="run"):
    """Leave a checkpoint after 2 steps."""
    prepare_step = SftStage.prepare_step

    def send_sigterm(stage, batch):
        if batch.index == 1:
            signal.raise_signal(signal.SIGTERM)
        return prepare_step(stage, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(SftStage, "prepare_step", send_sigterm)
        run_training(*overrides, output_directory=output_directory)


def read_weights(directory):
    return load_file(Path(directory, "model.safetensors"))


def read_learning_rates(run_directory, version):
    with Path(run_directory, f"logs/sft/version_{version}/metrics.csv").open() as file:
        return [float(row["lr"]) for row in csv.DictReader(file)]


def test_changed_learning_rate_is_applied_and_is_recorded():
    run_training(output_directory="reference")
    interrupt_training()
    run_training("stages.sft.optimiser.lr=5e-4")
    expected = [rate / 10 for rate in read_learning_rates("reference", 0)[2:]]
    assert read_learning_rates("run", 1) == pytest.approx(expected)
    change = {"step": 2, "key": "stages.sft.optimiser.lr", "old": 5e-3, "new": 5e-4}
    assert json.loads(Path("run/run.json").read_text())["changes"] == [change]
    assert load_recipe("run/policy/recipe.yaml").stages["sft"].config.optimiser.lr == 5e-4


@pytest.mark.parametrize(("old", "new"), [("null", "5.000001e-3"), ("5.000001e-3", "null")])
def test_optimizer_state_is_kept_when_trunk_lr_is_added_or_removed(old, new):
    expected = read_weights(run_training(output_directory="reference"))
    interrupt_training(f"stages.sft.optimiser.trunk_lr={old}")
    resumed = read_weights(run_training(f"stages.sft.optimiser.trunk_lr={new}"))
    torch.testing.assert_close(resumed, expected, atol=1e-4, rtol=0)


def test_run_resumes_with_smaller_micro_batches_moved_data_and_excluded_flight(write_flights):
    interrupt_training("data.held_out={val: null, unseen: [oak]}")
    write_flights(Path("flights"), ["broken"])
    Path("flights/broken/poses.csv").unlink()
    Path("flights").rename("moved")
    changes = ["stages.sft.micro_batch_size=1", "data.root=moved", "data.exclude=[broken]"]
    run_training("data.held_out={val: null, unseen: [oak]}", *changes)
    assert len(read_learning_rates("run", 1)) == 2
    recorded = {change["key"] for change in json.loads(Path("run/run.json").read_text())["changes"]}
    assert recorded == {change.partition("=")[0] for change in changes}


@pytest.mark.parametrize(
    "change",
    ["stages.sft.batch_size=2", "observation.history=1", "heads.more={type: flow}", "data.held_out.test=[oak]"],
)
def test_other_changes_are_rejected_with_their_key(change):
    interrupt_training()
    with pytest.raises(UserError, match=f"another recipe .*{change.partition('.')[0]}"):
        run_training(change)


def test_new_fields_and_new_defaults_do_not_change_a_run(monkeypatch):
    @dataclass
    class FutureConfig(SftConfig):
        neighbours: int = 2
        added: dict[str, int] = field(default_factory=lambda: {"count": 1})

    expected = read_weights(run_training(output_directory="reference"))
    interrupt_training()
    monkeypatch.setattr(SftStage, "Config", FutureConfig)
    with pytest.raises(UserError, match=r"added\.count was 1 and is now 2"):
        run_training("stages.sft.added.count=2")
    torch.testing.assert_close(read_weights(run_training()), expected, atol=0, rtol=0)
    run_training()


def test_finished_run_rejects_changed_data_and_learning_rate(write_flights):
    run_training()
    with pytest.raises(UserError, match=r"optimiser\.lr was"):
        run_training("stages.sft.optimiser.lr=1e-4")
    write_flights(Path("flights"), [f"added-{index}" for index in range(5)])
    with pytest.raises(UserError, match="data have changed"):
        run_training()


def test_finished_run_with_several_stages_is_left_unchanged(freefly_overrides, freefly_policy):
    policy = freefly_policy
    before = {file: file.stat().st_mtime_ns for file in policy.parent.rglob("*")}
    assert train(load_recipe("freefly-nano", freefly_overrides), policy.parent) == policy
    assert {file: file.stat().st_mtime_ns for file in policy.parent.rglob("*")} == before


def test_user_files_in_policy_directory_are_preserved():
    interrupt_training()
    user_files = {".DS_Store": "finder", "README.md": "Our card.", "notes/config.json": "{}"}
    Path("run/policy/notes").mkdir()
    for name, text in user_files.items():
        Path("run/policy", name).write_text(text)
    Path("run/policy/.DS_Store").chmod(0o400)
    policy = run_training("machine.checkpoint_minutes=1e-9")
    assert {name: (policy / name).read_text() for name in user_files} == user_files
    assert load_policy(policy).trained_steps == 4


def test_start_policy_can_be_moved_but_not_replaced():
    first_policy = run_training(output_directory="first")
    second_policy = run_training("seed=1", output_directory="second")
    shutil.copytree(first_policy, "start")
    interrupt_training("start=start")
    Path("start").rename("moved")
    shutil.copytree(second_policy, "start")
    with pytest.raises(UserError, match="start is not the policy that run started from"):
        run_training("start=start")
    assert load_policy(run_training("start=moved")).trained_steps == 8


def test_starting_from_policy_of_unfinished_run_prints_warning(capsys):
    interrupt_training()
    shutil.copytree("run/policy", "copy")
    capsys.readouterr()
    run_training("start=copy", output_directory="next")
    assert "copy is from an unfinished run: it was saved after 2 steps" in capsys.readouterr().err
    load_policy("next/policy")
    assert "unfinished" not in capsys.readouterr().err
