"""The base class of simulator clients: timeouts, reconnection and retries. A failure never yields a frame."""

import atexit
import shlex
import socket
import threading
import time
from abc import abstractmethod
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from flyvla.config.registry import NestedComponent
from flyvla.console import console
from flyvla.episode import Camera
from flyvla.errors import UserError, require, require_positive
from flyvla.geometry import Array
from flyvla.worlds import RenderOutput, World
from flyvla.worlds.asset_config import SceneAssetConfig
from flyvla.worlds.simulators.process import COMMAND, SimulatorProcess

if TYPE_CHECKING:
    from flyvla.worlds.point_cloud import PointCloud

RETRY_INTERVAL_SECONDS = 0.25
# Much larger than any frame. A larger length indicates another protocol, so the client fails instead of waiting.
MAX_RESPONSE_BYTES = 1 << 28
ASPECT_RATIO_TOLERANCE = 0.02
RESUME_HINT = "No unfinished episode was scored or stored. Check that the simulator starts, and rerun to resume."


@dataclass
class SimulatorConfig:
    """The settings that all simulator worlds share."""

    host: str = "127.0.0.1"
    port: int = 0
    timeout: float = 20.0  # the socket timeout, in seconds
    patience: float = 60.0  # the retry timeout of one frame, in seconds
    obstacles: SceneAssetConfig | None = None  # a mesh or point cloud of the scene, for collisions and route planning
    command: list[str] | None = None  # the program and arguments that start the simulator with this scene

    def __post_init__(self) -> None:
        require_positive(self, "timeout", "patience")
        require(0 < self.port < 65536, f"port is {self.port}, expected 1 to 65535.")
        require(self.command != [], "command is empty, expected a program and its arguments, or null.")

    @property
    def nested(self) -> list[NestedComponent]:
        """The `command`, if set, so that the registry applies its trust check."""
        return [("command", COMMAND, self.command)] if self.command else []

    @property
    def address(self) -> str:
        """A unique name of the simulator. Those with different commands never run together, so may share a port."""
        return f"{self.host}:{self.port}" + (f" ({shlex.join(self.command)})" if self.command else "")


class InvalidFrameError(Exception):
    """The simulator returned an unusable frame. The connection is intact, and a retry may succeed."""


