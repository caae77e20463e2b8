import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from flyvla.datamodules.readers.openfly import TILTED_CAMERA, OpenFlyConfig, OpenFlyReader, read_annotations
from flyvla.datamodules.validation import DatasetScanResult
from flyvla.errors import UserError
from flyvla.evaluation.trajectory_files import score_trajectories
from flyvla.geometry import compute_heading_vector
from flyvla.policy.serialization import load_policy, save_policy
from flyvla.protocols import Trajectory


def create_record(name="harbor/low/1", **changes):
    """Return an annotation with 9 m of eastward flight, a left turn, a climb and a stop."""
    return {
        "image_path": name,
        "gpt_instruction": "Go on, then turn left and climb.",
        "action": [9, 2, 4, 0],
        "index_list": ["a_2", "a_3", "a_4", "a_5"],
        "pos": [[6, 0, -5], [9, 0, -5], [9, 0, -5, 6.8], [9, 0, -2]],
        "yaw": [0, 0, 2 * np.pi + np.pi / 6, np.pi / 6],
        **changes,
    }


def encode_gray_images(image_count):
    buffers = [io.BytesIO() for _ in range(image_count)]
    for shade, buffer in enumerate(buffers):
        Image.new("RGB", (32, 18), (shade,) * 3).save(buffer, "PNG")
    return [buffer.getvalue() for buffer in buffers]


@pytest.mark.parametrize(("layout", "steps"), [("folders", [2, 3, 4, 5]), ("parquet", [0, 1, 2, 3, 4, 5])])
def test_merged_steps_are_expanded_and_frames_are_joined(write_openfly, tmp_path, layout, steps):
    write_openfly(tmp_path, [create_record()], encode_gray_images(6), layout)
    (episode,) = OpenFlyReader(OpenFlyConfig(str(tmp_path))).read("train")
    expected = [
        [0, 0, -5, 0],
        [3, 0, -5, 0],
        [6, 0, -5, 0],
        [9, 0, -5, 0],
        [9, 0, -5, np.pi / 6],
        [9, 0, -2, np.pi / 6],
    ]
    np.testing.assert_allclose(episode.poses, expected, atol=1e-9)
    assert (episode.start, episode.stop, episode.scene, episode.frames.steps.tolist()) == (2, 5, "harbor", steps)
    assert [episode.frames.images[index].getpixel((0, 0))[0] for index in range(len(steps))] == list(range(len(steps)))


def test_scenes_are_filtered_and_skipped_episodes_are_reported(write_openfly, tmp_path, capsys):
    records = [create_record(name) for name in ("harbor/1", "harbor/2", "harbor/3", "hills/1")]
    write_openfly(tmp_path, records, encode_gray_images(1), "parquet")
    (tmp_path / "traj/harbor/2.parquet").unlink()
    (tmp_path / "traj/harbor/3.parquet").write_text("an interrupted download")
    source = OpenFlyReader(OpenFlyConfig(str(tmp_path), scenes=["harbor"]))
    assert [episode.id for episode in source.read("train")] == ["harbor/1"]
    stderr = capsys.readouterr().err
    assert "1 for no_frames:\n  harbor/2" in stderr and "1 for unreadable_frames:\n  harbor/3" in stderr
    with pytest.raises(UserError, match='Did you mean "hills"'):
        OpenFlyReader(OpenFlyConfig(str(tmp_path), scenes=["hill"])).read("train")


def test_scene_may_be_absent_from_a_split(write_openfly, tmp_path):
    write_openfly(tmp_path, [create_record("harbor/1"), create_record("hills/1")], encode_gray_images(1), "parquet")
    (tmp_path / "Annotation/train.json").write_text(json.dumps([create_record("harbor/1")]))
    (tmp_path / "Annotation/unseen.json").write_text(json.dumps([create_record("hills/1")]))
    source = OpenFlyReader(OpenFlyConfig(str(tmp_path), scenes=["harbor", "hills"]))
    assert [episode.id for split in ("train", "unseen") for episode in source.read(split)] == ["harbor/1", "hills/1"]


