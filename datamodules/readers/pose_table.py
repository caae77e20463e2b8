"""Conversion of a pose table from its declared coordinate frame and units to flyvla's."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pymap3d
from omegaconf import MISSING
from scipy.spatial.transform import Rotation

from flyvla.datamodules.readers import plausibility
from flyvla.errors import require, require_choice
from flyvla.geometry import AIRSIM_SIGNS, Array, compute_bearing, wrap_angle
from flyvla.storage.csv_reader import NUMBER_PATTERN, CsvTable, read_table

LENGTH_UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048}  # in meters
ANGLE_UNITS = {"degrees": np.pi / 180, "radians": 1.0, "centidegrees": np.pi / 18000}  # in radians
TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}  # in seconds
# Of latitude and longitude, in degrees. MAVLink, ArduPilot and PX4 log degE7.
COORDINATE_UNITS = {"degrees": 1.0, "degE7": 1e-7}
AXES = {
    sign + name: axis * float(sign + "1") for sign in ("", "-") for name, axis in zip("xyz", np.eye(3), strict=True)
}
# The accepted headers of the position columns, by coordinate frame.
POSITION_COLUMNS = {
    "enu": {"x": ["x", "east", "tx"], "y": ["y", "north", "ty"], "z": ["z", "up", "tz"]},
    "ned": {"x": ["x", "north"], "y": ["y", "east"], "z": ["z", "down"]},
    "airsim": {"x": ["x"], "y": ["y"], "z": ["z"]},
    "gps": {"latitude": ["latitude", "lat"], "longitude": ["longitude", "lon", "lng"], "altitude": ["altitude", "alt"]},
}
QUATERNION_COLUMNS = ("qx", "qy", "qz", "qw")
OPTIONAL_COLUMNS = {
    "yaw": ["yaw", "heading"],
    **{name: [name] for name in QUATERNION_COLUMNS},
    "time": ["time", "timestamp", "t"],
    "image": ["image"],
    "gimbal_pitch": [
        "gimbal_pitch",
        "gimbal pitch",
        "gimbalpitch",
        "gimbal.pitch",
        "gimbal_pitch(degrees)",
        "camera_pitch",
    ],
}
MISSING_VALUES = ("", "nan", "-nan")
# The sine of 85 degrees. The bearing of a steeper axis is noise.
MAX_FORWARD_SLOPE = 0.996


@dataclass
class PoseFormat:
    """The coordinate frame, units and column names of a pose table."""

    frame: str = MISSING
    length: str = MISSING  # the unit of positions
    angle: str | None = None  # the unit of the yaw and gimbal_pitch columns
    time: str | None = None  # the unit of the time column
    video_start: float | None = None  # the table's time at the first video frame; by default, that of the first row
    attitude: str | None = None  # the frame of the yaw or the quaternion; by default `frame`, and ned for gps
    origin: list[float] | None = None  # for gps: latitude, longitude and altitude; by default, the first row
    columns: dict[str, str] = field(default_factory=dict)  # the header of each column that has a nonstandard one
    coordinates: str = "degrees"  # for gps: the unit of the latitude and longitude columns
    forward_axis: str | None = None  # the axis of the quaternion's sensor that points forward; by default x
    skip_checks: list[str] = field(default_factory=list)  # plausibility checks that a legitimate flight fails

    def __post_init__(self) -> None:
        require_choice("frame", self.frame, POSITION_COLUMNS)
        choices_by_key: dict[str, Iterable[str]] = {
            "length": LENGTH_UNITS,
            "angle": ANGLE_UNITS,
            "time": TIME_UNITS,
            "coordinates": COORDINATE_UNITS,
            "forward_axis": AXES,
            "attitude": POSITION_COLUMNS.keys() - {"gps"},
        }
        for key, choices in choices_by_key.items():
            if (value := getattr(self, key)) is not None:
                require_choice(key, value, choices)
        for name in self.skip_checks:
            require_choice("check in skip_checks:", name, plausibility.CHECKS)
        for name in self.columns:
            require_choice("column", name, POSITION_COLUMNS[self.frame] | OPTIONAL_COLUMNS)
        require(
            self.origin is None or (self.frame == "gps" and len(self.origin) == 3 and np.isfinite(self.origin).all()),
            f"origin is {self.origin} with `frame: {self.frame}`, "
            "expected [latitude, longitude, altitude] with `frame: gps`.",
        )

    def read_table(self, path: Path) -> CsvTable:
        """Read the columns of this format from the file `path`."""
        required = POSITION_COLUMNS[self.frame] | {name: [header.strip()] for name, header in self.columns.items()}
        optional = {name: headers for name, headers in OPTIONAL_COLUMNS.items() if name not in required}
        return read_table(path, required, optional, is_log=True)

    def find_rows_with_fix(self, table: CsvTable) -> Array:
        """Return the rows of `table` that have a position. A GPS receiver without a fix logs zeros, NaN or nothing."""
        rows = np.arange(len(table))
        if self.frame != "gps":
            return rows
        rows = rows[[cell.lower() not in MISSING_VALUES for cell in table.columns["latitude"]]]
        numeric_table = table.select_rows(rows)
        rows = rows[(numeric_table.parse_numbers("latitude") != 0) | (numeric_table.parse_numbers("longitude") != 0)]
        require(len(rows), f"{table.path} has no GPS fix: latitude and longitude are 0, NaN or empty in every row.")
        return rows

    def read_poses(self, table: CsvTable) -> Array:
        """Return the [rows, 4] poses of `table` in flyvla's frame, after running the plausibility checks."""
        points = self._read_points(table)
        yaws = self._compute_yaws(table, points)
        plausibility.check_step_limit(table, points)
        # Without a declared unit, times still define the order. Dates and clock times are not parsed.
        has_times = "time" in table and all(map(NUMBER_PATTERN.fullmatch, table.columns["time"]))
        times = self._read_times(table) if has_times else None
        if "jumps" not in self.skip_checks:
            seconds = times * TIME_UNITS[self.time] if times is not None and self.time else None
            plausibility.check_jumps(table, points, seconds)
        return np.column_stack([points, wrap_angle(yaws)])

    def read_seconds(self, table: CsvTable) -> Array:
        """Return the time column of `table` in seconds."""
        require(self.time, f"{table.path} has a column time. Declare its unit, for example `time: s`.")
        return self._read_times(table) * TIME_UNITS[str(self.time)]

    def read_gimbal_pitches(self, table: CsvTable) -> Array | None:
        """Return the gimbal_pitch column of `table` in radians, or None if there is no such column."""
        if "gimbal_pitch" not in table:
            return None
        pitches = self._read_angles(table, "gimbal_pitch")
        cause = f"gimbal_pitch is outside -90 to 90 degrees. Check `angle: {self.angle}`, and that 0 is horizontal."
        table.reject_rows(np.abs(pitches) > np.radians(91), cause)
        return pitches.clip(-np.pi / 2, np.pi / 2)

    def _read_times(self, table: CsvTable) -> Array:
        times = table.parse_numbers("time")
        cause = "time is earlier than in the previous row. Sort the rows by time."
        table.reject_rows(np.diff(times, prepend=-np.inf) < 0, cause)
        return times

    def _read_angles(self, table: CsvTable, column: str) -> Array:
        require(self.angle, f"{table.path} has a column {column}. Declare `angle: degrees` or `angle: radians`.")
        return table.parse_numbers(column) * ANGLE_UNITS[str(self.angle)]

    def _read_points(self, table: CsvTable) -> Array:
        if self.frame == "gps":
            return self._read_gps_points(table)
        x, y, z = map(table.parse_numbers, ("x", "y", "z"))
        unit = LENGTH_UNITS[self.length]
        if "coordinates" not in self.skip_checks:
            plausibility.check_coordinates(table, np.column_stack([x, y]), unit)
        if self.frame == "ned":
            return unit * np.column_stack([y, x, -z])
        return unit * np.column_stack([x, y, z]) * (AIRSIM_SIGNS[:3] if self.frame == "airsim" else 1)

    def _read_gps_points(self, table: CsvTable) -> Array:
        length_unit = LENGTH_UNITS[self.length]
        coordinate_unit = COORDINATE_UNITS[self.coordinates]
        latitudes = table.parse_numbers("latitude") * coordinate_unit
        longitudes = table.parse_numbers("longitude") * coordinate_unit
        altitudes = table.parse_numbers("altitude")
        cause = "latitude and longitude must be degrees. For 1e-7 degrees, declare `coordinates: degE7`."
        table.reject_rows((np.abs(latitudes) > 90) | (np.abs(longitudes) > 360), cause)
        require(
            self.coordinates == "degrees" or np.abs([latitudes, longitudes]).max() > 360 * coordinate_unit,
            f"{table.path}: latitude and longitude look like degrees, but `coordinates` is {self.coordinates}.",
        )
        origin_latitude, origin_longitude, origin_altitude = self.origin or (latitudes[0], longitudes[0], altitudes[0])
        east, north, _ = pymap3d.geodetic2enu(
            lat=latitudes,
            lon=longitudes,
            h=altitudes * length_unit,
            lat0=origin_latitude,
            lon0=origin_longitude,
            h0=origin_altitude * length_unit,
        )
        # Use the altitude as z, so that z is constant at constant altitude despite the Earth's curvature.
        return np.column_stack([east, north, (altitudes - origin_altitude) * length_unit])

    def _compute_yaws(self, table: CsvTable, points: Array) -> Array:
        has_quaternion = all(name in table for name in QUATERNION_COLUMNS)
        require(
            has_quaternion or "yaw" in table, f"{table.path} has neither a column yaw nor all of qw, qx, qy and qz."
        )
        angles = self._read_quaternion_bearings(table) if has_quaternion else self._read_angles(table, "yaw")
        attitude = self.attitude or ("ned" if self.frame == "gps" else self.frame)
        yaws = _convert_to_enu(angles, attitude)
        if "yaw" not in self.skip_checks:
            alternatives = {f"attitude: {frame}": _convert_to_enu(angles, frame) for frame in ("enu", "ned")}
            if not has_quaternion:
                plausibility.check_yaw_range(table, points=points, yaws=yaws, angles=angles, unit=str(self.angle))
                for unit in ("degrees", "radians"):
                    rescaled_angles = angles / ANGLE_UNITS[str(self.angle)] * ANGLE_UNITS[unit]
                    if np.abs(rescaled_angles).max() <= 4 * np.pi:
                        alternatives[f"angle: {unit}"] = _convert_to_enu(rescaled_angles, attitude)
            plausibility.check_course(table, points, yaws, alternatives)
        return yaws

    def _read_quaternion_bearings(self, table: CsvTable) -> Array:
        quaternions = np.column_stack(list(map(table.parse_numbers, QUATERNION_COLUMNS)))
        cause = "the quaternion's norm is not 1. Check the columns qw, qx, qy and qz."
        table.reject_rows(np.abs(np.linalg.norm(quaternions, axis=1) - 1) > 0.05, cause)
        rotations = Rotation.from_quat(quaternions)
        require(
            self.forward_axis or np.median(np.abs(rotations.apply(AXES["z"])[:, 2])) > np.cos(np.pi / 4),
            f"{table.path}: the quaternion's z axis is over 45 degrees from vertical, so it describes a sensor and not "
            "the body. Declare which axis points forward, such as `forward_axis: z` for a camera's optical frame.",
        )
        forward = rotations.apply(AXES[self.forward_axis or "x"])
        require(
            np.median(np.abs(forward[:, 2])) < MAX_FORWARD_SLOPE,
            f"{table.path}: the quaternion's {self.forward_axis} axis is vertical, so it has no heading. "
            "Declare another forward_axis, such as -y for the top of a downward camera's image.",
        )
        return compute_bearing(forward)


def _convert_to_enu(angles: Array, attitude: str) -> Array:
    return angles if attitude == "enu" else -angles if attitude == "airsim" else np.pi / 2 - angles
