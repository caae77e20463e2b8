"""Runs every built-in recipe through the commands of its make target, at a size that takes seconds."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from flyvla.config.loader import list_builtin_recipes
from flyvla.config.schema import load_recipe

ROOT = Path(__file__).parents[1]
# The recipe whose policy each of these starts from.
START_RECIPES = {"finetune": "demo", "site": "demo", "openflyv2-rl": "openflyv2", "openflyv2-nano-rl": "openflyv2-nano"}
SETTINGS_BY_OBJECTIVE = {
    # Validation is on by default, so each recipe must be able to validate on its data.
    "sft": "{steps: 1, batch_size: 4, micro_batch_size: 2, held_out: {samples: 2, episodes: 1}}",
    "grpo": "{steps: 1, batch_size: 1, group_size: 2, held_out: null, subset: {model: null, straight_share: 0.5}}",
    "flow_rl": "{tasks: 1, batch_size: 1, group_size: 2, starts: {decisions: 2}, held_out: null}",
}
SMALL_FLOW_HEAD = "heads.flow={width: 32, depth: 1, heads: 2}"


@pytest.fixture
def openfly_override(write_openfly, tmp_path):
    """Writes one episode above the buildings, with a left turn in its middle, and rationales for two frames."""
    record = {
        "image_path": "env/a",
        "gpt_instruction": "Fly on.",
        "action": [*[1] * 12, 2, *[1] * 12, 0],
        "index_list": list(range(26)),
        "pos": [[3 * min(step, 12) + 2.598 * max(step - 13, 0), 1.5 * max(step - 13, 0), 90] for step in range(26)],
        "yaw": [0] * 13 + [0.5236] * 13,
    }
    Image.effect_noise((96, 64), 60).save(tmp_path / "frame.png")
    write_openfly(tmp_path / "OpenFly", [record], [(tmp_path / "frame.png").read_bytes()], "parquet")
    rationales = [
        {"episode": "env/a", "rationale": "So.", "frame": frame, "action": action}
        for frame, action in {0: "straight", 12: "turn left"}.items()
    ]
    (tmp_path / "rationales.json").write_text(json.dumps(rationales))
    return "data.root=OpenFly"


@pytest.fixture
def get_overrides(
    small_overrides, openfly_override, write_flights, write_site, qwen3_5, qwen3_vl, small_smolvlm, tmp_path
):
    """Returns the overrides of a recipe. They replace a pretrained trunk with a small one of the same family."""
    observation = "observation={image_size: [64, 64], max_instruction_tokens: 80, max_answer_tokens: 48}"
    city = [override for override in small_overrides if override.startswith("data.")]
    world, landmarks = write_site(tmp_path)
    nano = [*city, "observation.image_size=[128,64]"]
    smolvlm = [f"trunk={{name: {small_smolvlm}, random_weights: true}}", observation]
    questions = [override.replace("data.", "questions.city.", 1) for override in city]
    openflyv2 = [f"trunk.name={qwen3_5}", observation, SMALL_FLOW_HEAD, openfly_override, *questions]
    overrides_by_recipe = {
        **dict.fromkeys(["demo", "freefly-nano", "openflyv2-nano", "openflyv2-nano-rl"], nano),
        "site": [*(override for override in nano if "cities" not in override), world, landmarks],
        "finetune": [f"data.root={write_flights(tmp_path / 'flights', ['ash', 'elm', 'oak'])}"],
        "openfly-smol": [*smolvlm, SMALL_FLOW_HEAD, openfly_override],
        "openflyv2-smol": [*smolvlm, SMALL_FLOW_HEAD, *city],
        "freefly-smol": [*smolvlm, *city, "observation.max_answer_tokens=64"],
        "openflyv2": openflyv2,
        "openflyv2-rl": [*openflyv2, world.replace("data.world", "data.worlds.env")],
        "freefly": [
            f"trunk.name={qwen3_vl}",
            observation,
            openfly_override,
            "annotations.rationales=rationales.json",
            f"stages.grpo.rewards.grounding={{reranker: {qwen3_vl}, image_size: 64}}",
        ],
    }

    def build_overrides(recipe_name):
        overrides = overrides_by_recipe[recipe_name]
        stages = [
            f"stages.{stage_name}={SETTINGS_BY_OBJECTIVE[objective.name]}"
            for stage_name, objective in load_recipe(recipe_name, overrides).stages.items()
        ]
        return [*overrides, *stages, "eval={episodes: 1, questions: 1}", "machine={accelerator: cpu, devices: 1}"]

    return build_overrides


def list_make_commands(target, overrides):
    make_arguments = ["make", "--dry-run", "VENV=.venv", target, f"ARGS={shlex.join(overrides)}"]
    lines = subprocess.run(make_arguments, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(".venv/bin/flyvla")]


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_recipe_trains_evaluates_and_exports(name, get_overrides, run_cli, limit_rollout_steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if start_recipe := START_RECIPES.get(name):
        run_cli(*list_make_commands(start_recipe, get_overrides(start_recipe))[0])
    train_arguments, eval_arguments, export_arguments = list_make_commands(name, get_overrides(name))
    run_cli(*train_arguments)
    run_cli(*eval_arguments)
    metrics = json.loads((tmp_path / "runs" / name / "eval" / "metrics.json").read_text())
    summaries = [summary for split, summary in metrics.items() if not split.startswith("city/")]
    has_baseline = bool(start_recipe) and name != "finetune"
    assert {(summary["episodes"], "baseline" in summary["controls"]) for summary in summaries} == {(1, has_baseline)}
    # Tracing is slow, and the other recipes have the graphs of their start recipe or of bundles in other tests.
    if not start_recipe and load_recipe(name, get_overrides(name)).trunk.name != "nano":
        assert "maximum parity error" in run_cli(*export_arguments)
