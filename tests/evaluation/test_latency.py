import json

import numpy as np
import pytest

from flyvla.evaluation.latency import LatencyModel
from flyvla.evaluation.rollout import roll_out_pilot
from flyvla.evaluation.trajectory_files import read_trajectories
from flyvla.geometry import to_body
from flyvla.waypoints import Plan, WaypointConfig


class ScriptedPilot:
    """Chunk n climbs n meters per waypoint. Chunk 2 stops at its sixth waypoint, and later ones after their prefix."""

    execute = 4
    max_committed = 3
    waypoints = WaypointConfig()

    def preprocess(self, image, camera):
        return image

    def start_all(self, instructions, seeds):
        return [[] for _ in seeds]

    def step_all(self, missions, images, poses, committed, flown):
        missions[0].append(None)
        chunk_count = len(missions[0])
        prefix = to_body(committed[0], poses[0])
        climb = np.tile([0, 0, chunk_count, 0], (12 - len(prefix), 1))
        steps = np.vstack([np.diff(prefix, axis=0, prepend=0), climb])
        stop = (np.arange(12) >= 5) * (chunk_count == 2) + (chunk_count > 2) * (np.arange(12) >= len(prefix))
        return [Plan(steps.cumsum(0), stop)]


@pytest.mark.parametrize(
    ("latency", "expected_chunks", "expected_wait_times"),
    [
        (LatencyModel(0), [1] * 4 + [2] * 4 + [3], [0, 0, 0]),
        (LatencyModel(3), [1] * 7 + [2] * 3, [3, 0, 0]),
        (LatencyModel(3, asynchronous=False), [1] * 4 + [2] * 4 + [3], [3, 3, 3]),
    ],
)
def test_previous_chunk_is_executed_until_next_arrives(sample_city, latency, expected_chunks, expected_wait_times):
    episodes, worlds = sample_city("val", 1)
    (rollout,) = roll_out_pilot(
        ScriptedPilot(), episodes, worlds, batch_size=1, seed=0, description="", latency=latency
    )
    assert np.diff(rollout.flight.poses[:, 2]).round(6).tolist() == expected_chunks
    assert rollout.stopped
    assert rollout.wait_times == expected_wait_times


def test_latency_above_max_committed_requires_synchronous_execution(trained_policy, run_cli, tmp_path):
    arguments = ["eval.latency=2", "eval.episodes=2", "eval.controls=false", "--out", tmp_path]
    assert "continue at most 0" in run_cli("eval", trained_policy, *arguments, status=2)
    assert "hovers for" in run_cli("eval", trained_policy, "eval.asynchronous=false", *arguments)
    metrics = json.loads((tmp_path / "metrics.json").read_text())["unseen"]
    trajectories = read_trajectories(tmp_path / "flights.jsonl")
    mean_step_count = np.mean([len(trajectory.poses) - 1 for trajectory in trajectories])
    assert metrics["flight_time"] == mean_step_count + 2 + metrics["hover_time"]
    assert metrics["hover_time"] > 0
