"""Reproduces OpenFlyV2's Table 1 in the built-in city: Base, MAM and MAM+MSP, with one and two flow steps."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from flyvla.config.evaluation import DEFAULT_EPISODE_COUNT
from flyvla.config.schema import Recipe, load_recipe
from flyvla.episode import Episode
from flyvla.errors import exit_on_user_error
from flyvla.evaluation.metrics import METRIC_HEADINGS, format_estimate, summarize_scores
from flyvla.evaluation.rollout import PolicyNavigator, fly
from flyvla.export.bundle import export_bundle
from flyvla.loading import open_pilot
from flyvla.protocols import DEFAULT_PROTOCOL, PROTOCOLS, EpisodeScore
from flyvla.runtime import Pilot
from flyvla.storage.files import read_json, write_json, write_text
from flyvla.storage.manifest import BUNDLE
from flyvla.training.runner import train

RECIPE_PATH = str(Path(__file__).with_suffix(".yaml"))
VARIANTS = {
    "Base": "memory: frames, prior: gaussian",
    "MAM": "memory: events, prior: gaussian",
    "MAM+MSP": "memory: events, prior: motion",
}
FLOW_STEP_COUNTS = (1, 2)
SECOND_STAGE_STEP_RATIO = 3 / 2  # the paper trains the first stage for two epochs, and the second for three
TIMED_EPISODE_COUNT = 20


@dataclass(frozen=True)
class Ablation:
    """Each method caches its result in `output_directory`, so that a rerun resumes."""

    output_directory: Path
    overrides: list[str]

    def build_recipe(self, *overrides: str) -> Recipe:
        """Return the recipe with `overrides`, for one process: Lightning's launcher would rerun this script."""
        return load_recipe(RECIPE_PATH, [*self.overrides, *overrides, "machine.devices=1"])

    def train_first_stage(self, seed: int) -> Path:
        """Train and return the policy that all variants of `seed` start from."""
        return train(self.build_recipe(f"seed={seed}"), self.output_directory / f"seed-{seed}" / "history")

    def train_second_stage(self, variant: str, seed: int) -> Path:
        """Train and return the policy of `variant` for `seed`."""
        step_count = round(SECOND_STAGE_STEP_RATIO * self.build_recipe().stages["sft"].config.steps)
        stage = f"stages.sft={{{VARIANTS[variant]}, steps: {step_count}}}"
        # With the same seed, this stage would repeat the batches of the first.
        recipe = self.build_recipe(f"seed={seed + 1000}", f"start='{self.train_first_stage(seed)}'", stage)
        return train(recipe, self.output_directory / f"seed-{seed}" / variant)

    def evaluate_variant(self, variant: str, seed: int) -> dict[tuple[str, int], list[EpisodeScore]]:
        """Train `variant` with `seed`, and return its episode scores by split and flow step count."""
        policy_directory = self.train_second_stage(variant, seed)
        recipe = self.build_recipe()
        source = recipe.data.build()
        config = recipe.eval
        scores = {}
        for split in config.splits:
            episodes: list[Episode] = []
            for flow_steps in FLOW_STEP_COUNTS:
                file_name = f"{split}-{config.episodes}-{config.seed}-{config.protocol}-{flow_steps}.json"
                cache_path = policy_directory.parent / "cells" / file_name
                if not cache_path.exists():
                    episodes = episodes or source.sample(split, config.episodes or DEFAULT_EPISODE_COUNT, config.seed)
                    pilot = open_pilot(policy_directory, flow_steps=flow_steps)
                    write_json(cache_path, list(map(asdict, _score_episodes(pilot, episodes, recipe))))
                scores[split, flow_steps] = [EpisodeScore(**score) for score in read_json(cache_path)]
        return scores

    def measure_step_cost(self, variant: str, seed: int, flow_steps: int) -> dict[str, float]:
        """Return the tokens and median latency of a step of `variant` and `seed`, exported with `flow_steps`."""
        run_directory = self.output_directory / f"seed-{seed}" / variant
        bundle_directory = run_directory / f"bundle-{flow_steps}"
        cache_path = run_directory / "cells" / f"cost-{flow_steps}.json"
        if not cache_path.exists():
            if not BUNDLE.is_format_directory(bundle_directory):
                export_bundle(run_directory / "policy", bundle_directory, flow_steps=flow_steps)
            pilot = open_pilot(bundle_directory)
            latencies_ms = _time_steps(pilot, self.build_recipe())
            # The prompt after the cached instruction, plus the motion token.
            token_count = pilot.preprocessor.navigation_length - pilot.preprocessor.cached_length + 1
            write_json(cache_path, {"tokens": token_count, "step_ms": round(float(np.median(latencies_ms)), 2)})
        return read_json(cache_path)


