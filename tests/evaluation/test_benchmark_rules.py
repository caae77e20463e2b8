import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from flyvla.config.evaluation import EvalConfig
from flyvla.datamodules.readers.openfly import OpenFlyConfig, OpenFlyReader
from flyvla.episode import Camera, Episode
from flyvla.evaluation.evaluate import evaluate
from flyvla.evaluation.reporting.terminal import print_metrics
from flyvla.geometry import to_world
from flyvla.loading import open_pilot
from flyvla.protocols import PROTOCOLS, Trajectory
from flyvla.runtime.pilot import Pilot
from flyvla.waypoints import Plan
from flyvla.worlds import RenderOutput, World

TURN_RADIANS = np.radians(30)
OPENFLY_MOVES = [(3, 0, 0, 0), (6, 0, 0, 0), (9, 0, 0, 0), (0, 3, 0, 0), (0, 0, -3, 0), (0, 0, 0, TURN_RADIANS)]


class EmptyWorld(World):
    def render(self, poses, camera):
        return RenderOutput(np.zeros((len(poses), 18, 32, 3), np.uint8))


class WorldWithWall(EmptyWorld):
    def collides(self, starts, ends):
        return (starts[:, 0] <= 10) & (ends[:, 0] > 10)


def make_episode(poses, goal):
    return Episode(
        id="episode",
        scene="scene",
        instruction="Fly.",
        camera=Camera(fov=1, pitch=0, width=8, height=8),
        poses=poses,
        goals=goal[None, :3],
        arrivals=np.array([len(poses) - 1]),
    )


def make_record(name, step_count=2, **changes):
    """Return an OpenFly record that moves east in steps of 3 m."""
    return {
        "image_path": f"harbor/{name}",
        "gpt_instruction": "Fly to the red tower.",
        "action": [1] * step_count + [0],
        "index_list": [str(step) for step in range(step_count + 1)],
        "pos": [[3 * step, 0, 30] for step in range(step_count + 1)],
        "yaw": [0] * (step_count + 1),
        **changes,
    }


@pytest.fixture
def evaluate_openfly(stored_policy, tmp_path, monkeypatch):
    """Evaluate a pilot that moves east in 3 m steps and stops at `stop_x`. Return the metrics and the trajectories."""

    def run_evaluation(records, world, stop_x, **settings):
        def plan_straight_flight(self, missions, images, poses, *_, **__):
            distances = 3.0 * np.arange(1, 13)
            return [Plan(np.outer(distances, [1, 0, 0, 0]), 1.0 * (pose[0] + distances >= stop_x)) for pose in poses]

        monkeypatch.setattr(Pilot, "step_all", plan_straight_flight)
        monkeypatch.setattr(OpenFlyReader, "world", lambda *_: world)
        (tmp_path / "Annotation").mkdir(exist_ok=True)
        (tmp_path / "Annotation/unseen.json").write_text(json.dumps(records))
        source = OpenFlyReader(OpenFlyConfig(str(tmp_path), worlds={"harbor": {"type": "airsim"}}))
        config = EvalConfig(report_flights=1, **{"controls": False, **settings})
        metrics = evaluate(open_pilot(stored_policy), source, config, tmp_path / "out", title="")
        trajectories = list(map(json.loads, (tmp_path / "out/flights.jsonl").read_text().splitlines()))
        return metrics["unseen"], trajectories

    return run_evaluation


def test_openfly_rollouts_ignore_collisions_and_exceed_300_meters(evaluate_openfly):
    metrics, _ = evaluate_openfly([make_record("far", 200)], WorldWithWall(), 600, protocol="openfly", controls=True)
    assert metrics["sr"] == metrics["controls"]["expert"]["sr"] == metrics["controls"]["blind"]["sr"] == 100
    assert metrics["collisions_checked"] is False


@pytest.mark.parametrize(("protocol", "meters"), [("openfly", 900), ("freefly", 900), ("openflyv2", 600)])
def test_openfly_rollout_ends_at_protocol_budget(evaluate_openfly, protocol, meters):
    _, (trajectory,) = evaluate_openfly([make_record("near")], EmptyWorld(), meters + 3, protocol=protocol)
    assert trajectory["poses"][-1][0] == meters and not trajectory["stopped"]


@pytest.mark.parametrize(
    ("protocol", "step", "meters"), [("openfly", 3, 900), ("openfly", 9, 900), ("aerialvln", 2.5, 2500)]
)
def test_budget_does_not_depend_on_pose_spacing(protocol, step, meters):
    poses = np.outer(np.arange(0, 3000, step), [1.0, 0, 0, 0])
    episode = make_episode(poses[:2], goal=poses[0])
    assert PROTOCOLS[protocol].score(episode, Trajectory(episode.id, poses, stopped=True)).navigation_error == meters


