"""Runs the selected benchmark rows, prints a table, and updates `results.json`."""

from pathlib import Path
from typing import Annotated

import typer

from flyvla.console import console
from flyvla.errors import exit_on_user_error, require, require_choice
from flyvla.storage.files import read_json, write_json

from .rows import BenchmarkSuite, Row

TARGET_RATIOS = {"step": 2, "step_int8": 3, "step_lerobot": 1, "sft": 2, "grpo": 3, "think": 2}
HEADER = """| Row | flyvla | Baseline | Ratio | Target | Peak GiB, flyvla and baseline | Time / FLOP bound | Agreement |
|---|---|---|---|---|---|---|---|"""


def format_row(name: str, row: Row, target: str = "") -> str:
    """Return `row` as a Markdown table row with the label `name` and the target ratio `target`."""

    def format_with_range(key: str) -> str:
        minimum, maximum = row[f"{key}_range"]
        return f"{row[key]:.3g} ({minimum:.3g} to {maximum:.3g})"

    cells = [
        name,
        f"{format_with_range('ours')} {row['unit']}",
        f"{format_with_range('peer')} {row['unit']}",
        format_with_range("ratio"),
        target,
        f"{row['ours_gib']}, {row['peer_gib']}",
        str(row["over_floor"]),
        row.get("agreement", ""),
    ]
    return f"| {' | '.join(cells)} |"


def is_within_tolerance(row: Row) -> bool:
    """Return whether flyvla's outputs match the baseline's in `row` and in all of its variants."""
    return row.get("agrees", True) and all(map(is_within_tolerance, row.get("also", {}).values()))


def main(
    rows: Annotated[list[str] | None, typer.Argument(help="The rows to run. Default: all.")] = None,
    output_directory: Annotated[Path, typer.Option("--out")] = Path("runs/bench"),
    lerobot_python: Annotated[Path, typer.Option("--lerobot", help="The interpreter of LeRobot's environment.")] = Path(
        ".venv/lerobot/bin/python"
    ),
    smoke_test: Annotated[bool, typer.Option("--trial/--no-trial", help="Use tiny models and one round.")] = False,
) -> None:
    """Run the speed benchmarks. Rows that are not selected keep their previous entries in results.json."""
    names = " ".join(rows or ()).replace(",", " ").split()
    for name in names:
        require_choice("row", name, TARGET_RATIOS)
    suite = BenchmarkSuite(
        output_directory=output_directory.absolute(),
        lerobot_python=str(lerobot_python.absolute()),
        smoke_test=smoke_test,
    )
    names = names or [name for name in TARGET_RATIOS if not (suite.has_gpu and name == "step_int8")]
    results_path = output_directory / "results.json"
    results = read_json(results_path) if results_path.exists() else {}
    machine = suite.machine
    for name in names:
        console.print(f"Measuring {name}. The workers log to {output_directory / 'log.txt'}.")
        results[name] = suite.measure_row(name) | {
            "target": TARGET_RATIOS[name],
            "machine": machine,
            "trial": smoke_test,
        }
        write_json(results_path, results)
    typer.echo(f"{machine['name']}, peak {machine['flops'] / 1e9:,.0f} GFLOP/s\n\n{HEADER}")
    for name in names:
        row = results[name]
        typer.echo(format_row(f"`{name}`" + (f" on {row['on']}" if "on" in row else ""), row, str(row["target"])))
        for label, variant in row.get("also", {}).items():
            typer.echo(format_row(label, variant))
    failed_names = [name for name in names if not is_within_tolerance(results[name])]
    require(
        not failed_names,
        f"The outputs of flyvla and the baseline differ in {', '.join(failed_names)}. See the Agreement column.",
    )


if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(main)
