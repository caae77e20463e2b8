from dataclasses import replace

import numpy as np
import pytest

from flyvla.evaluation.controls import roll_out_blind, roll_out_expert
from flyvla.evaluation.trajectory_files import score_trajectories
from flyvla.protocols import PROTOCOLS
from flyvla.waypoints import WaypointConfig

PROTOCOL = PROTOCOLS["openflyv2"]


def compute_success_rate(episodes, trajectories):
    return score_trajectories(episodes, trajectories, PROTOCOL.name)["sr"]


@pytest.mark.parametrize("split", ["unseen", "hard"])
def test_expert_succeeds_and_blind_control_fails(sample_city, split):
    episodes, worlds = sample_city(split, 100)
    assert compute_success_rate(episodes, roll_out_expert(episodes, worlds, WaypointConfig())) >= 99
    assert compute_success_rate(episodes, roll_out_blind(episodes, worlds, PROTOCOL)) <= 10


def test_blind_control_selects_best_distance(sample_city):
    def move_goal_ahead(episode):
        yaw = episode.poses[0, 3]
        return replace(episode, goals=episode.poses[:1, :3] + 40 * np.array([[np.cos(yaw), np.sin(yaw), 0]]))

    episodes, worlds = sample_city("val", 4)
    episodes = list(map(move_goal_ahead, episodes))
    assert compute_success_rate(episodes, roll_out_blind(episodes, worlds, PROTOCOL)) == 100


def test_expert_follows_self_overlapping_path(sample_city):
    (episode,), worlds = sample_city("val", 1)
    outbound = episode.poses[:16]
    path = np.vstack([outbound, outbound[-2::-1] + np.array([0, 0, 0, np.pi])])
    round_trip = replace(episode, poses=path, goals=path[[15, -1], :3], arrivals=np.array([15, len(path) - 1]))
    (trajectory,) = roll_out_expert([round_trip], worlds, WaypointConfig())
    assert PROTOCOL.score(round_trip, trajectory).success
