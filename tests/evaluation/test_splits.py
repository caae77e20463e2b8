import json
from pathlib import Path

import pytest

TINY_OVERRIDES = [
    "trunk.nano={width: 16, depth: 1, vision_width: 8, head_size: 8, patch: 4, vocabulary: 300}",
    "observation.image_size=[32,16]",
    "heads={flow: {width: 8, depth: 1, heads: 1}, grounding: null}",
    "stages.sft={steps: 1, batch_size: 2, mirror: false}",
    "machine={accelerator: cpu, cpu_processes: 1}",
]


def test_training_episodes_are_excluded_from_held_out_splits(run_cli, write_flights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_flights(Path("flights"), ["ash", "elm", "fir", "oak"])
    data_override = "data={source: flights, root: flights, held_out: {val: null, unseen: [fir, oak]}}"
    run_cli("train", "demo", *TINY_OVERRIDES, data_override, "--out", "first")
    # The second policy inherits elm from the first, and then ash is renamed.
    run_cli(
        "train",
        "demo",
        *TINY_OVERRIDES,
        data_override,
        "data.held_out.unseen=[elm, oak]",
        "start=first/policy",
        "--out",
        "second",
    )
    Path("flights/ash").rename("flights/yew")

    run_cli("eval", "second/policy", "data.held_out.unseen=[elm, oak, yew]", "eval.splits=[unseen, train]")
    metrics = json.loads(Path("second/policy-eval/metrics.json").read_text())
    assert (metrics["unseen"]["episodes"], metrics["train"]["episodes"]) == (1, 1)
    assert metrics["unseen"]["left_out"] == {"trained_on": 2}
    assert "was trained on all 1 episodes" in run_cli("eval", "second/policy", "data.held_out.unseen=[elm]", status=2)


def test_mixture_split_reports_unsampled_episodes(run_eval, write_flights, tmp_path):
    root = write_flights(tmp_path / "flights", "abcd")
    source = f"{{source: flights, root: {root}, held_out: {{unseen: [a, b, c], val: null}}}}"
    data_override = f"data={{source: mix, sources: {{custom: {source}}}, weights: {{custom: 1}}}}"
    metrics, _ = run_eval(data_override, "questions=null", "eval.splits=[custom/unseen]", "eval.episodes=1")
    assert metrics["custom/unseen"]["left_out"] == {"not_sampled": 2}


def test_scene_filter_matches_per_scene_metrics(trained_policy, run_cli, tmp_path):
    quick_arguments = ["--quick", "eval.episodes=12", "--out", tmp_path]
    assert "city-val-0-1" in run_cli("eval", trained_policy, "eval.splits=[val]", *quick_arguments)
    unfiltered = json.loads((tmp_path / "metrics.json").read_text())["val"]
    assert [summary["episodes"] for summary in unfiltered["by_scene"].values()] == [10, 2]
    assert not unfiltered["controls"]

    arguments = ["eval.splits=[val,unseen]", *quick_arguments]
    run_cli("eval", trained_policy, "eval.scenes=[city-val-0-1]", *arguments)
    (filtered,) = json.loads((tmp_path / "metrics.json").read_text()).values()
    assert filtered["episodes"] == 2
    assert filtered["ne"] == pytest.approx(unfiltered["by_scene"]["city-val-0-1"]["ne"], abs=0.5)
    assert 'Did you mean "city-val-0-' in run_cli(
        "eval", trained_policy, "eval.scenes=[city-val-0]", *arguments, status=2
    )
