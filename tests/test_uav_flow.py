"""Reading, labeling and scoring trajectories in UAV-Flow's format, whose steps are a few decimeters long."""

import io
import json

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from scipy.spatial.transform import Rotation

from flyvla.actions import ACTIONS
from flyvla.config.schema import load_recipe
from flyvla.datamodules.detect_format import open_episodes
from flyvla.evaluation.dead_reckoning import integrate_plans
from flyvla.loading import open_pilot
from flyvla.policy.serialization import load_policy
from flyvla.training.builder import build_stages
from flyvla.training.runner import train
from flyvla.waypoints import WaypointConfig, expert_plans

UNIT_OVERRIDES = ["data.length=m", "data.y=right"]
STEP_COUNT = 20
# The step of each flight: meters forward, right and up, and degrees clockwise.
STEPS = {
    "Go ahead.": (0.2, 0, 0, 0),
    "Rotate 30 degrees to the left.": (0, 0, 0, -1.5),
    "Face toward the person.": (0, 0, 0, 1.5),
    "Move to a position 2.0 meters from the dog.": (0.16, 0.12, 0, 0),
}


def build_path(step):
    return np.arange(STEP_COUNT + 1)[:, None] * np.array(step, float)


def write_dataset(directory, paths):
    """Write flights like the real dataset: in a projected frame, with timestamps, and with a tilted first pose."""
    image = io.BytesIO()
    Image.new("RGB", (32, 32)).save(image, "PNG")
    heading = Rotation.from_euler("z", 170, degrees=True)
    tilt = Rotation.from_euler("y", 4.36, degrees=True)
    rows = []
    for flight_id, (instruction, path) in paths.items():
        positions = heading.apply(path[:, :3]) + np.array([3_310_000, 214_000, 5])
        yaws = (path[:, 3] + 170 + 180) % 360 - 180
        log = {
            "raw_logs": [[*position, 0, yaw, 4.36, 1.7e9] for position, yaw in zip(positions, yaws, strict=True)],
            "preprocessed_logs": [[*tilt.apply(pose[:3]), 0, pose[3], 0] for pose in path],
            "instruction": instruction,
        }
        row = {"id": flight_id, "image": {"bytes": image.getvalue()}, "log": json.dumps(log)}
        rows += [{**row, "frame_idx": index} for index in range(len(path))]
    parquet.write_table(pyarrow.Table.from_pylist(rows), directory / "train.parquet")
    return directory


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    paths = {
        f"{split}{index}": (instruction + " Now." * (split == "test"), build_path(step))
        for split in ("train", "test")
        for index, (instruction, step) in enumerate(STEPS.items())
    }
    return write_dataset(tmp_path_factory.mktemp("uav-flow"), paths)


@pytest.fixture(scope="module")
def recipe_file(dataset, tmp_path_factory):
    held_out = {"val": None, "unseen": [f"test{index}" for index in range(len(STEPS))]}
    recipe = {
        "trunk": {"name": "nano", "nano": {"depth": 1}},
        "observation": {"image_size": [32, 32], "past_actions": 2, "max_answer_tokens": 12},
        "waypoints": {"horizon": 3, "spacing": None, "execute": 1},
        "heads": {"dual": {"thinking": False, "relabel": 0, "width": 16}},
        "data": {"source": "uav_flow", "root": str(dataset), "length": "m", "y": "right", "held_out": held_out},
        "stages": {"sft": {"steps": 1, "batch_size": 2}},
    }
    path = tmp_path_factory.mktemp("recipe") / "recipe.yaml"
    path.write_text(json.dumps(recipe))
    return path


@pytest.fixture(scope="module")
def trained_policy(recipe_file, tmp_path_factory):
    return train(load_recipe(str(recipe_file)), tmp_path_factory.mktemp("run"))


def score_paths(run_cli, dataset, directory, paths, *options):
    """Score `paths`, which maps episode ids to poses in UAV-Flow's coordinate frame."""
    records = [
        {"id": flight_id, "poses": (path * (1, -1, 1, -np.pi / 180)).tolist(), "stopped": True}
        for flight_id, path in paths.items()
    ]
    (directory / "flights.jsonl").write_text("\n".join(map(json.dumps, records)))
    return json.loads(run_cli("score", dataset, directory / "flights.jsonl", *UNIT_OVERRIDES, *options))


