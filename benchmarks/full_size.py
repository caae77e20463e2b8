"""Measures the time and memory of two optimizer steps of each stage of a recipe, at batch size 1."""

import resource
import time
from typing import Annotated

import torch
import typer

from flyvla.config.schema import load_recipe
from flyvla.training.builder import build_stages
from flyvla.training.trainer import fit_stage


def main(
    recipe_name: str, overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None
) -> None:
    """Train each stage for two steps in this process, without validating or saving."""
    overrides = overrides or []
    # With question_share=0.5, the first step is a navigation sample and the second a VQA sample.
    stage_overrides = [
        f"stages.{stage_name}={{batch_size: 1, steps: 2, question_share: 0.5, held_out: null}}"
        for stage_name in load_recipe(recipe_name, overrides).stages
    ]
    recipe = load_recipe(recipe_name, [*stage_overrides, *overrides])
    stage_queue = build_stages(recipe)
    while stage_queue.modules:
        stage_name, module = stage_queue.pop()
        start_time = time.perf_counter()
        fit_stage(module, recipe.machine)
        seconds = time.perf_counter() - start_time
        components = {"all": module.policy, **dict(module.policy.named_children())}
        parameter_counts = ", ".join(
            f"{name} {sum(map(torch.numel, component.parameters())) / 1e6:.1f}M"
            for name, component in components.items()
        )
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        typer.echo(
            f"{stage_name}: {module.stage.steps} steps in {seconds:.0f} s, peak {peak_gib:.1f} GiB. {parameter_counts}"
        )


if __name__ == "__main__":
    typer.run(main)
