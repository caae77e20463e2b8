"""Argument types, option types and output helpers that several commands use."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="The name of a built-in recipe, such as demo, or a YAML file.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Recipe overrides, such as eval.seed=1.")
]
PolicyPath = Annotated[Path, typer.Argument(metavar="POLICY", help="A policy directory, a bundle or a Hub id.")]
PolicyDirectory = Annotated[Path, typer.Argument(metavar="POLICY", help="A policy directory or its Hub id.")]
EpisodesPath = Annotated[
    Path, typer.Argument(metavar="EPISODES", help="An annotation file, a dataset directory or a recipe.")
]
HeadName = Annotated[
    str | None, typer.Option(help="The head that predicts waypoints. For a dual head: waypoint or language.")
]
FlowSteps = Annotated[int | None, typer.Option(min=1, help="Number of Euler steps. Default: the policy's setting.")]
Fov = Annotated[
    float | None,
    typer.Option(help="The camera's horizontal field of view, in degrees. If omitted, images are cropped to fit."),
]
Pitch = Annotated[float, typer.Option(help="The camera's pitch above the horizon, in degrees. Negative looks down.")]
Instruction = Annotated[str, typer.Option(help="The navigation instruction.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed of the sampling noise, which is the same on every backend.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Allow the policy to import code from outside flyvla.")]


def print_json(value: Any) -> None:
    """Print `value` to stdout as indented JSON."""
    typer.echo(json.dumps(value, indent=2))