def main(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    output_directory: Annotated[Path, typer.Option("--out")] = Path("runs/ablation"),
    seeds: Annotated[list[int], typer.Option("--seed")] = [0, 1],  # noqa: B006
    jobs: Annotated[int, typer.Option(min=1, help="Parallel runs, with one thread each.")] = os.cpu_count() or 1,
) -> None:
    """Train and evaluate every variant, and write results.json and table.md. Rerun to resume."""
    ablation = Ablation(output_directory, overrides or [])
    ablation.build_recipe().data.build().read("train")
    # With a model this small, two runs use two cores more efficiently than two threads do.
    with ProcessPoolExecutor(
        jobs, mp_context=get_context("spawn"), initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:
        list(pool.map(ablation.train_first_stage, seeds))
        futures = {name: [pool.submit(ablation.evaluate_variant, name, seed) for seed in seeds] for name in VARIANTS}
        scores = {name: [future.result() for future in futures[name]] for name in VARIANTS}

    rows = [
        {
            "split": split,
            "model": name,
            "steps": flow_steps,
            **summarize_scores([score for run in runs for score in run[split, flow_steps]]),
            "sr_by_seed": [summarize_scores(run[split, flow_steps])["sr"] for run in runs],
            **ablation.measure_step_cost(name, seeds[0], flow_steps),
        }
        for split in ablation.build_recipe().eval.splits
        for name, runs in scores.items()
        for flow_steps in FLOW_STEP_COUNTS
    ]
    table = _format_table(rows)
    write_json(output_directory / "results.json", rows)
    write_text(output_directory / "table.md", table)
    typer.echo(table)


def _score_episodes(pilot: Pilot, episodes: list[Episode], recipe: Recipe) -> list[EpisodeScore]:
    source = recipe.data.build()
    config = recipe.eval
    protocol = PROTOCOLS[config.protocol or DEFAULT_PROTOCOL]
    scores = []
    for start_index in range(0, len(episodes), config.batch_size):
        batch = episodes[start_index : start_index + config.batch_size]
        rollouts = fly(batch, source.get_worlds(batch), PolicyNavigator(pilot, config.seed), pilot.waypoints)
        scores += [protocol.score(rollout.episode, rollout.flight) for rollout in rollouts]
    return scores


def _time_steps(pilot: Pilot, recipe: Recipe) -> list[float]:
    """Return the milliseconds of each step of `pilot` along the expert's validation trajectories."""
    source = recipe.data.build()
    latencies_ms = []
    for episode in source.sample("val", TIMED_EPISODE_COUNT, 0):
        session = pilot.start(episode.instruction)
        poses = episode.poses[:: pilot.waypoints.execute]
        frames = source.world(episode.scene).render(poses, episode.camera).colour
        for pose, frame in zip(poses, frames, strict=True):
            start_time = time.perf_counter()
            pilot.step(session, frame, pose)
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
    return latencies_ms


def _format_table(rows: list[dict[str, Any]]) -> str:
    keys = list(rows[0]["intervals"])
    lines = [["Split", "Model", "Steps", *(METRIC_HEADINGS[key] for key in keys), "SR by seed", "Tokens", "Step ms"]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        estimates = (format_estimate(row[key], row["intervals"][key]) for key in keys)
        sr_by_seed = ", ".join(f"{rate:.1f}" for rate in row["sr_by_seed"])
        lines.append(
            [row["split"], row["model"], row["steps"], *estimates, sr_by_seed, row["tokens"], f"{row['step_ms']:.1f}"]
        )
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(main)
