"""Measures the time and memory to load OpenFly-format data and fit statistics, with a cold and a warm cache."""

import io
import json
import os
import random
import resource
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow
import typer
from PIL import Image
from pyarrow import parquet

from flyvla.datamodules.readers.openfly import ACTION_DISPLACEMENTS, MERGED_STEP_COUNTS
from flyvla.geometry import to_world
from flyvla.storage.files import write_directory_atomically

WORDS = (
    "head straight toward the tall grey brown beige building with large rectangular windows and a flat roof then "
    "slightly turn left right to pass ascend descend over low wide tower park river bridge trees finally stop at it"
)
# The paper's recipe with a small trunk, so that the timing does not include loading weights.
OVERRIDES = [
    "trunk={name: nano}",
    "observation.image_size=[128,64]",
    "questions=null",
    "heads.language=null",
    "stages.history=null",
    "stages.memory.held_out=null",
]


@dataclass(frozen=True)
class StartupMeasurement:
    """The cost of starting a training run, up to its first step."""

    import_seconds: float
    setup_seconds: float
    sample_count: int
    peak_gb: float


def write_dataset(root: Path, episode_count: int) -> None:
    """Write `episode_count` random routes to `root`, each with a Parquet file that has one frame per step."""
    rng = random.Random(0)
    image = io.BytesIO()
    Image.new("RGB", (16, 9)).save(image, "JPEG")
    (root / "Annotation").mkdir(parents=True)
    with (root / "Annotation" / "train.json").open("w") as file:
        for index in range(episode_count):
            name = f"env_{index % 20}/astar_data/medium_average/2025-01-01_00-00-00_{index:010}"
            actions = [*rng.choices([9, 8, 1, 2, 3, 4, 5], [8, 1, 1, 2, 2, 1, 1], k=rng.randint(6, 30)), 0]
            poses = [np.array([rng.uniform(-900, 900) for _ in range(4)])]
            annotated_poses = []
            for action in actions:
                displacement = np.array(ACTION_DISPLACEMENTS[1 if action in MERGED_STEP_COUNTS else action], float)
                for _ in range(MERGED_STEP_COUNTS.get(action, 1)):
                    poses.append(to_world(displacement, poses[-1]))
                annotated_poses.append(poses[-2].tolist())
            record = {
                "image_path": name,
                "gpt_instruction": " ".join(rng.choices(WORDS.split(), k=rng.randint(12, 100))),
                "action": actions,
                "index_list": [f"20250101_000000_{step}" for step in range(len(actions))],
                "pos": [pose[:3] for pose in annotated_poses],
                "yaw": [pose[3] for pose in annotated_poses],
            }
            file.write(("," if index else "[") + json.dumps(record, indent=4))
            trajectory = np.array(poses[:-1])
            columns = {
                "frame_index": range(len(trajectory)),
                "pos": trajectory[:, :3].tolist(),
                "yaw": trajectory[:, 3],
                "image": [{"bytes": image.getvalue()}] * len(trajectory),
            }
            table_path = root / "traj" / f"{name}.parquet"
            table_path.parent.mkdir(parents=True, exist_ok=True)
            parquet.write_table(pyarrow.table(columns), table_path)
        file.write("]")


def measure_startup(root: Path) -> StartupMeasurement:
    """Prepare to train on the dataset in `root`. Call it in a new process, because it also times the imports."""
    start_time = time.monotonic()
    from flyvla.config.schema import load_recipe
    from flyvla.training.builder import build_stages

    recipe = load_recipe("openflyv2", [f"data.root={root}", *OVERRIDES])
    import_end_time = time.monotonic()
    _, module = build_stages(recipe).pop()
    return StartupMeasurement(
        import_seconds=import_end_time - start_time,
        setup_seconds=time.monotonic() - import_end_time,
        sample_count=len(module.stage.datasets.navigation),
        peak_gb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    )


def main(
    episode_counts: Annotated[list[int], typer.Argument()] = [10_000, 100_000],  # noqa: B006
    output_directory: Annotated[Path, typer.Option("--out", help="Holds the synthetic data.")] = Path("runs/large-set"),
) -> None:
    """Print a Markdown table with a first and a second run for each episode count."""
    typer.echo(
        "| Episodes | Annotations MB | Samples | Run | Imports s | Open and fit s | Peak GB |\n" + "|---" * 7 + "|"
    )
    for episode_count in episode_counts:
        root = output_directory / str(episode_count)
        if not root.exists():
            with write_directory_atomically(root) as temp_directory:
                write_dataset(temp_directory, episode_count)
        annotation_mb = (root / "Annotation" / "train.json").stat().st_size / 1e6
        os.environ["XDG_CACHE_HOME"] = str((root / "cache").absolute())
        shutil.rmtree(root / "cache", ignore_errors=True)
        for run_name in ("first", "next"):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                startup = pool.submit(measure_startup, root).result()
            typer.echo(
                f"| {episode_count:,} | {annotation_mb:.0f} | {startup.sample_count:,} | {run_name} "
                f"| {startup.import_seconds:.1f} | {startup.setup_seconds:.1f} | {startup.peak_gb:.1f} |"
            )


if __name__ == "__main__":
    typer.run(main)
