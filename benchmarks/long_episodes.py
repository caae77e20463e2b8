"""Times one training epoch on a flight log of 1,800 rows, and on one of 18,000."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from lightning import Callback
from PIL import Image

from flyvla.config.schema import load_recipe
from flyvla.training.builder import build_stages
from flyvla.training.trainer import fit_stage

ROW_COUNTS = 1_800, 18_000
MAX_RATIO = 12


class EpochTimer(Callback):
    """Measures the duration of the training loop in `seconds`."""

    def on_train_start(self, *_: object) -> None:
        self.start_time = time.perf_counter()

    def on_train_end(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self.start_time


def write_flight(root: Path, row_count: int) -> None:
    """Write a sinusoidal flight at 5 m/s and 10 Hz to `root`, with an image for each of its `row_count` rows."""
    directory = root / "flight"
    directory.mkdir(parents=True)
    (root / "flights.yaml").write_text("{frame: enu, length: m, angle: radians, fov: 90}")
    (directory / "instruction.txt").write_text("Follow the river.")
    yaw = np.sin(np.arange(row_count) / 100)
    poses = np.column_stack([0.5 * np.cos(yaw).cumsum(), 0.5 * np.sin(yaw).cumsum(), np.full(row_count, 30), yaw])
    np.savetxt(directory / "poses.csv", poses, fmt="%.4f", delimiter=",", header="x,y,z,yaw", comments="")
    for row_index in range(row_count):
        Image.effect_noise((160, 90), 60).convert("RGB").save(directory / f"{row_index:06}.jpg")


def time_epoch(root: Path, overrides: list[str]) -> float:
    """Return the seconds of one epoch of the demo with `overrides`, on the flight log in `root`."""
    data = f"data={{source: flights, root: '{root}', held_out: {{val: null, unseen: null}}}}"
    stage = "stages.sft={steps: null, epochs: 1, mirror: false, held_out: null}"
    recipe = load_recipe("demo", [data, stage, "heads.grounding=null", "eval.splits=[train]", *overrides])
    _, module = build_stages(recipe).pop()
    timer = EpochTimer()
    fit_stage(module, recipe.machine, callbacks=[timer])
    return timer.seconds


def main(overrides: Annotated[list[str] | None, typer.Argument(help="Such as observation.history=2.")] = None) -> None:
    """Exit with status 1 if the longer flight takes more than 12 times as long."""
    seconds = []
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            write_flight(Path(directory), row_count)
            seconds.append(time_epoch(Path(directory), overrides or []))
        print(f"{row_count:,} rows: {seconds[-1]:.1f} s")
    print(f"Ratio: {seconds[1] / seconds[0]:.1f}, expected at most {MAX_RATIO}")
    raise typer.Exit(seconds[1] > MAX_RATIO * seconds[0])


if __name__ == "__main__":
    typer.run(main)
