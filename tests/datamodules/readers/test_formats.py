"""One reference flight in each format and coordinate frame, encoded here independently of flyvla's conversions."""

import io
import json
from math import cos, degrees, pi, radians, sin

import av
import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from flyvla.config.schema import load_data_recipe
from flyvla.datamodules.arrow_store import read_episodes, write_episodes
from flyvla.datamodules.detect_format import open_episodes
from flyvla.waypoints import WaypointConfig, expert_plans

# The flight starts facing north, flies 15 m, turns 30 degrees to the left, flies 15 m, and climbs 6 m.
FINAL_YAW = pi / 2 + pi / 6
CORNERS = np.array([[100, 50, 20], [100, 65, 20], [100 + 15 * cos(FINAL_YAW), 65 + 15 * sin(FINAL_YAW), 20]])
CORNERS = np.vstack([CORNERS, CORNERS[-1] + (0, 0, 6)])
INSTRUCTION = "Go on, bear left and climb."


def create_poses(horizontal_step=3, turn_count=1, vertical_step=3):
    """Return poses as east, north, up, and the counterclockwise angle from east to the heading."""
    poses = [[*point, pi / 2] for point in np.linspace(CORNERS[0], CORNERS[1], 15 // horizontal_step + 1)]
    poses += [[*CORNERS[1], yaw] for yaw in np.linspace(pi / 2, FINAL_YAW, turn_count + 1)[1:]]
    poses += [[*point, FINAL_YAW] for point in np.linspace(CORNERS[1], CORNERS[2], 15 // horizontal_step + 1)[1:]]
    return poses + [[*point, FINAL_YAW] for point in np.linspace(CORNERS[2], CORNERS[3], 6 // vertical_step + 1)[1:]]


def encode_image(step):
    buffer = io.BytesIO()
    Image.new("RGB", (64, 32), (15 * step, 0, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def create_quaternion(yaw, pitch=0.1):
    """Return the (w, x, y, z) quaternion of `yaw` followed by `pitch`, as in forward flight."""
    cos_yaw = cos(yaw / 2)
    sin_yaw = sin(yaw / 2)
    cos_pitch = cos(pitch / 2)
    sin_pitch = sin(pitch / 2)
    return [cos_yaw * cos_pitch, -sin_yaw * sin_pitch, cos_yaw * sin_pitch, sin_yaw * cos_pitch]


def convert_to_gps(east, north, up):
    # The meters in a degree of latitude and of longitude at 52 degrees north.
    return [52 + north / 111_267.4, 4 + east / 68_678.0, up]


TABLES = {
    "{frame: enu, length: m, angle: radians": ("x,y,z,yaw", lambda east, north, up, yaw: [east, north, up, yaw]),
    "{frame: enu, length: cm, angle: degrees, attitude: ned": (
        "East,North,Up,Heading",
        lambda east, north, up, yaw: [100 * east, 100 * north, 100 * up, (90 - degrees(yaw)) % 360],
    ),
    "{frame: enu, length: m": (
        "x,y,z,qw,qx,qy,qz",
        lambda east, north, up, yaw: [east, north, up, *create_quaternion(yaw)],
    ),
    "{frame: ned, length: m, angle: degrees": (
        "x,y,z,yaw",
        lambda east, north, up, yaw: [north, east, -up, 90 - degrees(yaw)],
    ),
    "{frame: ned, length: m, columns: {qw: 'q[0]', qx: 'q[1]', qy: 'q[2]', qz: 'q[3]'}": (
        "x,y,z,q[0],q[1],q[2],q[3]",
        lambda east, north, up, yaw: [north, east, -up, *create_quaternion(pi / 2 - yaw)],
    ),
    "{frame: airsim, length: m, angle: radians": ("x,y,z,yaw", lambda east, north, up, yaw: [east, -north, -up, -yaw]),
    "{frame: gps, length: ft, angle: degrees, origin: [52, 4, 0]": (
        "lat,lon,alt,heading",
        lambda east, north, up, yaw: [*convert_to_gps(east, north, up / 0.3048), 90 - degrees(yaw)],
    ),
    "{frame: gps, length: m, origin: [52, 4, 0]": (
        "latitude,longitude,altitude,qw,qx,qy,qz",
        lambda east, north, up, yaw: [*convert_to_gps(east, north, up), *create_quaternion(pi / 2 - yaw)],
    ),
}


def write_table(root, config_prefix, header, rows):
    (root / "one").mkdir()
    (root / "flights.yaml").write_text(config_prefix + ", fov: 90}")
    (root / "one/instruction.txt").write_text(INSTRUCTION)
    (root / "one/poses.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def assert_reference_flight(path, *overrides, has_images=True, has_world_coordinates=True):
    scan_result, _ = open_episodes(path, overrides)
    (episode,) = scan_result.episodes
    assert not scan_result.issues and episode.instruction == INSTRUCTION
    plan = expert_plans(episode, np.array([0]), episode.poses[:1], WaypointConfig())
    forward = 15 + 15 * cos(pi / 6)
    left = 15 * sin(pi / 6)
    expected = [
        [12, 0, 0, 0],
        [15 + 3 * cos(pi / 6), 1.5, 0, pi / 6],
        [forward, left, 0, pi / 6],
        [forward, left, 6, pi / 6],
    ]
    np.testing.assert_allclose(plan.waypoints[0, [3, 5, 9, 11]], expected, atol=0.01)
    if has_world_coordinates:
        np.testing.assert_allclose([episode.poses[0, :3], episode.goals[0]], CORNERS[[0, -1]], atol=0.01)
    if has_images:
        shades = [image.convert("RGB").getpixel((0, 0))[0] / 15 for image in episode.pictures()]
        assert np.round(shades).tolist() == episode.frames.steps.tolist() == list(range(len(create_poses())))
    return episode


@pytest.mark.parametrize("config_prefix", TABLES)
def test_flight_log_in_each_coordinate_frame_survives_store_round_trip(tmp_path, config_prefix):
    (root := tmp_path / "flights").mkdir()
    header, convert = TABLES[config_prefix]
    write_table(root, config_prefix, header, [convert(*pose) for pose in create_poses()])
    for step in range(len(create_poses())):
        (root / f"one/Frame{step}.PNG").write_bytes(encode_image(step))
    write_episodes(tmp_path / "stored", [assert_reference_flight(root)])
    assert_reference_flight(tmp_path / "stored")
    assert read_episodes(tmp_path / "stored").episodes[0].camera.width == 64


def test_variable_rate_video_that_starts_before_log_is_aligned(tmp_path):
    rows = [[5000 + 400 * step, *pose] for step, pose in enumerate(create_poses())]
    write_table(tmp_path, "{frame: enu, length: m, angle: radians, time: ms", "time,x,y,z,yaw", rows)
    with av.open(tmp_path / "one/clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 1000, width=64, height=32, options={"qmax": "2", "g": "5"})
        times = [0, 700, *(2000 + 400 * step + lag for step in range(len(rows)) for lag in (10, 150 + 5 * step))]
        for frame_index, time in enumerate(times):
            frame = av.VideoFrame.from_image(
                Image.open(io.BytesIO(encode_image(16 if frame_index % 2 else max(frame_index // 2 - 1, 0))))
            )
            frame.pts = time
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    assert "declare video_start" in open_episodes(tmp_path)[0].issues[0].cause
    (tmp_path / "one/flights.yaml").write_text("video_start: 3000")
    episode = assert_reference_flight(tmp_path)
    assert episode.load_image(7).getpixel((0, 0))[0] == pytest.approx(105, abs=6)


def test_rotated_video_is_upright_and_cached_at_policy_input_size(tmp_path):
    (root := tmp_path / "flights").mkdir()
    write_table(root, "{frame: enu, length: m, angle: radians", "x,y,z,yaw", create_poses()[:2])
    stored = Image.new("RGB", (64, 32))
    stored.paste((255, 255, 255), (0, 0, 32, 32))
    with av.open(root / "one/clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 10, width=64, height=32)
        stream.set_display_rotation(90)
        for frame in [av.VideoFrame.from_image(stored), av.VideoFrame.from_image(stored), None]:
            file.mux(stream.encode(frame))
    source = f"{{source: flights, root: {root}, cache: {tmp_path}, held_out: {{val: null, unseen: null}}}}"
    mixed = f"data={{source: mix, sources: {{logs: {source}}}, weights: {{logs: 1}}}}"
    (episode,) = load_data_recipe("demo", [mixed]).data.build().read("train")
    pixels = np.asarray(episode.load_image(1))
    # A quarter turn counterclockwise brings the left half to the bottom.
    assert (episode.camera.width, pixels.shape) == (32, (48, 128, 3))
    assert pixels[:21].max() < 30 < 220 < pixels[27:].min()


def test_openfly_matches_reference_flight(write_openfly, tmp_path):
    poses = create_poses()
    record = {"image_path": "env/1", "gpt_instruction": INSTRUCTION, "action": [1] * 5 + [2] + [1] * 5 + [4, 4, 0]}
    record |= {"pos": [pose[:3] for pose in poses], "yaw": [pose[3] for pose in poses], "index_list": list(range(14))}
    write_openfly(tmp_path, [record], list(map(encode_image, range(14))), "parquet")
    assert_reference_flight(tmp_path / "Annotation/train.json")


def create_aerialvln_record():
    path = [
        [east, -north, -up, 0, 0, -yaw]
        for east, north, up, yaw in create_poses(horizontal_step=5, turn_count=2, vertical_step=2)
    ]
    return {
        "episode_id": "A",
        "scene_id": 5,
        "instruction": {"instruction_text": INSTRUCTION},
        "start_position": path[0][:3],
        "start_rotation": create_quaternion(-pi / 2, 0),
        "goals": [{"position": path[-1][:3]}],
        "reference_path": path,
        "actions": [1, 1, 1, 2, 2, 1, 1, 1, 4, 4, 4, 0],
    }


def test_aerialvln_is_rendered_trained_on_and_scored_with_its_protocol(write_site, run_cli, tmp_path):
    write_site(tmp_path)
    for name in ("train", "val_unseen"):
        (tmp_path / f"{name}.json").write_text(json.dumps({"episodes": [create_aerialvln_record()]}))
    world = f"{{type: mesh, path: {tmp_path / 'site.ply'}, up: z, scale: 0.1}}"
    data = f"{{source: aerialvln, root: {tmp_path}, cache: {tmp_path / 'cache'}, worlds: {{5: {world}}}}}"
    (tmp_path / "mine.yaml").write_text(f"extends: demo\ndata: {data}\nheads: {{grounding: null}}")
    run_cli("train", tmp_path / "mine.yaml", "stages.sft={steps: 1, batch_size: 2}", "--out", tmp_path / "run")
    settings = ["eval.protocol=aerialvln", "data.worlds.5.sun=null", "--out", tmp_path / "eval"]
    assert "nDTW" in run_cli("eval", tmp_path / "run/policy", *settings)
    metrics = json.loads((tmp_path / "eval/metrics.json").read_text())["unseen"]
    assert metrics["controls"]["expert"]["sdtw"] > 90
    flights = tmp_path / "eval/flights.jsonl"
    scored = json.loads(run_cli("score", tmp_path / "val_unseen.json", flights, "--protocol", "aerialvln"))
    assert scored["by_scene"]["5"]["ndtw"] == pytest.approx(metrics["ndtw"], abs=0.01)


def test_aerialvln_matches_reference_flight_and_reports_invalid_records(tmp_path):
    record = create_aerialvln_record()
    path = record["reference_path"]
    (tmp_path / "train.json").write_text(json.dumps({"episodes": [record]}))
    episode = assert_reference_flight(tmp_path / "train.json", has_images=False)
    assert episode.scene == "5"

    mismatched = record | {"episode_id": "B", "actions": [1, 1, 1, 3, 3, 1, 1, 1, 4, 4, 4, 0]}
    non_finite = record | {"episode_id": "C", "reference_path": [*path[:2], [float("nan")] * 6, *path[3:]]}
    (tmp_path / "train.json").write_text(json.dumps({"episodes": [mismatched, non_finite]}))
    assert list(map(str, open_episodes(tmp_path / "train.json")[0].issues)) == [
        "B: replaying actions does not reproduce reference_path.",
        "C: reference_path is not a finite number at step 2.",
    ]


@pytest.mark.parametrize(("length", "unit", "y", "y_sign"), [("cm", 100, "right", 1), ("m", 1, "left", -1)])
def test_uav_flow_flight_spans_two_files(tmp_path, run_cli, length, unit, y, y_sign):
    # From the first frame, north is forward and east is to the right.
    log = [
        [unit * (north - 50), y_sign * unit * (east - 100), unit * (up - 20), 1, y_sign * degrees(radians(90) - yaw), 2]
        for east, north, up, yaw in create_poses()
    ]
    text = json.dumps(
        {"raw_logs": log, "preprocessed_logs": log, "instruction": INSTRUCTION, "instruction_unified": "Go."}
    )
    rows = [
        {"id": "f", "frame_idx": step, "image": {"bytes": encode_image(step)}, "log": text} for step in range(len(log))
    ]
    for name, file_rows in {"a": rows[:4:-1], "b": rows[:5]}.items():
        parquet.write_table(pyarrow.Table.from_pylist(file_rows), tmp_path / f"{name}.parquet", row_group_size=4)
    assert_reference_flight(tmp_path, f"data.length={length}", f"data.y={y}", has_world_coordinates=False)
    assert "data.length needs a value" in run_cli("data", "inspect", tmp_path, status=2)
    (tmp_path / "b.parquet").unlink()
    (issue,) = open_episodes(tmp_path, ["data.length=m", "data.y=left"])[0].issues
    assert str(issue) == "f: 9 frames do not match 14 poses."
