"""Measures the time, memory and disk space to export a recipe's policy with random weights and build its engines."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import typer
from speed.policies import save_untrained_policy


def measure_command(cache_directory: Path, *arguments: object) -> None:
    """Run `flyvla` with `arguments` and the cache `cache_directory`, and print its duration and peak memory."""
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache_directory)}
    start_time = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "flyvla", *map(str, arguments)], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise typer.Exit(1)
    typer.echo(f"{arguments[0]}: {time.monotonic() - start_time:.0f} s, peak {usage.ru_maxrss / 2**20:.1f} GiB")


def main(
    recipe_name: str,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    precision: str = "fp32",
) -> None:
    """Export the policy of a recipe and build its engines, in a temporary directory."""
    with tempfile.TemporaryDirectory() as temp_directory:
        policy_directory = Path(temp_directory, "policy")
        bundle_directory = Path(temp_directory, "bundle")
        cache_directory = Path(temp_directory, "cache")
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            overrides = ["trunk.random_weights=true", *(overrides or ())]
            parameter_count = pool.submit(save_untrained_policy, recipe_name, overrides, policy_directory).result()
        typer.echo(f"{parameter_count / 1e6:,.0f}M parameters")
        measure_command(
            cache_directory, "export", policy_directory, "--out", bundle_directory, "--precision", precision
        )
        measure_command(cache_directory, "engine", bundle_directory)
        for directory in (policy_directory, bundle_directory, cache_directory):
            byte_count = sum(path.stat().st_size for path in directory.rglob("*"))
            typer.echo(f"{directory.name}: {byte_count / 2**30:.2f} GiB")


if __name__ == "__main__":
    typer.run(main)
