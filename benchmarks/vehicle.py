"""A mock multirotor on loopback, with the MAVLink messages of PX4 or ArduPilot and an MJPEG camera stream.

A proportional controller moves it toward its setpoint. It has no other dynamics.
"""

import contextlib
import io
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image
from pymavlink.dialects.v20 import ardupilotmega as mavlink

TICK_SECONDS = 0.02
# The proportional gains of x, y, z and yaw, per second.
CONTROLLER_GAINS = (1.0, 1.0, 1.0, 4.0)
FRAME_INTERVAL_SECONDS = 0.1
AUTOPILOT_IDS = {"px4": mavlink.MAV_AUTOPILOT_PX4, "ardupilot": mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA}
# "offboard" is PX4's Offboard mode and ArduPilot's Guided mode.
CUSTOM_MODES = {"px4": {"offboard": 6 << 16, "manual": 3 << 16}, "ardupilot": {"offboard": 4, "manual": 5}}


class MockVehicle:
    """A context manager that simulates `autopilot`, starting at `pose` in flyvla's frame.

    `render_frame(pose)` returns the camera's RGB image. To inject a fault, assign `mode`, `is_armed`, `is_connected`,
    `is_streaming`, `reset_counter` or `pose`.
    """

    def __init__(self, autopilot, pose, render_frame):
        self.autopilot = autopilot
        self.pose = np.array(pose, dtype=float)
        self.render_frame = render_frame
        self.mode = "manual"
        self.is_armed = True
        self.is_connected = True
        self.is_streaming = True
        self.reset_counter = 0
        self.received_messages = []  # (time, message)
        self.setpoints = []  # (time, setpoint position, vehicle pose)
        self.trajectory = []  # (time, pose)
        self._is_running = True
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._socket.setblocking(False)
        self._peer_address = None
        self._mav = mavlink.MAVLink(self, srcSystem=7, srcComponent=1)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _create_stream_handler(self))
        self.link_address = f"udpout:127.0.0.1:{self._socket.getsockname()[1]}"
        self.camera_url = f"http://127.0.0.1:{self._server.server_port}/camera.mjpg"

    def __enter__(self):
        self._threads = [threading.Thread(target=self._simulate), threading.Thread(target=self._server.serve_forever)]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._is_running = False
        self._server.shutdown()
        for thread in self._threads:
            thread.join()
        self._server.server_close()
        self._socket.close()

    def write(self, packet):
        """Send `packet` to the client. pymavlink calls this as the method of its output file."""
        if self._peer_address and self.is_connected:
            self._socket.sendto(packet, self._peer_address)

    def _simulate(self):
        start_time = now = time.monotonic()
        last_heartbeat_time = -1.0
        target = None
        while self._is_running:
            time.sleep(TICK_SECONDS)
            previous_time = now
            now = time.monotonic()
            target = self._receive_messages(now) or target
            rates = np.zeros(4)
            if self.mode == "offboard" and target:
                error = np.array([target.x, -target.y, -target.z, -target.yaw]) - self.pose
                error[3] = np.angle(np.exp(1j * error[3]))
                rates = error * CONTROLLER_GAINS
            self.pose = self.pose + rates * (now - previous_time)
            self.trajectory.append((now, self.pose))
            if now - last_heartbeat_time >= 1:
                last_heartbeat_time = now
                self._send_heartbeat()
            self._send_pose(int(1000 * (now - start_time)), rates)

    def _send_heartbeat(self):
        self._mav.heartbeat_send(
            type=mavlink.MAV_TYPE_QUADROTOR,
            autopilot=AUTOPILOT_IDS[self.autopilot],
            base_mode=mavlink.MAV_MODE_FLAG_CUSTOM_MODE_ENABLED | mavlink.MAV_MODE_FLAG_SAFETY_ARMED * self.is_armed,
            custom_mode=CUSTOM_MODES[self.autopilot][self.mode],
            system_status=mavlink.MAV_STATE_ACTIVE,
        )

    def _send_pose(self, time_boot_ms, rates):
        x, y, z, yaw = self.pose
        vx, vy, vz, yaw_rate = rates
        self._mav.local_position_ned_send(time_boot_ms, x=x, y=-y, z=-z, vx=vx, vy=-vy, vz=-vz)
        self._mav.attitude_send(
            time_boot_ms,
            roll=0,
            pitch=0,
            yaw=np.angle(np.exp(-1j * yaw)),
            rollspeed=0,
            pitchspeed=0,
            yawspeed=-yaw_rate,
        )
        if self.autopilot == "px4":
            self._mav.odometry_send(
                time_usec=1000 * time_boot_ms,
                frame_id=mavlink.MAV_FRAME_LOCAL_NED,
                child_frame_id=mavlink.MAV_FRAME_LOCAL_NED,
                x=x,
                y=-y,
                z=-z,
                q=[1, 0, 0, 0],
                pose_covariance=[0] * 21,
                velocity_covariance=[0] * 21,
                reset_counter=self.reset_counter,
                **dict.fromkeys(("vx", "vy", "vz", "rollspeed", "pitchspeed", "yawspeed"), 0),
            )

    def _receive_messages(self, now):
        """Record all pending messages, and return the last accepted position target, or None."""
        target = None
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while True:
                packet, self._peer_address = self._socket.recvfrom(4096)
                for message in self._mav.parse_buffer(packet) or ():
                    self.received_messages.append((now, message))
                    if message.get_type() == "SET_POSITION_TARGET_LOCAL_NED":
                        self.setpoints.append((now, np.array([message.x, -message.y, -message.z]), self.pose))
                        if self.is_connected and self.mode == "offboard":
                            target = message
        return target


def _create_stream_handler(vehicle):
    class StreamHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                while vehicle._is_running:
                    time.sleep(FRAME_INTERVAL_SECONDS)
                    if vehicle.is_streaming:
                        jpeg = io.BytesIO()
                        Image.fromarray(vehicle.render_frame(vehicle.pose)).save(jpeg, "JPEG", quality=95)
                        header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
                        self.wfile.write(header.encode() + jpeg.getvalue() + b"\r\n")

        def log_message(self, *_):
            pass

    return StreamHandler
