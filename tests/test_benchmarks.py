import runpy
from pathlib import Path

from flyvla.policy.serialization import load_policy


def load_script(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / f"{name}.py"))


def test_ablation_trains_variants_for_equal_steps_and_caches_scores(small_overrides, tmp_path, monkeypatch):
    overrides = [*small_overrides, "stages.sft.steps=2", "eval={episodes: 2, splits: [val]}"]
    ablation = load_script("ablation")["Ablation"](tmp_path, overrides)
    scores = {name: ablation.evaluate_variant(name, seed=0) for name in ("Base", "MAM+MSP")}
    base_policy = load_policy(tmp_path / "seed-0" / "Base" / "policy")
    full_policy = load_policy(tmp_path / "seed-0" / "MAM+MSP" / "policy")
    assert base_policy.trained_steps == full_policy.trained_steps == 5
    assert base_policy.memory is None and base_policy.heads["flow"].prior is None
    assert full_policy.memory and full_policy.heads["flow"].prior
    assert scores["Base"]["val", 1] != scores["Base"]["val", 2]

    monkeypatch.setitem(ablation.evaluate_variant.__globals__, "_score_episodes", None)
    assert ablation.evaluate_variant("Base", seed=0) == scores["Base"]


def test_rl_comparison_pairs_episodes_and_caches_outcomes(rl_overrides, tmp_path, monkeypatch):
    script = load_script("rl_gain")
    overrides = [*rl_overrides, "stages.rl.held_out=null", "eval={episodes: 2, splits: [val]}"]
    comparison = script["Comparison"](tmp_path, overrides)
    recipes = {
        "Start": comparison.build_rl_recipe(),
        "RL, seed 1": comparison.build_rl_recipe(seed=1),
        "More SFT": comparison.build_sft_recipe(step_count=1),
    }
    rows = {name: comparison.measure_row(name, recipe) for name, recipe in recipes.items()}
    assert ["minutes" in row for row in rows.values()] == [False, True, True]
    monkeypatch.setitem(comparison.measure_row.__globals__, "roll_out_pilot", None)
    assert comparison.measure_row("More SFT", recipes["More SFT"]) == rows["More SFT"]

    rows["Start"]["outcomes"]["val"] = ["no stop", "no stop"]
    rows["More SFT"]["outcomes"]["val"] = ["success", "no stop"]
    assert "| 50.0 | +50.0 (+0.0 to +100.0) | 50.0 |" in script["format_table"](rows).splitlines()[-1]


def test_long_flight_prints_token_counts(capsys):
    load_script("long_flight")["main"](steps=4)
    lines = capsys.readouterr().out.splitlines()
    assert "history: 321 tokens per step" in lines
    assert "memory: 97 tokens per step" in lines


def test_full_size_trains_every_stage(v2_overrides, capsys):
    overrides = [override for override in v2_overrides if "stages" not in override]
    load_script("full_size")["main"]("openflyv2-nano", overrides)
    summaries = [line.split(" in ")[0] for line in capsys.readouterr().out.splitlines()]
    assert summaries == ["history: 2 steps", "memory: 2 steps"]


def test_reasoning_ablation_reports_paper_rows_and_caches_metrics(freefly_overrides, tmp_path, monkeypatch):
    script = load_script("reasoning_ablation")
    overrides = [
        *freefly_overrides,
        "stages={glance: {steps: 1}, sft: {steps: 1}}",
        "eval={episodes: 1, splits: [val]}",
    ]
    ablation = script["Ablation"](tmp_path, overrides)
    rows = {
        row_name: [metrics]
        for run_name in script["RUN_OVERRIDES"]
        for row_name, metrics in ablation.evaluate_run(run_name, seed=0).items()
    }
    assert [line.split(" | ")[1:3] for line in script["format_table"](rows).splitlines()[2:]] == [
        [head, name] for head in ("language", "waypoint") for name in ("SFT without thinking", "SFT, dual head", "RFT")
    ]
    assert not load_policy(tmp_path / "seed-0" / "plain" / "policy").reasoning.thinking

    monkeypatch.setitem(ablation.evaluate_run.__globals__, "evaluate", None)
    assert [ablation.evaluate_run("thinking", seed=0)["RFT"]] == rows["RFT"]
