"""The MAVLink connection to PX4 or ArduPilot. It sends only heartbeats, telemetry requests and position setpoints."""

import time
from typing import Any

from pymavlink import mavutil
from pymavlink.dialects.v20 import common as mavlink

from flyvla.aircraft.telemetry import NED_SIGNS, Telemetry
from flyvla.errors import UserError, require
from flyvla.geometry import Array

CONNECT_TIMEOUT_SECONDS = 15.0
HEARTBEAT_INTERVAL_SECONDS = 1.0
SUPPORTED_AUTOPILOTS = (mavlink.MAV_AUTOPILOT_PX4, mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA)
# ArduPilot's other vehicle types use different mode numbers, and cannot hover.
MULTIROTOR_TYPES = [
    getattr(mavlink, f"MAV_TYPE_{name}")
    for name in ("QUADROTOR", "COAXIAL", "HEXAROTOR", "OCTOROTOR", "TRICOPTER", "DODECAROTOR", "DECAROTOR")
]
POSITION_AND_YAW_MASK = sum(
    getattr(mavlink, f"POSITION_TARGET_TYPEMASK_{name}_IGNORE")
    for name in ("VX", "VY", "VZ", "AX", "AY", "AZ", "YAW_RATE")
)
TELEMETRY_HZ = 25


class MavlinkConnection:
    """A context manager that connects to the autopilot at `address`. `baud` applies to serial devices."""

    telemetry: Telemetry

    def __init__(self, address: str, baud: int) -> None:
        self._address = address
        self._baud = baud
        self._start_time = time.monotonic()
        self._last_heartbeat_time = -1.0

    def __enter__(self) -> "MavlinkConnection":
        try:
            # By default pymavlink identifies as a ground station, which would suppress the ground station failsafe.
            self._connection = mavutil.mavlink_connection(
                self._address, self._baud, source_system=1, source_component=mavlink.MAV_COMP_ID_ONBOARD_COMPUTER
            )
        except (OSError, ValueError) as error:
            raise UserError(f"--link {self._address} cannot be opened: {error}.") from error
        try:
            heartbeat = self._wait_for_autopilot()
        except UserError:
            self._connection.close()
            raise
        self._target_system = heartbeat.get_srcSystem()
        self._target_component = heartbeat.get_srcComponent()
        self._connection.mav.srcSystem = self._target_system
        self.telemetry = Telemetry(heartbeat, time.monotonic())
        return self

    def __exit__(self, *_: Any) -> None:
        self._connection.close()

    def poll_messages(self) -> None:
        """Pass all received autopilot messages to `telemetry`, and send a heartbeat once per second."""
        while message := self._connection.recv_msg():
            if (message.get_srcSystem(), message.get_srcComponent()) == (self._target_system, self._target_component):
                self.telemetry.handle_message(message, time.monotonic())
        now = time.monotonic()
        if now - self._last_heartbeat_time >= HEARTBEAT_INTERVAL_SECONDS:
            is_first_poll = self._last_heartbeat_time < 0
            self._last_heartbeat_time = now
            self._send_heartbeat()
            if is_first_poll or not self.telemetry.is_fresh(now):
                self._request_telemetry()

    def send_setpoint(self, setpoint: Array) -> None:
        """Send `setpoint`, which is (x, y, z, yaw) in flyvla's frame, as a position target in the local NED frame."""
        north, east, down, yaw = setpoint * NED_SIGNS
        self._connection.mav.set_position_target_local_ned_send(
            time_boot_ms=int(1000 * (time.monotonic() - self._start_time)),
            target_system=self._target_system,
            target_component=self._target_component,
            coordinate_frame=mavlink.MAV_FRAME_LOCAL_NED,
            type_mask=POSITION_AND_YAW_MASK,
            x=north,
            y=east,
            z=down,
            yaw=yaw,
            **dict.fromkeys(("vx", "vy", "vz", "afx", "afy", "afz", "yaw_rate"), 0.0),
        )

    def _wait_for_autopilot(self) -> Any:
        """Return the first heartbeat that comes from an autopilot."""
        while time.monotonic() - self._start_time < CONNECT_TIMEOUT_SECONDS:
            self._send_heartbeat()
            heartbeat = self._connection.recv_match(type="HEARTBEAT", blocking=True, timeout=1)
            # Ground stations, gimbals and cameras also send heartbeats.
            if heartbeat and heartbeat.autopilot != mavlink.MAV_AUTOPILOT_INVALID:
                require(
                    heartbeat.autopilot in SUPPORTED_AUTOPILOTS and heartbeat.type in MULTIROTOR_TYPES,
                    f"--link {self._address} reports MAV_AUTOPILOT {heartbeat.autopilot} and MAV_TYPE "
                    f"{heartbeat.type}, expected a multirotor with PX4 or ArduPilot.",
                )
                return heartbeat
        raise UserError(
            f"No autopilot heartbeat was received on --link {self._address} within {CONNECT_TIMEOUT_SECONDS:g} s. "
            "Check --link and --baud."
        )

    def _send_heartbeat(self) -> None:
        self._connection.mav.heartbeat_send(
            type=mavlink.MAV_TYPE_ONBOARD_CONTROLLER,
            autopilot=mavlink.MAV_AUTOPILOT_INVALID,
            base_mode=0,
            custom_mode=0,
            system_status=mavlink.MAV_STATE_ACTIVE,
        )

    def _request_telemetry(self) -> None:
        message_ids = [mavlink.MAVLINK_MSG_ID_LOCAL_POSITION_NED, mavlink.MAVLINK_MSG_ID_ATTITUDE]
        if self.telemetry.is_px4:
            message_ids.append(mavlink.MAVLINK_MSG_ID_ODOMETRY)
        for message_id in message_ids:
            self._connection.mav.command_long_send(
                target_system=self._target_system,
                target_component=self._target_component,
                command=mavlink.MAV_CMD_SET_MESSAGE_INTERVAL,
                confirmation=0,
                param1=message_id,
                param2=1e6 / TELEMETRY_HZ,  # the interval in microseconds
                **dict.fromkeys(("param3", "param4", "param5", "param6", "param7"), 0),
            )
