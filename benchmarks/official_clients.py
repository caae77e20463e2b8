"""Captures the requests that the simulators' official clients send. The tests compare flyvla's requests with them.

Each client is installed in a separate virtual environment, because AirSim's client pins old packages.
"""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from flyvla.storage.files import write_text

REPOSITORY_ROOT = Path(__file__).parents[1]
OUTPUT_FILE = REPOSITORY_ROOT / "tests" / "worlds" / "simulators" / "official-requests.json"
# x, y, z, yaw and the camera's pitch, in flyvla's frame.
VIEWS = [[12.5, -40.25, 31.0, 0.7, 0.0], [-130.0, 88.0, -4.5, -2.9, -0.785]]
PIP_ARGUMENTS = {
    "airsim": [["numpy", "wheel", "msgpack-rpc-python"], ["--no-build-isolation", "--no-deps", "airsim==1.8.1"]],
    "cosys_airsim": [["cosysairsim==3.5.0"]],
    "unrealcv": [["unrealcv==1.3.2"]],
}
AIRSIM_PROGRAM = """
import {module} as sim
client = sim.VehicleClient("127.0.0.1", PORT)
for x, y, z, yaw, pitch in VIEWS:
    client.simSetVehiclePose(sim.Pose(sim.Vector3r(x, -y, -z), sim.{attitude}), True)
    client.simGetImages([sim.ImageRequest("front_custom", sim.ImageType.Scene, False, False)])
"""
PROGRAMS = {
    "airsim": AIRSIM_PROGRAM.format(module="airsim", attitude="to_quaternion(pitch, 0, -yaw)"),
    "cosys_airsim": AIRSIM_PROGRAM.format(module="cosysairsim", attitude="euler_to_quaternion(0, pitch, -yaw)"),
    "unrealcv": """
from math import degrees
from unrealcv import Client
client = Client(("127.0.0.1", PORT))
client.connect()
client.request("vset /cameras/spawn")
for x, y, z, yaw, pitch in VIEWS:
    client.request("vset /camera/1/size 128 64")
    client.request("vset /camera/1/fov 90.0")
    for camera in (0, 1):
        client.request(f"vset /camera/{camera}/location {100 * x} {-100 * y} {100 * z}")
    for camera in (0, 1):
        client.request(f"vset /camera/{camera}/rotation {degrees(pitch)} {-degrees(yaw)} 0.0")
    client.request("vget /camera/1/lit png")
client.disconnect()
""",
}


def capture_requests(simulator_type: str, directory: Path) -> list:
    """Install the client of `simulator_type` in `directory`, and return the requests that it sends to the mock."""
    venv.create(directory, with_pip=True)
    python = directory / "bin" / "python"
    log_path = directory / "requests.jsonl"
    for arguments in PIP_ARGUMENTS[simulator_type]:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
    with subprocess.Popen(
        [sys.executable, REPOSITORY_ROOT / "benchmarks" / "simulator.py", simulator_type, log_path],
        stdout=subprocess.PIPE,
    ) as server:
        try:
            port = int(server.stdout.readline())
            subprocess.run(
                [python, "-c", f"PORT, VIEWS = {port}, {VIEWS}\n{PROGRAMS[simulator_type]}"], check=True, timeout=60
            )
        finally:
            server.kill()
    return list(map(json.loads, log_path.read_text().splitlines()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        requests = {"views": VIEWS} | {
            simulator_type: capture_requests(simulator_type, Path(temp_directory, simulator_type))
            for simulator_type in PROGRAMS
        }
    write_text(
        OUTPUT_FILE, "{\n" + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in requests.items()) + "\n}\n"
    )
    print(f"Captured: {OUTPUT_FILE}")
