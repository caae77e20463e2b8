import math

import numpy as np
import pytest
import torch

from flyvla.config.schema import load_recipe
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.stages.flow_rl.collector import StochasticStepGraph, collect_rollouts, create_task_missions
from flyvla.stages.flow_rl.transitions import StochasticFlowSampler
from flyvla.training.builder import build_stages


@pytest.fixture
def stage(rl_overrides):
    _, module = build_stages(load_recipe("openflyv2-nano-rl", rl_overrides)).pop()
    return module.stage


def test_rollouts_of_a_group_have_one_start_pose_and_differ_only_in_explored_channels(stage):
    sampler = StochasticFlowSampler(stage.config, stage.head, 4)
    tasks = [stage.task_sampler.sample(np.random.default_rng(seed)) for seed in range(2)]
    rollouts, buffer = collect_rollouts(
        step_graph=StochasticStepGraph(stage.policy, "flow", stage.head.expert, sampler),
        tasks=tasks,
        worlds=stage.worlds,
        channels=[["stop"], ["vertical"]],
        group_size=4,
        seed=[0],
    )
    assert [rollout.task for rollout in rollouts] == [tasks[0]] * 4 + [tasks[1]] * 4
    assert all(np.array_equal(rollout.flight.poses[0], rollout.task.pose) for rollout in rollouts)
    decision_counts = [math.ceil((len(rollout.flight.poses) - 1) / 4) for rollout in rollouts]
    assert buffer.rollout_indices.bincount().tolist() == decision_counts
    noise = buffer.path[:, 1:] - sampler.compute_means(stage.head.expert, buffer.context, buffer.path)
    assert torch.equal(noise.abs().amax((1, 2)) > 1e-4, torch.eye(4)[3 - buffer.rollout_indices // 4].bool())
    assert len(noise[:4, 0, 0, 3].unique()) == 4


def test_task_mission_starts_with_memory_of_the_expert_route(stage):
    pilot = create_torch_pilot(stage.policy)
    rng = np.random.default_rng(0)
    task = max((stage.task_sampler.sample(rng) for _ in range(20)), key=lambda task: task.start)
    episode = task.episode
    frames = episode.frames
    replayed_mission = pilot.start(episode.instruction)
    for frame_index, step in enumerate(frames.steps[frames.steps < task.start]):
        pilot.step(replayed_mission, frames.images[frame_index], episode.poses[step])
    assert replayed_mission.event_embeddings

    (task_mission,) = create_task_missions(pilot, [task])
    # A step of one fork must not affect the others.
    pilot.step(task_mission.fork(1), frames.images[0], task.pose + 90)
    actual = pilot.step(task_mission.fork(2), frames.images[1], task.pose)
    expected = pilot.step(replayed_mission.fork(2), frames.images[1], task.pose)
    np.testing.assert_allclose(actual.waypoints, expected.waypoints, atol=1e-5)
