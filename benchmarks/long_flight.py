"""Measures the tokens per step with past frames and with events, and latency and memory over a long flight."""

import time
from typing import Annotated

import numpy as np
import psutil
import typer

from flyvla.config.schema import load_recipe
from flyvla.geometry import compute_heading_vector
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.training.stage_policies import create_untrained_policy

INTERVAL_COUNT = 4
NANO_OVERRIDES = [
    "trunk={name: nano, nano: {patch: 16}}",
    "heads.flow={width: 64, depth: 2, heads: 4}",
    "data.source=city",
]


def main(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None, steps: int = 2000
) -> None:
    """Run the observation config of `openflyv2` on an untrained nano trunk with Qwen's 64 tokens per frame."""
    recipe = load_recipe("openflyv2", [*NANO_OVERRIDES, *(overrides or ())])
    for stage_name in recipe.stages:
        pilot = create_torch_pilot(create_untrained_policy(recipe, recipe.data.build(), stage_name=stage_name).eval())
        rng = np.random.default_rng(0)
        session = pilot.start("Fly on.")
        pose = np.zeros(4)
        token_count = pilot.preprocessor.navigation_length - pilot.preprocessor.cached_length + 1
        typer.echo(f"{stage_name}: {token_count} tokens per step")
        for step_indices in np.array_split(np.arange(steps), INTERVAL_COUNT):
            latencies_ms = []
            for _ in step_indices:
                yaw = pose[3] + rng.normal(0, 0.2)
                pose = np.append(pose[:3] + 12 * compute_heading_vector(yaw), yaw)
                frame = rng.integers(256, size=(256, 256, 3), dtype=np.uint8)
                start_time = time.perf_counter()
                pilot.step(session, frame, pose)
                latencies_ms.append(1000 * (time.perf_counter() - start_time))
            # The current RSS, because an earlier peak would hide a leak.
            rss_mib = psutil.Process().memory_info().rss / 2**20
            typer.echo(f"  to step {step_indices[-1] + 1}: median {np.median(latencies_ms):.1f} ms, {rss_mib:.0f} MiB")


if __name__ == "__main__":
    typer.run(main)
