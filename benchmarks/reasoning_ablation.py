"""Reproduces FreeFly-Thinking's Table 2 in the built-in city: SFT without thinking, SFT with the dual head, and RFT."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from flyvla.config.schema import Recipe, load_recipe
from flyvla.errors import exit_on_user_error
from flyvla.evaluation.evaluate import evaluate
from flyvla.loading import open_pilot
from flyvla.storage.files import read_json, write_json, write_text
from flyvla.training.runner import train

RUN_OVERRIDES = {"plain": ["heads.dual.thinking=false", "stages.grpo=null"], "thinking": []}
# By run and stage: the table row that reports the policy after that stage.
ROW_NAMES = {"plain": {"sft": "SFT without thinking"}, "thinking": {"sft": "SFT, dual head", "grpo": "RFT"}}


@dataclass(frozen=True)
class Ablation:
    """Each method caches its result in `output_directory`, so that a rerun resumes."""

    output_directory: Path
    overrides: list[str]

    def build_recipe(self, *overrides: str) -> Recipe:
        """Return the recipe with `overrides`, for one process: Lightning's launcher would rerun this script."""
        return load_recipe("freefly-nano", [*self.overrides, *overrides, "machine.devices=1"])

    def evaluate_run(self, run_name: str, seed: int) -> dict[str, dict[str, Any]]:
        """Train the run `run_name` with `seed`, and return the metrics of each of its rows."""
        recipe = self.build_recipe(f"seed={seed}", *RUN_OVERRIDES[run_name])
        run_directory = self.output_directory / f"seed-{seed}" / run_name
        train(recipe, run_directory)
        config = replace(recipe.eval, controls=False, head=None)
        rows = {}
        for stage_name, row_name in ROW_NAMES[run_name].items():
            cache_key = "-".join(map(str, [stage_name, *config.splits, config.episodes, config.seed, config.protocol]))
            eval_directory = run_directory / "cells" / cache_key
            if not (eval_directory / "metrics.json").exists():
                pilot = open_pilot(run_directory / "stages" / stage_name)
                evaluate(pilot, recipe.data.build(), config, output_directory=eval_directory, title=row_name)
            rows[row_name] = read_json(eval_directory / "metrics.json")
        return rows


def main(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    output_directory: Annotated[Path, typer.Option("--out")] = Path("runs/ablation"),
    seeds: Annotated[list[int], typer.Option("--seed")] = [0],  # noqa: B006
    jobs: Annotated[int, typer.Option(min=1, help="Parallel runs, with one thread each.")] = os.cpu_count() or 1,
) -> None:
    """Train and evaluate every variant, and write results.json and table.md. Rerun to resume."""
    ablation = Ablation(output_directory / "reasoning", overrides or [])
    ablation.build_recipe().data.build().read("train")
    with ProcessPoolExecutor(
        jobs, mp_context=get_context("spawn"), initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:
        futures = [pool.submit(ablation.evaluate_run, run_name, seed) for run_name in RUN_OVERRIDES for seed in seeds]
        results: dict[str, list[dict[str, Any]]] = {}
        for future in futures:
            for name, metrics in future.result().items():
                results.setdefault(name, []).append(metrics)
    table = format_table(results)
    write_json(ablation.output_directory / "results.json", results)
    write_text(ablation.output_directory / "table.md", table)
    typer.echo(table)


def format_table(results: dict[str, list[dict[str, Any]]]) -> str:
    """Return a Markdown table of the means over seeds in `results`. Actions are scored against the training labels."""
    lines = [["Split", "Head", "Model", "SR %", "SR by seed", "NE m", "ADE m", "Action accuracy %", "Mean recall %"]]
    lines.append(["---"] * len(lines[0]))
    for split in next(iter(results.values()))[0]:
        for head in ("language", "waypoint"):
            for name, metrics_by_seed in results.items():
                summaries = [metrics[split]["heads"][head] for metrics in metrics_by_seed]
                runs = [summary | summary["actions"]["relabelled"] for summary in summaries]
                mean_sr, *other_means = (
                    f"{np.mean([run[key] for run in runs]):.1f}"
                    for key in ("sr", "ne", "ade", "accuracy", "mean_recall")
                )
                sr_by_seed = ", ".join(f"{run['sr']:.1f}" for run in runs)
                lines.append([split, head, name, mean_sr, sr_by_seed, *other_means])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(main)
