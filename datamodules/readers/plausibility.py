"""Checks that detect a wrong `flights.yaml` or a corrupt pose table. `skip_checks` disables those in `CHECKS`."""

from collections.abc import Mapping

import numpy as np

from flyvla.errors import UserError, require
from flyvla.geometry import MIN_HEADING_STEP, Array, compute_bearing, find_moving_steps, wrap_angle
from flyvla.storage.csv_reader import CsvTable

CHECKS = ("coordinates", "jumps", "yaw")
# In meters between consecutive rows. This limit cannot be disabled.
MAX_STEP = 500.0
MAX_SPEED = 75.0  # m/s
POSITION_NOISE = 2.0  # meters
# Without times, a step is a jump if it exceeds both this length in meters and this multiple of the median step.
MIN_JUMP_LENGTH = 20.0
MIN_JUMP_RATIO = 20.0
# In coordinate units. As degrees, these are 5 km in total and 100 m per row.
MAX_DEGREE_EXTENT = 0.05
MAX_DEGREE_STEP = 1e-3
EARTH_CIRCUMFERENCE = 4e7  # meters
MIN_COURSE_LENGTH = 5.0  # meters
ALIGNED_YAW_ERROR = np.radians(20)
YAW_ERROR_MARGIN = np.radians(10)


def check_coordinates(table: CsvTable, coordinates: Array, unit: float) -> None:
    """Reject `table` if its horizontal `coordinates`, in units of `unit` meters, look like latitude and longitude."""
    steps = np.linalg.norm(np.diff(coordinates, axis=0), axis=1)
    are_degrees = (
        1 < np.abs(coordinates).max() <= 360
        and 1e-5 < np.ptp(coordinates, axis=0).max() < MAX_DEGREE_EXTENT
        and np.median(steps[steps > 0]) < MAX_DEGREE_STEP
    )
    require(
        not are_degrees and np.abs(coordinates).max() * unit < EARTH_CIRCUMFERENCE,
        f"{table.format_location(0)}: the position ({coordinates[0, 0]:.10g}, {coordinates[0, 1]:.10g}) and "
        "the following ones look like latitude and longitude. Declare `frame: gps`. "
        f"{_format_skip_hint('coordinates')}",
    )


def check_step_limit(table: CsvTable, points: Array) -> None:
    """Reject `table` if two consecutive `points` are over `MAX_STEP` meters apart."""
    cause = f"the position is over {MAX_STEP:g} m from the previous row. Check the row and the `length` unit."
    table.reject_rows(_compute_step_lengths(points) > MAX_STEP, cause)


def check_jumps(table: CsvTable, points: Array, seconds: Array | None) -> None:
    """Reject `table` if its `points` at the times `seconds` are discontinuous, as after an estimator reset."""
    lengths = _compute_step_lengths(points)
    # Horizontal and vertical positions often come from sensors with different rates.
    for coordinates in (points[:, :2], points[:, 2:]):
        steps = _compute_step_lengths(coordinates)
        rows = np.flatnonzero(steps)
        if not len(rows):
            continue
        if seconds is None:
            limits = np.full(len(rows), max(MIN_JUMP_LENGTH, MIN_JUMP_RATIO * float(np.median(lengths[lengths > 0]))))
        else:
            # A log may repeat a position until the next measurement, or a time until the next clock tick.
            intervals = np.diff(seconds[[0, *rows]])
            update_period = np.median(intervals) if len(rows) > 2 else 0
            intervals = np.minimum(intervals, np.maximum(seconds[rows] - seconds[rows - 1], 2 * update_period))
            resolution = min(np.diff(np.unique(seconds)), default=np.inf)
            limits = POSITION_NOISE + MAX_SPEED * np.maximum(intervals, resolution)
        for row in rows[steps[rows] > limits][:1]:
            interval = "one row" if seconds is None else f"{seconds[row] - seconds[row - 1]:.3g} s"
            raise UserError(
                f"{table.format_location(row)}: the position jumps {steps[row]:.3g} m in {interval}. "
                f"Split the flight there if the position estimate was reset, or check the units. "
                f"{_format_skip_hint('jumps')}"
            )


def check_yaw_range(table: CsvTable, points: Array, yaws: Array, angles: Array, unit: str) -> None:
    """Reject `table` if its logged `angles` exceed two revolutions, unless they are unwrapped.

    `angles` were converted to radians from the declared `unit`, `yaws` are the same angles in ENU, and `points` give
    the course.
    """
    is_unwrapped = abs(angles[0]) <= 4 * np.pi and (np.abs(np.diff(angles)) < np.pi).all()
    if unit == "radians":
        # Slowly changing degrees are continuous too, but only a true angle turns with the course, as in an orbit.
        offsets, lengths = _compute_course_offsets(points, yaws)
        is_unwrapped = is_unwrapped and abs(lengths @ np.exp(1j * offsets)) > 0.8 * lengths.sum()
    if not is_unwrapped:
        cause = f"yaw exceeds two revolutions. Check that `angle: {unit}` is correct. {_format_skip_hint('yaw')}"
        table.reject_rows(np.abs(angles) > 4 * np.pi, cause)


def check_course(table: CsvTable, points: Array, yaws: Array, alternatives: Mapping[str, Array]) -> None:
    """Reject `table` if `yaws` do not follow the course of `points`, and one of `alternatives` does.

    `alternatives` maps another `flights.yaml` setting to the yaws that it would give. A difference from the course
    alone is not an error, because a drone can fly sideways or backward.
    """
    if (error := compute_yaw_error(points, yaws)) is None:
        return
    for setting, other_yaws in alternatives.items():
        other_error = compute_yaw_error(points, other_yaws) or 0.0
        require(
            other_error > ALIGNED_YAW_ERROR or error < 2 * other_error + YAW_ERROR_MARGIN,
            f"{table.path}: yaw differs from the course by {np.degrees(error):.0f} degrees on average, and by "
            f"{np.degrees(other_error):.0f} with `{setting}`. Declare that setting. {_format_skip_hint('yaw')}",
        )


def compute_yaw_error(points: Array, yaws: Array) -> float | None:
    """Return the distance-weighted mean angle between `yaws` and the course of `points`.

    Return None for a hover or a vertical climb, which has no course.
    """
    offsets, lengths = _compute_course_offsets(points, yaws)
    return float(np.average(np.abs(offsets), weights=lengths)) if lengths.sum() >= MIN_COURSE_LENGTH else None


def _format_skip_hint(check: str) -> str:
    return f"If the table is correct, declare `skip_checks: [{check}]`."


def _compute_course_offsets(points: Array, yaws: Array) -> tuple[Array, Array]:
    """Return yaw minus course, and the length, of each horizontal segment."""
    rows = find_moving_steps(np.pad(points[:, :2], [(0, 0), (0, 2)]), MIN_HEADING_STEP, np.inf)
    segments = np.diff(points[rows, :2], axis=0)
    return wrap_angle(yaws[rows[1:]] - compute_bearing(segments)), np.linalg.norm(segments, axis=1)


def _compute_step_lengths(points: Array) -> Array:
    return np.linalg.norm(np.diff(points, axis=0, prepend=points[:1]), axis=1)
