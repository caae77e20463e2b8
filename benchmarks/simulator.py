"""A mock AirSim, Cosys-AirSim or UnrealCV server on loopback. It renders a built-in city, and logs every request."""

import argparse
import io
import itertools
import json
import math
import os
import signal
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgpack
import numpy as np
from PIL import Image

from flyvla.episode import Camera
from flyvla.worlds.city import build_city

UNREALCV_MAGIC = 0x9E2B83C1
RPC_RESPONSE = 1


class MockSimulator:
    """The camera state and the request handlers of the server, configured by the command-line `options`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.world = build_city(options.city)
        self.frame_counter = itertools.count(1)
        self.pose = np.zeros(4)
        self.pitch = 0.0
        self.image_size = options.size
        self.fov = math.pi / 2
        self.log_file = Path(options.log).open("a", buffering=1)  # noqa: SIM115
        self.has_vehicle = True
        self.camera_offset = 0.0  # meters below a horizontal vehicle
        if options.settings:
            self.apply_airsim_settings(json.loads(options.settings.read_text()))

    def apply_airsim_settings(self, settings: dict) -> None:
        """Apply `settings` like AirSim's isVehicleTypeSupported, createPhysicsEngine and setupCamerasFromSettings."""
        is_computer_vision = settings["SimMode"] == "ComputerVision"
        vehicles = {
            name: vehicle
            for name, vehicle in settings["Vehicles"].items()
            if (vehicle["VehicleType"].lower() == "computervision") == is_computer_vision
        }
        self.has_vehicle = bool(vehicles)
        if not is_computer_vision and settings.get("PhysicsEngineName") != "ExternalPhysicsEngine":
            self.options.fault = "fall"
        for vehicle in vehicles.values():
            camera = vehicle["Cameras"]["front_custom"]
            (capture,) = (setting for setting in camera["CaptureSettings"] if setting["ImageType"] == 0)
            self.image_size = [capture["Width"], capture["Height"]]
            self.fov = math.radians(capture["FOV_Degrees"])
            self.camera_offset = camera["Z"]

    def render_frame(self) -> tuple[np.ndarray, str | None]:
        """Return the next frame, and the fault to inject into its response."""
        fault_frame = self.options.fault_frame
        fault = self.options.fault if next(self.frame_counter) == fault_frame or not fault_frame else None
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(1.0)
        width, height = self.image_size
        camera = Camera(fov=self.fov, pitch=self.pitch, width=width, height=height)
        return self.world.render(self.pose[None], camera).colour[0], fault

    def handle_airsim_client(self, connection: socket.socket) -> None:
        """Answer msgpack-RPC requests until the client closes `connection`."""
        unpacker = msgpack.Unpacker()
        is_cosys = self.options.simulator_type == "cosys_airsim"
        argument_counts = {"simSetVehiclePose": 3, "simGetImages": 2 if is_cosys else 3}
        while received := connection.recv(65536):
            unpacker.feed(received)
            for request in unpacker:
                print(json.dumps(request), file=self.log_file)
                _, request_id, method, arguments = request
                error = result = None
                if len(arguments) != argument_counts.get(method):
                    error = f"{method} was called with an invalid number of arguments"
                elif not self.has_vehicle:
                    error = "Vehicle API for '' is not available"
                elif method == "simSetVehiclePose":
                    self.vehicle_pose = arguments[0]
                else:
                    result = [self._create_image_response(is_rgb=is_cosys)]
                connection.sendall(msgpack.packb([RPC_RESPONSE, request_id, error, result]))

    def _create_image_response(self, is_rgb: bool) -> dict:
        position = self.vehicle_pose["position"]
        position = position | {"z_val": position["z_val"] + self.camera_offset}
        orientation = self.vehicle_pose["orientation"]
        w, x, y, z = (orientation[f"{axis}_val"] for axis in "wxyz")
        yaw = math.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
        self.pose = np.array([position["x_val"], -position["y_val"], -position["z_val"], -yaw])
        self.pitch = round(math.asin(2 * (w * y - z * x)), 12)
        pixels, fault = self.render_frame()
        if fault == "fall":
            pixels = np.zeros_like(pixels)
            position = position | {"z_val": position["z_val"] + 9}
        if fault == "empty":
            pixels = pixels[:0, :0]
        return {
            "image_data_uint8": (pixels if is_rgb else pixels[..., ::-1]).tobytes(),
            "camera_position": position,
            "camera_orientation": orientation,
            "height": pixels.shape[0],
            "width": pixels.shape[1],
        }

    def handle_unrealcv_client(self, connection: socket.socket) -> None:
        """Answer UnrealCV commands until the client closes `connection`."""

        def send_message(payload: bytes) -> None:
            connection.sendall(struct.pack("<II", UNREALCV_MAGIC, len(payload)) + payload)

        send_message(b"connected to a mock")
        with connection.makefile("rb") as stream:
            while header := stream.read(8):
                magic, length = struct.unpack("<II", header)
                request_id, _, command = stream.read(length).decode().partition(":")
                print(json.dumps([magic, int(request_id), command]), file=self.log_file)
                send_message(request_id.encode() + b":" + self._run_unrealcv_command(*command.split()[1:]))

    def _run_unrealcv_command(self, path: str, *arguments: str) -> bytes:
        if path == "/camera/1/lit":
            pixels, fault = self.render_frame()
            png = io.BytesIO()
            Image.fromarray(pixels).convert("RGBA").save(png, "PNG")
            return b"error Captured data is empty" if fault == "empty" else png.getvalue()
        if path == "/camera/1/location":
            self.pose[:3] = np.array(arguments, float) / (100, -100, 100)
        elif path == "/camera/1/rotation":
            self.pitch = math.radians(float(arguments[0]))
            self.pose[3] = -math.radians(float(arguments[1]))
        elif path == "/camera/1/size":
            self.image_size = list(map(int, arguments))
        elif path == "/camera/1/fov":
            self.fov = math.radians(float(arguments[0]))
        elif not path.startswith(("/camera/0/", "/cameras")):
            return b"error Can not find a handler"
        return b"ok"


