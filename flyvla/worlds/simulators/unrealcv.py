"""A client for UnrealCV. As in OpenFly, camera 1 captures the images and camera 0 is moved with it."""

import io
import itertools
import socket
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flyvla.episode import Camera
from flyvla.errors import UserError, require
from flyvla.geometry import Array
from flyvla.storage.images import open_image
from flyvla.worlds.simulators.base import (
    MAX_RESPONSE_BYTES,
    InvalidFrameError,
    SimulatorConfig,
    SimulatorWorld,
    receive_bytes,
)

MAGIC = 0x9E2B83C1
HEADER = struct.Struct("<II")  # the magic number and the payload length
# Unreal's frame is left-handed, in centimeters.
UNREAL_SCALE = np.array([100.0, -100.0, 100.0])
# Unreal streams the level around the player, which is camera 0.
CAMERA_IDS = (0, 1)
# Hard-coded in the server, which ignores TMPDIR.
SOCKET_DIRECTORY = Path("/tmp")
LOCAL_HOSTS = ("127.0.0.1", "localhost")


@dataclass
class UnrealCvConfig(SimulatorConfig):
    """The settings of the `unrealcv` world."""

    port: int = 9000


class UnrealCvWorld(SimulatorWorld):
    """A world that is rendered by an Unreal Engine program with the UnrealCV plugin."""

    Config = UnrealCvConfig

    def open_socket(self) -> socket.socket:
        """Connect to the server's Unix socket if it has one, and otherwise over TCP.

        On Linux, the server serves only its first client over TCP, and all later ones on a Unix socket.
        """
        config = self.config
        if sys.platform == "linux" and config.host in LOCAL_HOSTS:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(config.timeout)
            # This fails before the first client has disconnected, and on the stale socket file of a killed server.
            if connection.connect_ex(str(SOCKET_DIRECTORY / f"unrealcv_{config.port}.socket")) == 0:
                return connection
            connection.close()
        return super().open_socket()

    def perform_handshake(self, connection: socket.socket) -> None:
        """Read the server's confirmation from `connection`, and spawn camera 1."""
        try:
            confirmation = _receive_message(connection)
        except TimeoutError as error:
            raise ConnectionError(
                "the handshake timed out. UnrealCV serves one client at a time, and on Linux it must be restarted "
                "before a client on another host or in another container can reconnect"
            ) from error
        if not confirmation.startswith(b"connected"):
            raise ConnectionError("the server rejected the connection, and may have another client")
        self._configured_camera: Camera | None = None
        self._send_request(connection, "vset /cameras/spawn")

    def capture_frame(self, connection: socket.socket, pose: Array, camera: Camera) -> Array:
        """Implement `SimulatorWorld.capture_frame`."""
        if camera != self._configured_camera:
            self._send_request(connection, f"vset /camera/1/size {camera.width} {camera.height}")
            fov = round(float(np.degrees(camera.fov)), 6)
            # Old servers lack this command, and have a fixed field of view of 90 degrees.
            self._send_request(connection, f"vset /camera/1/fov {fov}", raise_on_error=fov != 90)
            self._configured_camera = camera
        settings = {"location": pose[:3] * UNREAL_SCALE, "rotation": np.degrees([camera.pitch, -pose[3], 0])}
        for (name, values), camera_id in itertools.product(settings.items(), CAMERA_IDS):
            # The server's patterns do not match scientific notation.
            arguments = " ".join(np.format_float_positional(value, trim="0") for value in values)
            self._send_request(connection, f"vset /camera/{camera_id}/{name} {arguments}")
        response = self._send_request(connection, "vget /camera/1/lit png", raise_on_error=False)
        try:
            return np.asarray(open_image(io.BytesIO(response), formats=("PNG",)).convert("RGB"))
        except UserError as error:
            raise InvalidFrameError(f"the response starts with {response[:80]!r}, expected a complete PNG") from error

    def _send_request(self, connection: socket.socket, command: str, raise_on_error: bool = True) -> bytes:
        """Send `command`, and return the body of the response."""
        request_id = self.allocate_request_id()
        prefix = b"%d:" % request_id
        message = prefix + command.encode()
        connection.sendall(HEADER.pack(MAGIC, len(message)) + message)
        response = _receive_message(connection)
        if not response.startswith(prefix):
            raise ConnectionError(f"the response does not match request {request_id}")
        body = response.removeprefix(prefix)
        require(
            not (raise_on_error and body.startswith(b"error")),
            f'The simulator at {self.address} rejected "{command}": {body[:200].decode(errors="replace")}',
        )
        return body


def _receive_message(connection: socket.socket) -> bytes:
    magic, length = HEADER.unpack(_receive_exactly(connection, HEADER.size))
    if magic != MAGIC or length > MAX_RESPONSE_BYTES:
        raise ConnectionError("the response is not a valid UnrealCV message")
    return _receive_exactly(connection, length)


def _receive_exactly(connection: socket.socket, byte_count: int) -> bytes:
    received = bytearray()
    while len(received) < byte_count:
        received += receive_bytes(connection, byte_count - len(received))
    return bytes(received)
