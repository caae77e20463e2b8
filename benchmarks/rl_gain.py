"""Compares flow RL with an equal time of further SFT, from the `openflyv2-nano` policy, paired by episode."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import torch
import typer

from flyvla.config.evaluation import DEFAULT_EPISODE_COUNT
from flyvla.config.schema import Recipe, load_recipe
from flyvla.errors import exit_on_user_error
from flyvla.evaluation.metrics import compare_successes, format_estimate
from flyvla.evaluation.rollout import roll_out_pilot
from flyvla.loading import open_pilot
from flyvla.protocols import DEFAULT_PROTOCOL, FAILURES, PROTOCOLS
from flyvla.storage.files import read_json, write_json, write_text
from flyvla.training.runner import train

START_ROW = "Start"
# One process per run: Lightning's launcher would rerun this script.
DEFAULT_OVERRIDES = ["eval={splits: [hard, unseen], episodes: 1000}", "machine.devices=1"]


@dataclass(frozen=True)
class Comparison:
    """Each method caches its result in `output_directory`, so that a rerun resumes."""

    output_directory: Path
    overrides: list[str]

    def build_rl_recipe(self, seed: int = 0) -> Recipe:
        """Return the flow RL recipe with `seed`."""
        return load_recipe("openflyv2-nano-rl", [*DEFAULT_OVERRIDES, *self.overrides, f"seed={seed}"])

    def build_sft_recipe(self, step_count: int) -> Recipe:
        """Return a recipe that repeats the last SFT stage for `step_count` steps, with another sample order."""
        common_overrides = [override for override in self.overrides if not override.startswith("stages")]
        stages = f"stages={{history: null, memory: {{steps: {step_count}, held_out: null}}}}"
        start = f"start={self.build_rl_recipe().start}"
        return load_recipe("openflyv2-nano", [*DEFAULT_OVERRIDES, *common_overrides, start, "seed=100", stages])

    def measure_row(self, name: str, recipe: Recipe) -> dict:
        """Train `recipe` for the row `name`. Return its CPU minutes, and the outcome of each episode by split."""
        run_directory = self.output_directory / name.lower().replace(",", "").replace(" ", "-")
        timing_path = run_directory.with_suffix(".json")
        policy_directory = Path(str(recipe.start))
        if name != START_ROW:
            is_resumed = run_directory.exists()
            start_time = time.process_time()
            policy_directory = train(recipe, run_directory)
            if not is_resumed:
                write_json(timing_path, {"minutes": (time.process_time() - start_time) / 60})
        outcomes = {
            split: self._evaluate_split(policy_directory, recipe, split=split, run_name=run_directory.name)
            for split in recipe.eval.splits
        }
        return {**(read_json(timing_path) if timing_path.exists() else {}), "outcomes": outcomes}

    def _evaluate_split(self, policy_directory: Path, recipe: Recipe, split: str, run_name: str) -> list[str]:
        config = recipe.eval
        source = recipe.data.build()
        cache_key = f"{run_name}-{split}-{config.episodes}-{config.seed}-{config.protocol}"
        cache_path = self.output_directory / "cells" / f"{cache_key}.json"
        if not cache_path.exists():
            episodes = source.sample(split, config.episodes or DEFAULT_EPISODE_COUNT, config.seed)
            rollouts = roll_out_pilot(
                pilot=open_pilot(policy_directory),
                episodes=episodes,
                worlds=source.get_worlds(episodes),
                batch_size=config.batch_size,
                seed=config.seed,
                description=cache_key,
            )
            protocol = PROTOCOLS[config.protocol or DEFAULT_PROTOCOL]
            outcomes = [protocol.score(rollout.episode, rollout.flight).outcome for rollout in rollouts]
            write_json(cache_path, {"outcomes": outcomes})
        return read_json(cache_path)["outcomes"]


def main(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    output_directory: Annotated[Path, typer.Option("--out")] = Path("runs/rl-gain"),
    seeds: Annotated[list[int], typer.Option("--seed")] = [0, 1],  # noqa: B006
    sft_steps: Annotated[int, typer.Option(min=1, help="The default takes about as long as the RL stage.")] = 1100,
    jobs: Annotated[int, typer.Option(min=1, help="Parallel runs, with one thread each.")] = os.cpu_count() or 1,
) -> None:
    """Train and evaluate every policy, and write table.md. Rerun to resume."""
    comparison = Comparison(output_directory, overrides or [])
    recipes = {f"RL, seed {seed}": comparison.build_rl_recipe(seed) for seed in seeds}
    recipes |= {"More SFT": comparison.build_sft_recipe(sft_steps), START_ROW: comparison.build_rl_recipe()}
    recipes[START_ROW].data.build().read("train")
    with ProcessPoolExecutor(
        jobs, mp_context=get_context("spawn"), initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:
        rows = dict(zip(recipes, pool.map(comparison.measure_row, recipes, recipes.values()), strict=True))
    table = format_table({START_ROW: rows.pop(START_ROW), **rows})
    write_text(output_directory / "table.md", table)
    typer.echo(table)


def format_table(rows: dict[str, dict]) -> str:
    """Return `rows` as a Markdown table. A resumed run has no training time."""
    all_outcomes = {outcome for row in rows.values() for outcomes in row["outcomes"].values() for outcome in outcomes}
    failures = [failure for failure in FAILURES if failure in all_outcomes]
    lines = [
        ["Split", "Policy", "Core minutes", "SR %", "Gain (95%)", "Failures removed %", *map(str.capitalize, failures)]
    ]
    lines.append(["---"] * len(lines[0]))
    for split, start_outcomes in rows[START_ROW]["outcomes"].items():
        start_successes = [outcome == "success" for outcome in start_outcomes]
        for name, row in rows.items():
            outcomes = row["outcomes"][split]
            paired = compare_successes(start_successes, [outcome == "success" for outcome in outcomes])
            gain = format_estimate(paired["gain"], paired["interval"], "+.1f")
            gain_cells = ["", ""] if name == START_ROW else [gain, f"{paired['failures_removed'] or 0:.1f}"]
            minutes = f"{row['minutes']:.0f}" if "minutes" in row else ""
            success_rate = f"{100 * outcomes.count('success') / len(outcomes):.1f}"
            failure_counts = [str(outcomes.count(failure)) for failure in failures]
            lines.append([f"`{split}`", name, minutes, success_rate, *gain_cells, *failure_counts])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(main)