def serve_client(server: socket.socket, handler: Callable[[socket.socket], None]) -> None:
    """Accept one connection on `server`, and pass it to `handler`."""
    with server.accept()[0] as connection, suppress(ConnectionError):
        if connection.family == socket.AF_INET:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        handler(connection)


def serve_unrealcv(server: socket.socket, simulator: MockSimulator, socket_directory: Path) -> None:
    """Serve `simulator` to one TCP client on `server`, and to all later ones on a Unix socket in `socket_directory`.

    This follows `UUnixTcpServer::OnClientConnected` on Linux. The TCP port stays open, so a later TCP client connects
    but never receives the handshake.
    """
    serve_client(server, simulator.handle_unrealcv_client)
    socket_file = socket_directory / f"unrealcv_{server.getsockname()[1]}.socket"
    socket_file.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as unix_server:
        unix_server.bind(str(socket_file))
        unix_server.listen(1)
        while True:
            serve_client(unix_server, simulator.handle_unrealcv_client)


def main() -> None:
    """Print the port, and serve clients until the process is killed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulator_type", choices=["airsim", "cosys_airsim", "unrealcv"])
    parser.add_argument("log", help="The request log. UnrealCV's Unix socket is created beside it, instead of in /tmp.")
    parser.add_argument("--settings", type=Path, help="An AirSim settings file with a front_custom camera.")
    parser.add_argument("--port", type=int, default=0, help="0 selects a free port. The port is printed at startup.")
    parser.add_argument("--city", type=int, nargs="+", default=[0], help="The seed of the city.")
    parser.add_argument("--size", type=int, nargs=2, default=[128, 64], help="The image width and height.")
    parser.add_argument("--fault", choices=["crash", "hang", "empty", "fall"])
    parser.add_argument("--fault-frame", type=int, default=0, help="The 1-based frame with the fault, or 0 for all.")
    options = parser.parse_args()
    simulator = MockSimulator(options)
    with socket.create_server(("127.0.0.1", options.port)) as server:
        print(server.getsockname()[1], flush=True)
        if options.simulator_type == "unrealcv":
            serve_unrealcv(server, simulator, Path(options.log).parent)
        while True:
            serve_client(server, simulator.handle_airsim_client)


if __name__ == "__main__":
    main()