@given(st.lists(st.sampled_from(OPENFLY_MOVES), min_size=100, max_size=100))
def test_any_100_openfly_actions_are_within_budget(moves):
    poses = [np.array([5.0, -7.0, 30.0, 3.0])]
    for move in moves:
        poses.append(to_world(np.array([move], float), poses[-1])[0])
    poses = np.array(poses).round(4)
    episode = make_episode(poses, goal=poses[-1])
    assert PROTOCOLS["openfly"].score(episode, Trajectory(episode.id, poses, stopped=True)).navigation_error == 0


def test_openfly_defaults_to_all_episodes_and_openfly_protocol(evaluate_openfly, run_cli, tmp_path):
    records = [make_record(index, 9) for index in range(301)]
    metrics, _ = evaluate_openfly(records, EmptyWorld(), 6)
    # The rollouts stop 21 m short, which is within the 25 m of openflyv2.
    assert (metrics["episodes"], metrics["sr"], metrics["protocol"]) == (301, 0, "openfly")
    trajectory = {"id": "harbor/0", "poses": [[0, 0, 30, 0], [6, 0, 30, 0]], "stopped": True}
    (tmp_path / "custom.jsonl").write_text(json.dumps(trajectory))
    for annotations in ("Annotation/unseen.json", "copy.json"):
        (tmp_path / annotations).write_text(json.dumps(records))
        scores = json.loads(run_cli("score", tmp_path / annotations, tmp_path / "custom.jsonl"))
        assert (scores["sr"], scores["missing"]) == (0, 300)


def test_excluded_episodes_are_counted_by_reason(evaluate_openfly, tmp_path):
    records = [
        make_record("valid"),
        make_record("mismatched", action=[2, 2, 0]),
        make_record("too_long", gpt_instruction="Fly on. " * 500),
        make_record("no_poses", pos=[]),
    ]
    metrics, trajectories = evaluate_openfly(records, EmptyWorld(), 6)
    assert [trajectory["id"] for trajectory in trajectories] == ["harbor/valid", "harbor/mismatched"]
    assert metrics["left_out"] == {"malformed": 1, "instruction_too_long": 1}
    assert list(metrics["faulty"]["instruction_too_long"]) == ["harbor/too_long"]
    assert "1 for instruction_too_long" in (tmp_path / "out/report.html").read_text()
    metrics, _ = evaluate_openfly(records[:2], EmptyWorld(), 6, episodes=1)
    assert metrics["left_out"] == {"not_sampled": 1}


def test_mismatched_labels_are_excluded_in_open_loop(run_eval, write_openfly, tmp_path):
    image = io.BytesIO()
    Image.new("RGB", (32, 18)).save(image, "PNG")
    records = [make_record("valid"), make_record("mismatched", action=[2, 2, 0])]
    root = write_openfly(tmp_path / "data", records, [image.getvalue()], "folders")
    metrics, output = run_eval(f"data={{source: openfly, root: {root}}}", "questions=null")
    assert metrics["unseen"]["left_out"] == {"actions_disagree_with_poses": 1}
    assert "Excluded episodes: 1 for actions_disagree_with_poses." in output


@pytest.mark.parametrize(("world", "is_checked"), [(EmptyWorld(), False), (WorldWithWall(), True)])
def test_results_state_when_collisions_were_not_checked(evaluate_openfly, tmp_path, capsys, world, is_checked):
    metrics, _ = evaluate_openfly([make_record("a", 10)], world, 30, protocol="openflyv2")
    print_metrics({"unseen": metrics})
    assert metrics["collisions_checked"] is is_checked
    assert metrics["outcomes"] == {"collision" if is_checked else "success": 1}
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert ("Collisions were not checked" in text) != is_checked


def test_city_questions_are_not_reported_under_split_of_other_dataset(run_eval, write_flights, tmp_path):
    root = write_flights(tmp_path / "flights", "ab")
    data_override = f"data={{source: flights, root: {root}, held_out: {{unseen: [a], val: null}}}}"
    questions_override = "questions.city={episodes: 4, cities: 1}"
    metrics, output = run_eval(data_override, questions_override, "eval.questions=1")
    assert "questions" not in metrics["unseen"] and len(metrics["city/unseen"]["questions"]) == 5
    assert "city/unseen" in output and "Questions of city/unseen" in (tmp_path / "out/report.html").read_text()
    assert {json.loads(line)["split"] for line in (tmp_path / "out/answers.jsonl").read_text().splitlines()} == {
        "city/unseen"
    }
