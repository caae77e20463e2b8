import numpy as np

from flyvla.config.evaluation import EvalConfig
from flyvla.evaluation.evaluate import evaluate
from flyvla.evaluation.rollout import fly
from flyvla.evaluation.trajectory_files import read_trajectories
from flyvla.geometry import to_body
from flyvla.loading import open_pilot
from flyvla.waypoints import Plan, WaypointConfig


def test_rollout_ends_at_collision(sample_city):
    episodes, worlds = sample_city("val", 1)
    goal = episodes[0].goals[0]

    def plan_through_goal(rollouts):
        offset = to_body(np.append(goal, 0), rollouts[0].poses[-1])
        return [Plan(np.arange(1, 13)[:, None] * 3 * offset / np.linalg.norm(offset[:3]), np.zeros(12))]

    (rollout,) = fly(episodes, worlds, plan_through_goal, WaypointConfig())
    assert rollout.collided
    assert 0 < np.linalg.norm(rollout.poses[-1][:3] - goal) < 16


def test_hovering_rollout_ends_at_step_limit(sample_city):
    episodes, worlds = sample_city("val", 1)
    (rollout,) = fly(episodes, worlds, lambda _: [Plan(np.zeros((12, 4)), np.zeros(12))], WaypointConfig())
    assert not (rollout.stopped or rollout.collided)
    assert len(rollout.poses) > 2 * len(episodes[0].poses)


def test_trajectories_do_not_depend_on_batch_size(trained_policy, default_city, tmp_path):
    def compute_trajectories(batch_size):
        config = EvalConfig(episodes=4, batch_size=batch_size, controls=False)
        output_directory = tmp_path / str(batch_size)
        evaluate(open_pilot(trained_policy), default_city, config, output_directory, title="")
        return read_trajectories(output_directory / "flights.jsonl")

    for unbatched, batched in zip(compute_trajectories(1), compute_trajectories(4), strict=True):
        np.testing.assert_allclose(unbatched.poses[:9], batched.poses[:9], atol=0.05)
