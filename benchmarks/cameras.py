"""Evaluates a city policy on the same episodes with its training camera, and with cameras that contain its view."""

from dataclasses import replace
from pathlib import Path

import typer

from flyvla.camera import create_camera, describe_camera
from flyvla.config.schema import load_evaluation_config
from flyvla.evaluation.metrics import compare_successes
from flyvla.evaluation.rollout import roll_out_pilot
from flyvla.loading import open_pilot
from flyvla.protocols import PROTOCOLS
from flyvla.storage.manifest import RECIPE_FILE

CAMERAS = create_camera(90, 0, (320, 180)), create_camera(90, 0, (320, 240)), create_camera(110, -10, (400, 300))
MAX_SR_DIFFERENCE = 3.0


def main(policy: Path = Path("runs/demo/policy"), episode_count: int = 300) -> None:
    """Print the success rate with each camera. Exit with status 1 if one differs by more than 3 points."""
    data_config, _, config = load_evaluation_config(policy / RECIPE_FILE, [], trust_code=False)
    source = data_config.build()
    pilot = open_pilot(policy)
    protocol = PROTOCOLS["openflyv2"]
    episodes = source.sample("unseen", episode_count, config.seed)
    worlds = source.get_worlds(episodes)
    baseline_successes: list[bool] = []
    success_rates = []
    for camera in (episodes[0].camera, *CAMERAS):
        rollouts = roll_out_pilot(
            pilot=pilot,
            episodes=[replace(episode, camera=camera) for episode in episodes],
            worlds=worlds,
            batch_size=config.batch_size,
            seed=config.seed,
            description=describe_camera(camera),
        )
        successes = [protocol.score(rollout.episode, rollout.flight).success for rollout in rollouts]
        baseline_successes = baseline_successes or successes
        success_rates.append(100 * sum(successes) / len(successes))
        print(
            f"{camera.width}x{camera.height}, {describe_camera(camera)}: SR {success_rates[-1]:.1f}%, "
            f"paired with the training camera {compare_successes(baseline_successes, successes)}",
            flush=True,
        )
    raise typer.Exit(max(abs(rate - success_rates[0]) for rate in success_rates) > MAX_SR_DIFFERENCE)


if __name__ == "__main__":
    typer.run(main)
