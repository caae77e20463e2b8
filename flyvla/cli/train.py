"""`flyvla train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flyvla.cli.options import Overrides, RecipeName
from flyvla.console import console
from flyvla.training.slurm import install_requeue_handler

if TYPE_CHECKING:
    from flyvla.config.schema import Recipe


def train(
    recipe_name: RecipeName,
    overrides: Overrides = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The run directory. By default runs/NAME.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check every stage, time a few of its steps, and write no run.")
    ] = False,
) -> None:
    """Train a recipe, and write OUT/policy. Run the command again to resume."""
    from flyvla.config.schema import load_recipe

    install_requeue_handler()
    recipe = load_recipe(recipe_name, overrides or ())
    if dry_run:
        return _print_estimates(recipe)
    from flyvla.training.runner import train

    path = Path(recipe_name)
    run_name = path.stem if path.suffix.lower() in (".yaml", ".yml") else path.name
    policy_directory = train(recipe, output_directory or Path("runs", run_name))
    # The console is quiet on every rank but 0.
    if not console.quiet:
        typer.echo(f"Policy: {policy_directory}")


def _print_estimates(recipe: "Recipe") -> None:
    from flyvla.training.dry_run import estimate_stages, format_duration

    total_seconds = 0.0
    for estimate in estimate_stages(recipe):
        typer.echo(estimate)
        total_seconds += estimate.seconds
    if total_seconds:
        typer.echo(f"Total: about {format_duration(total_seconds)}, without checkpoints and validation.")
