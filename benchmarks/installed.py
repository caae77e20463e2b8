"""Installs flyvla into clean environments, from a wheel and from a git URL, and runs it in a user's project."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
# Likely module names in a user's project that collide with those of flyvla or its dependencies.
COLLIDING_MODULES = ("heads/__init__.py", "datamodules/__init__.py", "recipes/__init__.py", "export.py", "datasets.py")
SHORT_RUN_OVERRIDES = ["data.episodes=40", "stages.sft.steps=20", "eval.episodes=10"]


def run_command(*command: object, cwd: Path = REPOSITORY_ROOT) -> None:
    """Print `command` and run it in `cwd`. A nonzero exit status raises an exception."""
    typer.echo(" ".join(map(str, ("$", *command))))
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


def install_and_run_demo(requirement: object, overrides: list[str]) -> None:
    """Install `requirement` in a new virtual environment. Train, evaluate and export the demo with `overrides`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        bin_directory = Path(temp_directory, "venv", "bin")
        project_directory = Path(temp_directory, "project")
        run_command(sys.executable, "-m", "venv", bin_directory.parent)
        run_command(
            bin_directory / "pip",
            "install",
            "--quiet",
            "--constraint",
            REPOSITORY_ROOT / "constraints.txt",
            requirement,
        )
        for name in COLLIDING_MODULES:
            (project_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (project_directory / name).write_text(f"raise SystemExit('flyvla has imported the user\\'s {name}')\n")
        run_command(bin_directory / "flyvla", "train", "demo", *overrides, cwd=project_directory)
        run_command(bin_directory / "flyvla", "eval", "runs/demo/policy", cwd=project_directory)
        run_command(bin_directory / "flyvla", "export", "runs/demo/policy", "--out", "bundle", cwd=project_directory)


def main(
    overrides: Annotated[list[str] | None, typer.Argument(help="Overrides of the demo. Default: a short run.")] = None,
) -> None:
    """Test both installation methods. They install the last commit, not the working tree."""
    with tempfile.TemporaryDirectory() as temp_directory:
        run_command("git", "clone", "--quiet", REPOSITORY_ROOT, temp_directory)
        run_command(sys.executable, "-m", "build", "--quiet", "--wheel", temp_directory)
        install_and_run_demo(next(Path(temp_directory, "dist").glob("*.whl")), overrides or SHORT_RUN_OVERRIDES)
    install_and_run_demo(f"git+{REPOSITORY_ROOT.as_uri()}", overrides or SHORT_RUN_OVERRIDES)


if __name__ == "__main__":
    typer.run(main)