def test_tilted_first_frame_does_not_change_altitude(tmp_path):
    write_dataset(tmp_path, {"level": ("Go.", build_path((0.5, 0.1, 0, 1)))})
    (episode,) = open_episodes(tmp_path, UNIT_OVERRIDES)[0].episodes
    np.testing.assert_allclose(episode.poses[[0, -1]], [[0, 0, 0, 0], [10, -2, 0, np.radians(-20)]], atol=1e-6)
    np.testing.assert_allclose(episode.goals, [[10, -2, 0]], atol=1e-6)


def test_small_turns_are_labeled_and_executed_as_turns(recipe_file):
    _, module = build_stages(load_recipe(str(recipe_file))).pop()
    navigation_dataset = module.stage.datasets.navigation
    labels = {}
    for frame in map(navigation_dataset.get_frame_reference, range(len(navigation_dataset))):
        labels.setdefault(frame.episode.id, []).append(frame.label.action)
    for index, action in enumerate(["straight", "turn left", "turn right", "straight"]):
        assert labels[f"train{index}"] == [action] * STEP_COUNT + ["stop"]
    moves = module.policy.reasoning.moves
    turn_left = moves[ACTIONS.index("turn left")]
    ascend = moves[ACTIONS.index("ascend")]
    np.testing.assert_allclose([turn_left, ascend], [[0, 0, 0, np.radians(1.5)], [0, 0, 0.2, 0]], atol=1e-6)


def test_action_scale_is_stored_in_policy_and_bundle(trained_policy, run_cli, tmp_path):
    run_cli("export", trained_policy, "--out", tmp_path / "bundle")
    for directory in (trained_policy, tmp_path / "bundle"):
        pilot = open_pilot(directory)
        (mission,) = pilot.start_all(["Go ahead."], [0])
        poses = np.array([[0, 0, 0, 0], [0.2, 0, 0, 0], [0.2, 0, 0, np.radians(1.5)]])
        pixels = pilot.preprocessor.resize_image(Image.new("RGB", (32, 32)))
        pilot.step_all([mission], [pixels], poses[-1:], flown=[poses])
        assert list(mission.actions.actions) == [ACTIONS.index("straight"), ACTIONS.index("turn left")]


def test_fine_tuning_refits_action_scale_and_moves(recipe_file, tmp_path):
    coarse_scale_overrides = ["waypoints.action_length=3", "waypoints.action_turn=30"]
    start = train(load_recipe(str(recipe_file), coarse_scale_overrides), tmp_path)
    assert load_policy(start).reasoning.moves[ACTIONS.index("turn left")][3] == pytest.approx(np.radians(30))
    _, module = build_stages(load_recipe(str(recipe_file), [f"start={start}"])).pop()
    assert module.policy.reasoning.moves[ACTIONS.index("turn left")][3] == pytest.approx(np.radians(1.5))


def compute_script_ndtw(reference, poses, stride, uses_position):
    """The definition in UAV-Flow-Eval/metric.py, as a naive loop."""

    def sample_features(path):
        return np.column_stack([path[::stride, :3] * uses_position, np.cos(np.radians(path[::stride, 3]))])

    expected = sample_features(reference)[:20]
    actual = sample_features(poses)
    costs = np.full((len(expected) + 1, len(actual) + 1), np.inf)
    costs[0, 0] = 0
    for row, column in np.ndindex(len(expected), len(actual)):
        previous = min(costs[row, column], costs[row + 1, column], costs[row, column + 1])
        costs[row + 1, column + 1] = previous + np.linalg.norm(expected[row] - actual[column])
    return np.exp(-costs[-1, -1] / np.linalg.norm(np.diff(expected, axis=0), axis=1).sum())


@pytest.mark.parametrize(
    ("instruction", "step", "step_count", "stride", "uses_position"),
    [
        ("Go ahead.", (0.2, 0, 0.1, 0.5), 120, 5, True),
        ("Rotate 90 degrees to the left.", (0, 0, 0, -3), 30, 5, False),
        ("Face toward the person.", (0, 0, 0, 1.5), 30, 2, False),
        ("Navigate to a point 3.5 meters away from the dog", (0.1, 0.1, 0, 0), 30, 2, True),
    ],
)
def test_score_reports_uav_flow_ndtw(run_cli, tmp_path, instruction, step, step_count, stride, uses_position):
    reference = np.arange(step_count + 1)[:, None] * np.array(step, float)
    write_dataset(tmp_path, {"flight": (instruction, reference)})
    poses = 0.9 * reference + np.random.default_rng(0).normal(0, 0.03, reference.shape)
    expected = 100 * compute_script_ndtw(reference, poses, stride, uses_position)
    assert 5 < expected < 95
    assert score_paths(run_cli, tmp_path, tmp_path, {"flight": poses})["ndtw"] == pytest.approx(expected, abs=0.01)