def test_single_downloaded_scene_is_evaluated_in_its_simulator(
    write_openfly, start_simulator, trained_policy, run_cli, tmp_path
):
    write_openfly(tmp_path, [create_record("harbor/high/1")], encode_gray_images(1), "parquet")
    (tmp_path / "Annotation/unseen.json").write_text(json.dumps([create_record("hills/1")]))
    server = start_simulator("airsim", "--size", 64, 36)
    data = f"data={{source: openfly, root: {tmp_path}, worlds: {{harbor: {{type: airsim, port: {server.port}}}}}}}"
    policy = load_policy(trained_policy)
    policy.cameras = [TILTED_CAMERA]
    save_policy(policy, tmp_path / "policy", (trained_policy / "recipe.yaml").read_text())
    run_cli(
        "eval", tmp_path / "policy", data, "eval={splits: [seen, unseen], protocol: openfly}", "--out", tmp_path / "out"
    )
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert list(metrics) == ["seen"] and metrics["seen"]["controls"]["expert"]["sr"] == 100
    start_pose = server.read_requests()[0][3][0]
    assert list(start_pose["position"].values()) == [6, 0, 5]
    assert start_pose["orientation"]["y_val"] == pytest.approx(np.sin(-np.pi / 8), abs=1e-6)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-3, 12) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=8,
)


@given(
    st.sampled_from(["gpt_instruction", "action", "index_list", "pos", "yaw"]),
    JSON_VALUES | st.lists(JSON_VALUES, min_size=4, max_size=4),
)
def test_malformed_record_is_counted_and_affects_no_other(tmp_path_factory, key, value):
    file = tmp_path_factory.getbasetemp() / "malformed.json"
    file.write_text(json.dumps([create_record("a/1", **{key: value}), create_record("a/2")]))
    scan_result = DatasetScanResult.from_items(read_annotations(file))
    assert len(scan_result.episodes) + len(scan_result.issues_by_category.get("malformed", ())) == 2
    assert scan_result.episodes[-1].id == "a/2"
    assert all(np.isfinite(episode.poses).all() for episode in scan_result.episodes)


def test_annotations_are_cached_until_a_file_changes(write_openfly, tmp_path, monkeypatch):
    monkeypatch.setattr("flyvla.storage.cache.MIN_COMPUTE_SECONDS", 0)
    write_openfly(tmp_path, [create_record("a/1"), create_record("a/2")], encode_gray_images(1), "parquet")

    def read_ids():
        return [episode.id for episode in OpenFlyReader(OpenFlyConfig(str(tmp_path))).read("train")]

    (tmp_path / "traj/a/2.parquet").rename(tmp_path / "late")
    assert read_ids() == ["a/1"]
    with monkeypatch.context() as patch:
        patch.setattr("flyvla.datamodules.readers.openfly._parse_annotations", None)
        assert read_ids() == ["a/1"]
    (tmp_path / "late").rename(tmp_path / "traj/a/2.parquet")
    assert read_ids() == ["a/1", "a/2"]
    (tmp_path / "Annotation/train.json").write_text(json.dumps([create_record("a/2")]))
    assert read_ids() == ["a/2"]


def test_real_annotations_give_known_counts(real_data_directory, run_cli):
    summary = json.loads(run_cli("data", "inspect", real_data_directory / "openfly/annotations.json", "--json"))
    assert (summary["episodes"], summary["steps"], summary["problems"]) == (
        180,
        6120,
        {"actions_disagree_with_poses": 4},
    )


def test_published_trajectories_get_published_scores(real_data_directory, run_cli):
    files = [real_data_directory / "openfly" / name for name in ("annotations.json", "agent-flights.jsonl")]
    scores = json.loads(run_cli("score", *files, "--protocol", "openfly"))
    assert [scores[key] for key in ("episodes", "sr", "osr", "spl", "ne")] == [30, 16.67, 56.67, 13.46, 76.46]


@pytest.mark.parametrize(("distance", "expected"), [(0, {"sr": 10.0, "ne": 75.36}), (36, {"sr": 23.33})])
def test_straight_trajectories_get_known_scores(real_data_directory, distance, expected):
    file = real_data_directory / "openfly/annotations.json"
    trajectories = []
    for record in json.loads(file.read_text()):
        start = np.array([*record["pos"][0][:3], record["yaw"][0]])
        end = start + np.append(distance * compute_heading_vector(start[3]), 0)
        trajectories.append(Trajectory(record["image_path"], np.array([start, end]), stopped=True))
    episodes = DatasetScanResult.from_items(read_annotations(file)).episodes
    assert score_trajectories(episodes, trajectories, "openfly").items() >= expected.items()
