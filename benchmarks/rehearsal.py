"""Runs `flyvla fly` in the built-in city with only a bundle's requirements: normally, and with each fault."""

import json
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.episode import Camera
from flyvla.protocols import PROTOCOLS, Trajectory

REPOSITORY_ROOT = Path(__file__).parents[1]
MockVehicle = runpy.run_path(str(REPOSITORY_ROOT / "benchmarks" / "vehicle.py"))["MockVehicle"]
SPEED = 8.0
# Differs from the training camera in field of view, aspect ratio and pitch.
CAMERA = Camera(fov=np.radians(100), pitch=np.radians(-5), width=200, height=150)
# The flyvla command, patched so that inference blocks while the file `stall` exists.
PROGRAM = """
import os, time, flyvla.cli, flyvla.runtime
original_step = flyvla.runtime.Pilot.step
def step_unless_stalled(*args, **kwargs):
    while os.path.exists("stall"):
        time.sleep(0.05)
    return original_step(*args, **kwargs)
flyvla.runtime.Pilot.step = step_unless_stalled
flyvla.cli.main()
"""
FAULT_INJECTORS = {
    "none": lambda vehicle, directory: None,
    "camera disconnected": lambda vehicle, directory: setattr(vehicle, "is_streaming", False),
    "model stalled": lambda vehicle, directory: (directory / "stall").touch(),
    "link dropped": lambda vehicle, directory: setattr(vehicle, "is_connected", False),
    "mode changed": lambda vehicle, directory: setattr(vehicle, "mode", "manual"),
}


def create_environment(python: str, bundle: Path, directory: Path) -> Path:
    """Create a venv of `python` in `directory` with flyvla and the requirements of `bundle`. Return its interpreter."""
    subprocess.run([python, "-m", "venv", directory], check=True)
    for arguments in (["--requirement", bundle / "requirements.txt"], ["--no-deps", REPOSITORY_ROOT]):
        subprocess.run([directory / "bin" / "pip", "install", "--quiet", *arguments], check=True)
    return directory / "bin" / "python"


def run_trial(python: Path, bundle: Path, directory: Path, autopilot: str, fault: str, episode_index: int) -> dict:
    """Run `bundle` with `python` in `directory`, on the `unseen` episode `episode_index`, and return the measurements.

    `fault` is injected 4 s after the mock `autopilot` switches mode, and the vehicle is then observed for 8 s.
    """
    city = City(CityConfig())
    episode = city.sample("unseen", episode_index + 1, 0)[episode_index]
    world = city.world(episode.scene)
    log_path = directory / "flight.jsonl"
    options = {"instruction": episode.instruction, "log": log_path, "linger": 2, "fov": 100, "pitch": -5}
    options |= {"speed": SPEED, "floor": 10, "ceiling": 80, "radius": 500}
    directory.mkdir()
    with MockVehicle(autopilot, episode.poses[0], lambda pose: world.render(pose[None], CAMERA).colour[0]) as vehicle:
        options |= {"link": vehicle.link_address, "camera": vehicle.camera_url}
        arguments = [f"--{key}={value}" for key, value in options.items()]
        with subprocess.Popen(
            [python, "-c", PROGRAM, "fly", bundle, "--send", *arguments], cwd=directory, stdout=sys.stderr
        ) as process:
            while process.poll() is None and not (log_path.exists() and "not armed in" in log_path.read_text()):
                time.sleep(0.1)
            time.sleep(1.0)
            vehicle.mode = "offboard"
            time.sleep(4.0)
            fault_time = time.monotonic()
            fault_pose = vehicle.pose
            FAULT_INJECTORS[fault](vehicle, directory)
            if fault == "none":
                process.wait(300)
            else:
                time.sleep(8.0)
            exit_status = process.poll()
            process.kill()
    times, poses = map(np.array, zip(*vehicle.trajectory, strict=True))
    reasons = [record["reason"] for record in map(json.loads, log_path.read_text().splitlines()) if "reason" in record]
    collided = bool(world.collides(poses[:-1, :3], poses[1:, :3]).any())
    trajectory = Trajectory(episode.id, poses, stopped="the policy has stopped" in reasons, collided=collided)
    last_second_displacement = poses[-1] - poses[times < times[-1] - 1][-1]
    max_lead = max(float(np.linalg.norm(setpoint - pose[:3])) for _, setpoint, pose in vehicle.setpoints)
    return {
        "outcome": PROTOCOLS["openflyv2"].score(episode, trajectory).outcome,
        "logged_reasons": reasons[reasons.index("setpoints are being sent") + 1 :],
        "exit_status": exit_status,
        "meters_after_fault": round(float(np.linalg.norm((poses[-1] - fault_pose)[:3])), 1),
        "final_speed": round(float(np.linalg.norm(last_second_displacement[:3])), 2),
        "setpoint_seconds_after_fault": round(vehicle.setpoints[-1][0] - fault_time, 1),
        "max_lead_seconds": round(max_lead / SPEED, 2),
    }


def main(
    bundle: Annotated[Path, typer.Argument()] = Path("runs/openflyv2-nano/bundle"),
    python: Annotated[
        str, typer.Option(help="The interpreter. The onboard computer has Python 3.10.")
    ] = sys.executable,
    episode: Annotated[int, typer.Option(help="The index of the episode in the unseen split.")] = 0,
) -> None:
    """Print one line of JSON per trial."""
    with tempfile.TemporaryDirectory() as temp_directory:
        interpreter = create_environment(python, bundle, Path(temp_directory, "venv"))
        trials = [("ardupilot", "none"), *(("px4", fault) for fault in FAULT_INJECTORS)]
        for index, (autopilot, fault) in enumerate(trials):
            result = run_trial(
                python=interpreter,
                bundle=bundle.resolve(),
                directory=Path(temp_directory, str(index)),
                autopilot=autopilot,
                fault=fault,
                episode_index=episode,
            )
            typer.echo(json.dumps({"autopilot": autopilot, "fault": fault, **result}))


if __name__ == "__main__":
    typer.run(main)