class SimulatorWorld(World):
    """A world that requests its frames from a simulator over a socket. It connects when it first renders."""

    # Shared by all instances, because rendering one scene can stop the simulator of another.
    _lock: ClassVar = threading.Lock()
    # The only running simulator that was started from a `command`, and the world that started it.
    _launched: ClassVar[tuple["SimulatorWorld", SimulatorProcess] | None] = None

    def __init__(self, config: SimulatorConfig) -> None:
        self.config = config
        self.address = config.address
        self._socket: socket.socket | None = None
        self._request_count = 0
        self._obstacles: World | PointCloud | None = None
        if config.obstacles:
            from flyvla.worlds.obstacles import read_obstacles

            self._obstacles = read_obstacles(config.obstacles)
            self.bounds = self._obstacles.bounds
        # The connection settings are excluded, so that cached frames stay valid after a restart on another port.
        excluded_keys = {field.name for field in fields(SimulatorConfig)}
        render_settings = {key: value for key, value in vars(config).items() if key not in excluded_keys}
        self.identity = (type(self).__name__, render_settings, self._obstacles and self._obstacles.identity)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the socket. An unpickled world reconnects."""
        return vars(self) | {"_socket": None}

    @property
    def checks_collisions(self) -> bool:
        """Whether `config.obstacles` is set."""
        return self._obstacles is not None

    def open_socket(self) -> socket.socket:
        """Return a new connection to the simulator."""
        connection = socket.create_connection((self.config.host, self.config.port), self.config.timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    @abstractmethod
    def perform_handshake(self, connection: socket.socket) -> None:
        """Initialize the protocol on a new `connection`."""

    @abstractmethod
    def capture_frame(self, connection: socket.socket, pose: Array, camera: Camera) -> Array:
        """Move `camera` to `pose` through `connection`, and return a uint8 RGB image of shape [height, width, 3].

        An `InvalidFrameError` causes a retry, and an `OSError` causes a retry on a new connection.
        """

    def allocate_request_id(self) -> int:
        """Return the next request id. The ids start at 0 on each connection."""
        self._request_count += 1
        return self._request_count - 1

    def render(self, poses: Array, camera: Camera) -> RenderOutput:
        """Implement `World.render`, with one request per pose."""
        with self._lock:
            return RenderOutput(np.stack([self._capture_with_retries(pose, camera) for pose in poses]))

    def clearance(self, points: Array, max_distance: float) -> Array:
        """Implement `World.clearance` with the geometry of `config.obstacles`, if it is set."""
        if self._obstacles:
            return self._obstacles.clearance(points, max_distance)
        return super().clearance(points, max_distance)

    def close(self) -> None:
        """Close the connection. The next call of `render` reconnects."""
        if self._socket:
            self._socket.close()
        self._socket = None

    def _capture_with_retries(self, pose: Array, camera: Camera) -> Array:
        retry_timeout = self.config.patience
        deadline = None
        # Connection errors are expected while a simulator starts.
        is_starting = self.config.command and not self._socket
        while True:
            try:
                frame = self.capture_frame(self._ensure_connected(), pose, camera)
                break
            except (OSError, InvalidFrameError) as error:
                if isinstance(error, OSError):
                    # On the same connection, a late response would be read as the response to the next request.
                    self.close()
                    if not deadline and not is_starting:
                        console.print(f"The simulator at {self.address} failed ({error}). Reconnecting.")
                deadline = deadline or time.monotonic() + retry_timeout
                if time.monotonic() >= deadline:
                    self.close()
                    raise UserError(
                        f"The simulator at {self.address} returned no valid frame within patience={retry_timeout:g} "
                        f"seconds: {error}.\n{RESUME_HINT}"
                    ) from error
                time.sleep(RETRY_INTERVAL_SECONDS)
        height, width, _ = frame.shape
        require(
            abs(width * camera.height / (height * camera.width) - 1) < ASPECT_RATIO_TOLERANCE,
            f"Aspect ratio mismatch: the simulator at {self.address} returned {width}x{height}, expected the ratio "
            f"of the episodes' camera, {camera.width}x{camera.height}. Change the simulator's capture size.",
        )
        return frame

    def _ensure_connected(self) -> socket.socket:
        if not self._socket:
            self._switch_simulator()
            self._socket = self.open_socket()
            self._request_count = 0
            self.perform_handshake(self._socket)
        return self._socket

    def _switch_simulator(self) -> None:
        """Stop a launched simulator that has crashed or conflicts with this world, then run `command` if it is set."""
        config = self.config
        if SimulatorWorld._launched:
            owner, process = SimulatorWorld._launched
            if owner is self and (exit_status := process.get_exit_status()):
                stop_launched_simulator()
                raise UserError(f"The simulator at {self.address} exited with status {exit_status}.\n{RESUME_HINT}")
            if owner is not self and (config.command or config.port == owner.config.port):
                stop_launched_simulator()
        if config.command and not SimulatorWorld._launched:
            SimulatorWorld._launched = (self, SimulatorProcess(config.command, config.host, config.port))
            console.print(f"Starting the simulator at {self.address}.")


@atexit.register
def stop_launched_simulator() -> None:
    """Stop the simulator that was started from a `command`, if there is one."""
    if SimulatorWorld._launched:
        owner, process = SimulatorWorld._launched
        SimulatorWorld._launched = None
        owner.close()
        process.stop()


def receive_bytes(connection: socket.socket, max_bytes: int) -> bytes:
    """Return 1 to `max_bytes` bytes from `connection`, or raise ConnectionError if the peer has closed it."""
    if not (received := connection.recv(max_bytes)):
        raise ConnectionError("the simulator closed the connection")
    return received
