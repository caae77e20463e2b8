"""The task sampler, and the reward terms on its tasks."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from flyvla.config.schema import load_recipe
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.errors import UserError
from flyvla.evaluation.controls import compute_expert_plan
from flyvla.evaluation.rollout import RolloutState, run_rollouts
from flyvla.geometry import add_headings, resample_path, to_body
from flyvla.protocols import PROTOCOLS, Trajectory
from flyvla.stages.flow_rl.returns import ReturnFunction
from flyvla.stages.flow_rl.stage import FlowRlConfig
from flyvla.stages.flow_rl.task_sampler import START_TYPES, RolloutTask, StartStateConfig, TaskSampler
from flyvla.stages.flow_rl.terms import BUILT_IN, Rollout
from flyvla.waypoints import Plan, WaypointConfig

WAYPOINTS = WaypointConfig()
PROTOCOL = PROTOCOLS["openflyv2"]
CITY = City(CityConfig(episodes=40, cities=4, hard_share=0.6))


@pytest.fixture(scope="module")
def episodes():
    return CITY.sample("train", 40, seed=0)


def sample_tasks(config, episodes, task_count):
    worlds = CITY.get_worlds(episodes)
    sampler = TaskSampler(config, episodes=episodes, worlds=worlds, waypoints=WAYPOINTS, protocol=PROTOCOL)
    rng = np.random.default_rng(0)
    return [sampler.sample(rng) for _ in range(task_count)]


def create_polyline_episode(episode, *corners):
    points = resample_path(np.array(corners, dtype=float), 3.0)
    poses = add_headings(points, np.append(points[0], 0))
    return replace(episode, poses=poses, goals=points[-1:], arrivals=np.array([len(poses) - 1]))


def create_circular_plan(sign):
    angles = np.arange(1, 13) * np.pi / 8
    waypoints = np.column_stack([7.7 * np.sin(angles), sign * 7.7 * (1 - np.cos(angles)), 0 * angles, sign * angles])
    return Plan(waypoints, stop=np.zeros(12))


@pytest.mark.parametrize("config", [FlowRlConfig(), load_recipe("openflyv2-nano-rl").stages["rl"].config])
def test_expert_return_exceeds_stopping_hovering_and_circling_on_every_task(config, episodes):
    tasks = sample_tasks(config.starts, episodes, task_count=300)
    worlds = CITY.get_worlds(episodes)

    def compute_returns(compute_plan):
        states = [
            RolloutState(task.episode, worlds[task.episode.scene], poses=[task.pose], max_steps=task.max_steps)
            for task in tasks
        ]
        run_rollouts(states, lambda active_states: list(map(compute_plan, active_states)), WAYPOINTS.execute)
        rollouts = [Rollout(task, state.flight) for task, state in zip(tasks, states, strict=True)]
        return ReturnFunction(config.rewards)(rollouts)

    expert_returns, metrics = compute_returns(lambda state: compute_expert_plan(state, WAYPOINTS))
    assert np.mean(metrics["reward/outcome"]) > 0.97
    stop_plan = Plan(np.zeros((12, 4)), stop=np.ones(12))
    hover_plan = Plan(np.zeros((12, 4)), stop=np.zeros(12))
    for plan in (stop_plan, hover_plan, create_circular_plan(1), create_circular_plan(-1)):
        returns, _ = compute_returns(lambda _, plan=plan: plan)
        assert (returns < expert_returns).all()


def test_tasks_start_before_maneuver_of_their_type(episodes):
    episode = create_polyline_episode(episodes[0], (0, 0, 90), (120, 0, 90), (120, 120, 90), (120, 240, 150))
    tasks = sample_tasks(StartStateConfig(perturbed_share=0, decisions=6), [episode], task_count=400)
    start_distances = {
        start_type: {3 * task.start for task in tasks if task.start_type == start_type} for start_type in START_TYPES
    }
    assert min(start_distances["turn"]) >= 90 and max(start_distances["turn"]) <= 123
    assert min(start_distances["climb"]) >= 216 and max(start_distances["climb"]) <= 264
    assert min(start_distances["stop"]) >= 300 and max(start_distances["stop"]) < 374 - PROTOCOL.radius + 3
    assert all(task.is_final == (task.start_type == "stop") for task in tasks)


def test_start_types_follow_weights_and_stop_starts_are_not_perturbed(episodes):
    config = StartStateConfig(shares={"turn": 3, "stop": 1}, perturbed_share=1, displacement=[0, 5, 2, 0.6])
    tasks = sample_tasks(config, episodes, task_count=400)
    assert Counter(task.start_type for task in tasks) == pytest.approx({"turn": 300, "stop": 100}, abs=25)
    offsets = np.abs([to_body(task.pose, task.path[0]) for task in tasks])
    assert offsets.max(0) == pytest.approx(config.displacement, abs=0.1)
    assert offsets.any(1).tolist() == [task.start_type == "turn" and task.start > 0 for task in tasks]


def test_unavailable_start_type_is_skipped_unless_no_other_is_configured(episodes):
    straight_episodes = [create_polyline_episode(episodes[0], (0, 0, 90), (120, 0, 90))]
    assert {task.start_type for task in sample_tasks(StartStateConfig(), straight_episodes, task_count=9)} == {"stop"}
    with pytest.raises(UserError, match="No training route"):
        sample_tasks(StartStateConfig(shares={"climb": 1}), straight_episodes, task_count=1)


def test_reward_terms_match_closed_form_values(episodes):
    task = RolloutTask(
        start_type="turn",
        episode=create_polyline_episode(episodes[0], (0, 0, 0), (60, 0, 0)),
        start=0,
        end=20,
        pose=np.array([0.0, 10, 0, 0]),
        expert_waypoint_count=2,
        max_steps=9,
        protocol=PROTOCOL,
    )
    poses = np.array([task.pose, [20, 10, 0, 0], [30, 5, 0, np.pi / 4], [40, 0, 0, 0]])

    def compute_terms(task, **end_state):
        rollout = Rollout(task, Trajectory("", poses, **end_state))
        return {name: compute_term(rollout) for name, compute_term in BUILT_IN.items()}

    expected = {"progress": 5 / 7, "outcome": 1, "margin": 0.2, "heading": 2.5 / 3, "recovery": 0.4}
    expected |= {"collision": 0, "invalid_stop": 0, "length": -0.5, "deviation": -0.25}
    assert compute_terms(task, stopped=True) == pytest.approx(expected)
    assert compute_terms(task, stopped=False, collided=True) == pytest.approx(
        expected | {"outcome": 0, "collision": -1}
    )
    intermediate_task = replace(task, end=14)
    assert compute_terms(intermediate_task, stopped=False)["outcome"] == 1
    assert compute_terms(intermediate_task, stopped=True)["invalid_stop"] == -1
