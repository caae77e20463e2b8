"""An HTTP server for UAV-Flow's evaluator, whose coordinates are in centimeters, with y right and yaw clockwise."""

import base64
import io
import ipaddress
import json
import threading
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from flyvla.camera import create_optional_camera
from flyvla.errors import UserError, require
from flyvla.geometry import Array, to_world, wrap_angle
from flyvla.runtime.missions import MissionRegistry
from flyvla.runtime.pilot import Pilot
from flyvla.storage.images import open_image

MAX_BODY_BYTES = 16 << 20
MAX_PIXELS = 4096 * 4096
MAX_SESSION_ID_LENGTH = 256
# Converts x, y, z and yaw from flyvla's coordinates to the evaluator's.
EVALUATOR_SCALE = np.array([100.0, -100.0, 100.0, -1.0])


@dataclass
class ServerSession:
    """Implements the endpoints of the protocol. `fov` and `pitch` describe the clients' camera, in degrees."""

    pilot: Pilot
    seed: int = 0
    # The evaluator encodes OpenCV's BGR arrays as if they were RGB.
    bgr: bool = True
    fov: float | None = None
    pitch: float = 0.0

    def __post_init__(self) -> None:
        # Validates `fov` and `pitch` before the first request.
        create_optional_camera(self.fov, self.pitch, (1, 1))
        self.missions = MissionRegistry(lambda instruction: self.pilot.start(instruction, self.seed))

    def reset(self, request: Any, host: str) -> dict[str, Any]:
        """Handle the /reset `request` from `host`, and return the response body."""
        self.missions.reset(_identify_client(request, host))
        return {"status": "ok"}

    def predict(self, request: Any, host: str) -> dict[str, Any]:
        """Handle the /predict `request` from `host`, and return the response body."""
        require(isinstance(request, dict), 'Expected a JSON object with "image", "proprio" and "instr".')
        for key in ("image", "instr"):
            require(isinstance(request.get(key), str), f'"{key}" must be a string.')
        frame = _decode_frame(request["image"])
        pose = _parse_pose(request.get("proprio"))
        camera = create_optional_camera(self.fov, self.pitch, frame.shape[1::-1])
        pixels = self.pilot.preprocess(frame, camera)
        record = self.missions.get_or_create_record(_identify_client(request, host), request["instr"], pose)
        plan = self.pilot.step(record.get_mission(), pixels[..., ::-1] if self.bgr else pixels, pose)
        waypoints, done = plan.first(self.pilot.execute)
        record.path = to_world(waypoints, pose)
        action = record.path * EVALUATOR_SCALE
        action[:, 3] = wrap_angle(action[:, 3])
        return {"action": action.tolist(), "done": done}


class PolicyServer(ThreadingHTTPServer):
    """Serves `session` at `host` and `port`, one request at a time."""

    def __init__(self, host: str, port: int, session: ServerSession) -> None:
        try:
            super().__init__((host, port), RequestHandler)
        except OSError as error:
            raise UserError(f"Cannot listen at {host}:{port}: {error.strerror}.") from error
        self.session = session
        self.session_lock = threading.Lock()
        is_loopback = ipaddress.ip_address(str(self.server_address[0])).is_loopback
        self.allowed_hosts = {host, self.server_address[0], "localhost"} if is_loopback else None


class RequestHandler(BaseHTTPRequestHandler):
    """Validates a request, and routes it to the server's session."""

    server: PolicyServer
    timeout = 30

    def do_POST(self) -> None:
        """Send the JSON response. An invalid request gets a 4xx status and the key "error"."""
        try:
            status, response = self._route_request()
        except (UserError, ValueError, RecursionError) as error:
            status = HTTPStatus.BAD_REQUEST
            response = str(error)
        body = json.dumps(response if status == HTTPStatus.OK else {"error": response}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _route_request(self) -> tuple[HTTPStatus, Any]:
        server = self.server
        length = int(self.headers.get("Content-Length", 0))
        # A web page can post to loopback, directly or through DNS rebinding.
        host_name = urlsplit(f"//{self.headers.get('Host', '')}").hostname
        if "Origin" in self.headers or (server.allowed_hosts and host_name not in server.allowed_hosts):
            return HTTPStatus.FORBIDDEN, "Requests from web pages, or to other host names, are rejected."
        if not 0 <= length <= MAX_BODY_BYTES:
            message = f"The request has {length} bytes, and the limit is {MAX_BODY_BYTES}."
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message
        body = self.rfile.read(length)
        client_host = self.client_address[0]
        with server.session_lock:
            if self.path == "/reset":
                return HTTPStatus.OK, server.session.reset(json.loads(body or "{}"), client_host)
            if self.path == "/predict":
                return HTTPStatus.OK, server.session.predict(json.loads(body), client_host)
        return HTTPStatus.NOT_FOUND, "The endpoints are /reset and /predict."


def _identify_client(request: Any, host: str) -> tuple[str, str]:
    session_id = request.get("session", "") if isinstance(request, dict) else ""
    require(
        isinstance(session_id, str) and len(session_id) <= MAX_SESSION_ID_LENGTH,
        f'"session" must be a string of at most {MAX_SESSION_ID_LENGTH} characters.',
    )
    return host, session_id


def _decode_frame(text: str) -> Array:
    try:
        content = base64.b64decode(text)
    except ValueError as error:
        raise UserError(f'"image" is not base64: {error}.') from error
    return np.array(open_image(io.BytesIO(content), '"image"', ("PNG", "JPEG"), MAX_PIXELS).convert("RGB"))


def _parse_pose(proprio: Any) -> Array:
    require(
        isinstance(proprio, list)
        and len(proprio) == 4
        and all(type(value) in (int, float) and abs(value) < 1e9 for value in proprio),
        '"proprio" must be four finite numbers: x, y and z in centimeters, and yaw in degrees.',
    )
    return np.array([*proprio[:3], np.radians(proprio[3])]) / EVALUATOR_SCALE
