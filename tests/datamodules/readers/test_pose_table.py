"""Pose tables as loggers write them, and `flights.yaml` settings that contradict them."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from flyvla.datamodules.readers.flights import FlightLogReader
from flyvla.datamodules.readers.splits import SplitConfig

STEPS = np.arange(40.0)
ANGLES = np.linspace(0, 6 * np.pi, 200)
ORBIT = 30 * np.cos(ANGLES), 30 * np.sin(ANGLES)
# The meters in a degree of latitude at 52 degrees north.
LATITUDES = 52 + STEPS / 111_267.4


def format_table(separator=",", **columns):
    rows = np.column_stack(np.broadcast_arrays(*columns.values())).tolist()
    return "".join(separator.join(map(str, row)) + "\n" for row in [columns, *rows])


def write_flight(root, table, **log_settings):
    (root / "oak").mkdir(exist_ok=True)
    defaults = {"frame": "enu", "length": "m", "angle": "degrees", "time": "s", "fov": 90, "size": [64, 32]}
    (root / "flights.yaml").write_text(json.dumps(defaults | log_settings))
    (root / "oak/instruction.txt").write_text("Fly to the oak.")
    (root / "oak/poses.csv").write_bytes(table.encode("latin-1"))
    return FlightLogReader(SplitConfig(str(root), held_out={}))


def read_episode(root, table, **log_settings):
    scan_result = write_flight(root, table, **log_settings).scan_split("train")
    assert scan_result.episodes, scan_result.format_summary()
    return scan_result.episodes[0]


def read_error(root, table, **log_settings):
    (issue,) = write_flight(root, table, **log_settings).scan_split("train").issues
    return issue.cause


IMPLAUSIBLE_TABLES = {
    "reset": (
        {"t": STEPS / 10, "x": STEPS, "y": 40 * (STEPS > 19), "z": 9, "yaw": 0},
        "jumps",
        "line 22: .* 40 m in 0.1 s",
    ),
    "altitude_reset": (
        {"t": STEPS / 10, "x": STEPS, "y": 0, "z": 40 * (STEPS > 19), "yaw": 0},
        "jumps",
        "line 22: .* 40 m",
    ),
    "untimed_reset": ({"x": STEPS, "y": 40 * (STEPS > 19), "z": 9, "yaw": 0}, "jumps", "line 22: .* 40 m in one row"),
    "radians": ({"x": -STEPS, "y": STEPS, "z": 9, "yaw": 0.75 * np.pi}, "yaw", "`angle: radians`"),
    "compass": ({"x": 0, "y": STEPS, "z": 9, "yaw": 0}, "yaw", "by 90 degrees .* `attitude: ned`"),
    "longitude": ({"x": 4, "y": LATITUDES, "z": 9, "yaw": 90}, "coordinates", "`frame: gps`"),
    "degE7": ({"x": 4e7, "y": LATITUDES * 1e7, "z": 9, "yaw": 90}, "coordinates", "`frame: gps`"),
}


@pytest.mark.parametrize("name", IMPLAUSIBLE_TABLES)
def test_implausible_table_is_rejected_unless_check_is_skipped(tmp_path, name):
    columns, check, message = IMPLAUSIBLE_TABLES[name]
    error = read_error(tmp_path, format_table(**columns))
    assert re.search(message, error) and f"skip_checks: [{check}]" in error
    assert read_episode(tmp_path, format_table(**columns), skip_checks=[check]).poses[0, 2] in (0, 9)


@pytest.mark.parametrize(
    ("columns", "log_settings", "message"),
    [
        ({"t": [0, 2, 1, 3], "x": [0, 2, 1, 3], "y": 0, "z": 9, "yaw": 0}, {"time": None}, "line 4: time is earlier"),
        ({"lat": 0, "lon": 0, "alt": STEPS, "yaw": 0}, {"frame": "gps"}, "no GPS fix"),
        ({"lat": LATITUDES * 1e7, "lon": 4e7, "alt": 9, "yaw": 0}, {"frame": "gps"}, "`coordinates: degE7`"),
        (
            {"lat": LATITUDES, "lon": 4, "alt": 9, "yaw": 0},
            {"frame": "gps", "coordinates": "degE7"},
            "look like degrees",
        ),
        ({"x": STEPS, "y": 0, "z": 9, "yaw": STEPS}, {"angle": "radians"}, "Check that `angle: radians`"),
    ],
)
def test_table_that_contradicts_config_is_rejected(tmp_path, columns, log_settings, message):
    assert message in read_error(tmp_path, format_table(**columns), **log_settings)


JITTER = np.random.default_rng(0).normal(0, 0.005, (2, 40))
LEGITIMATE_TABLES = {
    "sideways": ({"x": STEPS, "y": 0, "z": 9, "yaw": 90 + 180}, {}, 39),
    "backward": ({"x": -STEPS, "y": 0, "z": 9, "yaw": 0}, {}, 39),
    "climb": ({"x": 5 + JITTER[0], "y": 5 + JITTER[1], "z": STEPS, "yaw": 30}, {}, 39),
    "hover": ({"x": 5 + JITTER[0], "y": 5 + JITTER[1], "z": 9, "yaw": STEPS}, {}, 0),
    "simulator_steps": ({"x": 3 * STEPS, "y": 0, "z": 9, "yaw": 0}, {}, 117),
    "repeated_positions": ({"t": STEPS / 10, "x": 15 * (STEPS // 10), "y": 0, "z": 9, "yaw": 0}, {}, 45),
    "repeated_times": ({"t": STEPS // 10, "x": 3 * STEPS, "y": 0, "z": 9, "yaw": 0}, {}, 117),
    "unwrapped_yaw": ({"x": ORBIT[0], "y": ORBIT[1], "z": 9, "yaw": np.degrees(ANGLES) + 90}, {}, 565.3),
    "inward_orbit": ({"x": ORBIT[0], "y": ORBIT[1], "z": 9, "yaw": ANGLES + np.pi}, {"angle": "radians"}, 565.3),
    "mavlink": (
        {"lat": (LATITUDES * 1e7).round(), "lon": 4e7, "alt": 9000, "yaw": 35990},
        {"frame": "gps", "coordinates": "degE7", "length": "mm", "angle": "centidegrees"},
        39,
    ),
}


@pytest.mark.parametrize("name", LEGITIMATE_TABLES)
def test_legitimate_flight_has_expected_path_length(tmp_path, name):
    columns, log_settings, expected_length = LEGITIMATE_TABLES[name]
    poses = read_episode(tmp_path, format_table(**columns), **log_settings).poses
    assert np.linalg.norm(np.diff(poses[:, :3], axis=0), axis=1).sum() == pytest.approx(expected_length, abs=0.1)


@pytest.mark.parametrize("tail", ["40,0", "End of log\n", "Total,40,0,0,0,0\n# closed\n", "\0" * 50, "40,0,9,1\nEOF"])
def test_footer_truncated_row_and_latin_1_in_unused_column_are_ignored(tmp_path, tail):
    table = "x,y,z,yaw,temperature\n" + "".join(f"{x},0,9,0,20°C\n" for x in range(40))
    assert read_episode(tmp_path, table + tail).poses[:, 0].tolist() == STEPS.tolist()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("x,y,z,yaw\n0,0,9,0\n1,0\n2,0,9,0", 'line 3: z is ""'),
        ("x,y,z,yaw,image\n0,0,9,0,é.png", "line 2: image is not UTF-8"),
        ("x y z yaw t\n0 0 9 0 0\n1 9 0 1\n2 0 9 0 2", "line 3: it has 4 cells"),
    ],
)
def test_corrupt_used_cell_is_rejected(tmp_path, table, message):
    assert message in read_error(tmp_path, table)


@pytest.mark.parametrize("no_fix", ["0,0,0", "nan,nan,nan", ",,"])
def test_rows_without_gps_fix_are_dropped_with_their_images_and_reported(tmp_path, run_cli, capsys, no_fix):
    rows = [f"{no_fix},0"] * 2 + [f"{latitude},4,9,0" for latitude in LATITUDES[:6]] + ["52.1"]
    source = write_flight(tmp_path, "\n".join(["lat,lon,alt,yaw", *rows]), frame="gps")
    for row in range(len(rows)):
        Image.new("L", (64, 32), row).save(tmp_path / f"oak/{row}.png")
    (episode,) = source.read("train")
    assert [image.getpixel((0, 0)) for image in episode.pictures()] == [2, 3, 4, 5, 6, 7]

    note = "dropped 3 of 9 rows (2 no_fix, 1 truncated)"
    page = tmp_path / "page.html"
    assert note in capsys.readouterr().err
    assert note in run_cli("data", "inspect", tmp_path, "--out", page) and note in page.read_text()
    summary = json.loads(run_cli("data", "inspect", tmp_path, "--json"))
    assert summary["dropped_rows"] == {"oak": {"no_fix": 2, "truncated": 1}}
    assert summary["path_length"] == pytest.approx(5, abs=0.01)


def test_inspect_reports_yaw_that_differs_from_course(tmp_path, run_cli):
    write_flight(tmp_path, format_table(x=-STEPS, y=0, z=9, yaw=0))
    assert "by 180 degrees" in run_cli("data", "inspect", tmp_path, "--out", tmp_path / "page.html")
    summary = json.loads(run_cli("data", "inspect", tmp_path, "--json"))
    assert (summary["yaw_error"], summary["path_length"]) == ({"oak": 180}, 39)


@settings(max_examples=15, derandomize=True)
@given(yaw=st.floats(-3, 3), pitch=st.floats(-0.5, 0.5), is_optical=st.booleans())
def test_tum_table_gives_heading_of_declared_sensor_axis(tmp_path_factory, yaw, pitch, is_optical):
    # The sensor's axes as columns, in forward-left-up: a camera's optical frame, or an IMU with x up and z forward.
    mount = [[0, 0, 1], [-1, 0, 0], [0, -1, 0]] if is_optical else [[0, 0, 1], [0, -1, 0], [1, 0, 0]]
    qx, qy, qz, qw = (Rotation.from_euler("ZY", [yaw, pitch]) * Rotation.from_matrix(mount)).as_quat()
    position = {"timestamp": STEPS, "tx": STEPS * np.cos(yaw), "ty": STEPS * np.sin(yaw), "tz": 1}
    table = "# ground truth trajectory\n# " + format_table(" ", **position, qx=qx, qy=qy, qz=qz, qw=qw)
    root = tmp_path_factory.mktemp("tum")
    assert "forward_axis" in read_error(root, table)
    np.testing.assert_allclose(read_episode(root, table, forward_axis="z").poses[:, 3], yaw, atol=1e-6)


@pytest.mark.parametrize("pitches", [[-20, -20, -20], [-10, -20, -30]])
def test_gimbal_frames_match_episode_camera(tmp_path, pitches):
    source = write_flight(tmp_path, format_table(x=[0, 1, 2], y=0, z=9, yaw=0, gimbal_pitch=pitches))
    for row, pitch in enumerate(pitches):
        # White sky over black ground. The focal length is 100 pixels.
        image = Image.new("L", (200, 200))
        image.paste(255, (0, 0, 200, round(100 + 100 * np.tan(np.radians(pitch)))))
        image.save(tmp_path / f"oak/{row}.png")
    (episode,) = source.scan_split("train").episodes
    assert np.degrees(episode.camera.pitch) == pytest.approx(-20)
    expected_horizon = episode.camera.project(np.array([1.0, 0, 0]))[1]
    for image in [*episode.pictures(), episode.load_image(2)]:
        assert np.mean(image) / 255 == pytest.approx(expected_horizon, abs=0.01)


def test_excessive_gimbal_range_is_rejected(tmp_path):
    source = write_flight(tmp_path, format_table(x=[0, 1], y=0, z=9, yaw=0, gimbal_pitch=[0, -90]))
    for row in range(2):
        Image.new("L", (64, 32)).save(tmp_path / f"oak/{row}.png")
    assert "gimbal_pitch ranges from -90 to 0" in source.scan_split("train").format_summary()
