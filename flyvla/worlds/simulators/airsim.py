"""Clients for AirSim and Cosys-AirSim, over msgpack-RPC."""

import itertools
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import msgpack
import numpy as np
from scipy.spatial.transform import Rotation

from flyvla.episode import Camera
from flyvla.errors import require, require_positive
from flyvla.geometry import AIRSIM_SIGNS, Array
from flyvla.worlds.simulators.base import (
    MAX_RESPONSE_BYTES,
    InvalidFrameError,
    SimulatorConfig,
    SimulatorWorld,
    receive_bytes,
)

RPC_REQUEST = 0
RPC_RESPONSE = 1
SCENE_IMAGE_TYPE = 0
SETTINGS_FILE = Path(__file__).with_name("airsim-settings.json")
VECTOR_KEYS = ("x_val", "y_val", "z_val", "w_val")


@dataclass
class AirSimConfig(SimulatorConfig):
    """The settings of the `airsim` and `cosys_airsim` worlds."""

    port: int = 41451
    camera: str = "front_custom"
    vehicle: str = ""  # empty selects the first vehicle
    # The tolerances between the requested and the reported camera pose. OpenFly's camera is 1 m below the vehicle.
    max_offset: float | None = 2.5  # meters
    max_tilt: float | None = 3.0  # degrees

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_offset", "max_tilt")


class AirSimWorld(SimulatorWorld):
    """A world that is rendered by AirSim."""

    Config = AirSimConfig
    config: AirSimConfig
    # The differences between the `simGetImages` calls of AirSim and Cosys-AirSim.
    extra_arguments: ClassVar[list[Any]] = [False]
    extra_request_fields: ClassVar[dict[str, Any]] = {}
    rgb_channels = slice(None, None, -1)

    def __getstate__(self) -> dict[str, Any]:
        """Also omit the unpacker, which `perform_handshake` creates for each connection."""
        return super().__getstate__() | {"_unpacker": None}

    def perform_handshake(self, connection: socket.socket) -> None:
        """Discard the buffered bytes of any previous connection. The protocol itself has no handshake."""
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_RESPONSE_BYTES)

    def capture_frame(self, connection: socket.socket, pose: Array, camera: Camera) -> Array:
        """Implement `SimulatorWorld.capture_frame`."""
        vehicle = self.config.vehicle
        *position, yaw = (pose * AIRSIM_SIGNS).tolist()
        attitude = Rotation.from_euler("ZY", [yaw, camera.pitch])
        vehicle_pose = {
            "position": _encode_vector(position),
            "orientation": _encode_vector(attitude.as_quat().tolist()),
        }
        ignore_collision = True
        self._call_method(connection, "simSetVehiclePose", [vehicle_pose, ignore_collision, vehicle])
        request = {
            "camera_name": self.config.camera,
            "image_type": SCENE_IMAGE_TYPE,
            "pixels_as_float": False,
            "compress": False,
            **self.extra_request_fields,
        }
        images = self._call_method(connection, "simGetImages", [[request], vehicle, *self.extra_arguments])
        if not (images and images[0]["width"] and images[0]["height"]):
            raise InvalidFrameError("the image is empty")
        image = images[0]
        pixels = image["image_data_uint8"]
        shape = (image["height"], image["width"], 3)
        if len(pixels) != np.prod(shape):
            raise InvalidFrameError(f"the image has {len(pixels):,} bytes, expected {np.prod(shape):,}")
        self._validate_camera_pose(image, position, attitude)
        return np.frombuffer(pixels, np.uint8).reshape(shape)[..., self.rgb_channels]

    def _validate_camera_pose(self, image: dict[str, Any], position: list[float], attitude: Rotation) -> None:
        """Reject an `image` that was not captured at `position` and `attitude`.

        A teleport takes effect only at the next tick, and the physics engine keeps running after it.
        """
        offset = np.linalg.norm(_decode_vector(image["camera_position"]) - position)
        quaternion = _decode_vector(image["camera_orientation"])
        tilt = np.degrees(2 * np.arccos(min(abs(quaternion @ attitude.as_quat()), 1)))
        if not (offset <= (self.config.max_offset or np.inf) and tilt <= (self.config.max_tilt or np.inf)):
            raise InvalidFrameError(
                f"the camera is {offset:.1f} m and {tilt:.0f} degrees from the requested pose. Disable physics and "
                f"mount the camera horizontally, as {SETTINGS_FILE} does, or increase max_offset and max_tilt"
            )

    def _call_method(self, connection: socket.socket, method: str, arguments: list[Any]) -> Any:
        request_id = self.allocate_request_id()
        connection.sendall(msgpack.packb([RPC_REQUEST, request_id, method, arguments]))
        try:
            while not (responses := list(itertools.islice(self._unpacker, 1))):
                self._unpacker.feed(receive_bytes(connection, 1 << 20))
            message_type, response_id, rpc_error, result = responses[0]
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            raise ConnectionError("the response is not valid msgpack-RPC") from error
        if (message_type, response_id) != (RPC_RESPONSE, request_id):
            raise ConnectionError(f"the response does not match request {request_id}")
        require(
            rpc_error is None,
            f"The simulator at {self.address} rejected {method}: {rpc_error}\n"
            "Check the world's camera and vehicle, and whether its type is airsim or cosys_airsim. "
            f"{SETTINGS_FILE} has settings that match the defaults.",
        )
        return result


class CosysAirSimWorld(AirSimWorld):
    """A world that is rendered by Cosys-AirSim, which returns RGB instead of BGR."""

    extra_arguments: ClassVar[list[Any]] = []
    extra_request_fields: ClassVar[dict[str, Any]] = {"annotation_name": ""}
    rgb_channels = slice(None)


def _encode_vector(values: list[float]) -> dict[str, float]:
    return dict(zip(VECTOR_KEYS, values, strict=False))


def _decode_vector(components: dict[str, float]) -> Array:
    return np.array([components[key] for key in VECTOR_KEYS if key in components])