def test_stationary_trajectory_fails_and_reference_succeeds(run_cli, tmp_path):
    angles = np.linspace(0, 2 * np.pi, 61)
    orbit = np.column_stack([3 - 3 * np.cos(angles), 3 * np.sin(angles), 0 * angles, -np.degrees(angles)])
    references = {instruction: build_path(step) for instruction, step in STEPS.items()}
    references |= {"Orbit the dog.": orbit, "Rotate 360 degrees.": build_path((0, 0, 0, 18))}
    write_dataset(tmp_path, {instruction: (instruction, path) for instruction, path in references.items()})
    stationary = {instruction: path[:1] for instruction, path in references.items()}
    assert score_paths(run_cli, tmp_path, tmp_path, stationary)["sr"] == 0
    metrics = score_paths(run_cli, tmp_path, tmp_path, references)
    assert (metrics["sr"], metrics["ndtw"], metrics["controls"]["stationary"]["sr"]) == (100, 100, 0)
    # nDTW compares cosines, so only success distinguishes left from right.
    mirrored = {"Face toward the person.": -references["Face toward the person."]}
    assert score_paths(run_cli, tmp_path, tmp_path, mirrored)["sr"] == 0
    wide_radius = score_paths(run_cli, tmp_path, tmp_path, references, "--protocol", "openflyv2")
    assert wide_radius["controls"]["stationary"]["sr"] == 100


def test_eval_reports_ndtw_and_constant_controls(trained_policy, run_cli, tmp_path):
    assert "nDTW" in run_cli("eval", trained_policy, "--out", tmp_path / "eval")
    metrics = json.loads((tmp_path / "eval/metrics.json").read_text())["unseen"]
    stationary = metrics["controls"]["stationary"]
    expected = [
        compute_script_ndtw(build_path(step), np.zeros((STEP_COUNT + 1, 4)), stride, not step[3])
        for step, stride in zip(STEPS.values(), (5, 5, 2, 2), strict=True)
    ]
    assert stationary["ndtw"] == pytest.approx(100 * np.mean(expected), abs=0.01)
    assert stationary["stop_accuracy"] > 85
    assert "ndtw" in metrics["heads"]["language"]
    actions = metrics["actions"]["original"]
    assert actions["samples"] == {"stop": 4, "straight": 40, "turn left": 20, "turn right": 20}
    assert actions["majority_class"]["accuracy"] == pytest.approx(100 * 40 / 84, abs=0.01)


@pytest.mark.parametrize("spacing", [None, 0.5])
def test_integrated_expert_plans_match_reference_path(tmp_path, spacing):
    write_dataset(tmp_path, {"arc": ("Go.", build_path((0.16, 0.12, 0.05, 2)))})
    (episode,) = open_episodes(tmp_path, UNIT_OVERRIDES)[0].episodes
    config = WaypointConfig(horizon=3, spacing=spacing, execute=1)
    plans = expert_plans(episode, episode.frames.steps, episode.frames.poses, config)
    # With a spacing, the last plans are truncated at the stop.
    np.testing.assert_allclose(integrate_plans(episode, plans, config)[:-2], episode.poses[:-2], atol=1e-6)


def test_version_1_run_keeps_its_poses_and_thresholds(recipe_file, tmp_path):
    (tmp_path / "recipe.yaml").write_text(recipe_file.read_text())
    (tmp_path / "run.json").write_text(json.dumps({"data": "fingerprint"}))
    _, module = build_stages(load_recipe(str(tmp_path / "recipe.yaml"))).pop()
    navigation_dataset = module.stage.datasets.navigation
    assert {navigation_dataset.get_frame_reference(index).label.action for index in range(len(navigation_dataset))} == {
        "straight",
        "stop",
    }
    assert min(episode.poses[-1, 2] for episode in navigation_dataset.episodes) == pytest.approx(-0.304, abs=1e-3)
