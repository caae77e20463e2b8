import re
from types import SimpleNamespace

from flyvla.config.schema import load_recipe
from flyvla.training.dry_run import estimate_stages


def test_dry_run_times_every_objective_and_writes_no_run(run_cli, freefly_overrides, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("flyvla.training.dry_run.MIN_TIMED_SECONDS", 0.01)
    stages = "stages={glance: null, sft: {steps: 100000}, flow_rl: {head: flow, batch_size: 2, starts: {decisions: 2}}}"
    output = run_cli(
        "train", "freefly-nano", *freefly_overrides, "heads.flow={width: 32, depth: 1}", stages, "--dry-run"
    )
    step_counts = re.findall(r"Stage (\w+): ([\d,]+) steps", output)
    assert step_counts == [("sft", "100,000"), ("grpo", "2"), ("flow_rl", "8,000")]
    assert output.count("s per step, so about") == 3 and "Total: about" in output
    assert "of 12 episodes" in output and "Rewards: format" in output and "2,000 rounds" in output
    assert not any(tmp_path.iterdir())


def test_estimate_excludes_warm_up_step(small_overrides, monkeypatch):
    timestamps = iter([0, 50, 51, 52])
    monkeypatch.setattr("flyvla.training.dry_run.time", SimpleNamespace(perf_counter=lambda: next(timestamps)))
    (estimate,) = estimate_stages(load_recipe("demo", [*small_overrides, "stages.sft.steps=90"]))
    assert "1 s per step, so about 0:01:30" in str(estimate)


def test_dry_run_fails_when_simulator_is_unreachable(run_cli, small_overrides, monkeypatch):
    monkeypatch.setattr("flyvla.training.dry_run.MIN_TIMED_SECONDS", 0.01)
    stages = "stages.flow_rl={held_out: null}"
    load_recipe("demo", small_overrides).data.build().read("train")

    def raise_connection_error(*_):
        raise ConnectionRefusedError("The simulator is not running")

    monkeypatch.setattr("flyvla.worlds.rendering.mesh.MeshWorld.render", raise_connection_error)
    assert "simulator is not running" in run_cli("train", "demo", *small_overrides, stages, "--dry-run", status=2)
