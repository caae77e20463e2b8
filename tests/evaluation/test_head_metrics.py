import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from flyvla.config.evaluation import EvalConfig
from flyvla.config.schema import load_recipe
from flyvla.errors import UserError
from flyvla.evaluation.evaluate import evaluate
from flyvla.evaluation.head_metrics import compute_head_metrics
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.waypoints import expert_plans


@dataclass
class MockRank:
    """One of several ranks, which run as threads."""

    rank: int
    slots: list
    barrier: threading.Barrier

    @property
    def rank_slice(self):
        return slice(self.rank, None, len(self.slots))

    def all_gather(self, value):
        self.slots[self.rank] = value
        self.barrier.wait(timeout=60)
        return list(self.slots)


@pytest.fixture(scope="module")
def city(small_overrides):
    return load_recipe("demo", small_overrides).data.build()


def declare_metrics(head, **functions):
    """Make `head` report each of `functions`, which map targets to one value per sample."""
    head.metric_names = tuple(functions)
    head.compute_metrics = lambda _, targets: {name: function(targets) for name, function in functions.items()}


def get_final_forward(targets):
    return targets.chunk.waypoints[:, -1, 0]


def test_metrics_are_means_over_frames_and_skip_nan(make_policy, city):
    policy = make_policy()
    episodes = city.read("train")[:3]
    declare_metrics(
        policy.heads["flow"],
        forward=get_final_forward,
        far=lambda targets: get_final_forward(targets).where(get_final_forward(targets) > 20, torch.nan),
        undefined=lambda targets: get_final_forward(targets) * torch.nan,
    )
    plans = [
        expert_plans(episode, episode.frames.steps, episode.frames.poses, policy.config.waypoints)
        for episode in episodes
    ]
    values = np.concatenate([plan.waypoints[:, -1, 0] for plan in plans])
    weighted_episodes = [replace(episodes[0], weight=3.0), *episodes[1:]]
    metrics = compute_head_metrics(policy, weighted_episodes, city, batch_size=7, seed=0)
    assert metrics == {"flow": pytest.approx({"forward": values.mean(), "far": values[values > 20].mean()})}


@pytest.mark.parametrize("batch_size", [5, 1000], ids=["uneven batches", "idle ranks"])
def test_three_ranks_match_one_process(make_policy, city, batch_size):
    policy = make_policy()
    episodes = city.read("train")[:2]
    declare_metrics(policy.heads["flow"], forward=get_final_forward)
    slots = [None] * 3
    barrier = threading.Barrier(3)

    def run_rank(rank):
        distributed = MockRank(rank, slots, barrier)
        return compute_head_metrics(policy, episodes, city, batch_size=batch_size, seed=0, distributed=distributed)

    expected = compute_head_metrics(policy, episodes, city, batch_size=batch_size, seed=0)
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(run_rank, range(3))) == [expected] * 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda targets: get_final_forward(targets).mean(), "one value per sample"),
        (lambda targets: get_final_forward(targets) + torch.inf, 'infinite "error"'),
    ],
)
def test_invalid_metric_values_are_rejected(make_policy, city, function, message):
    policy = make_policy()
    declare_metrics(policy.heads["flow"], error=function)
    with pytest.raises(UserError, match=message):
        compute_head_metrics(policy, city.read("train")[:1], city, batch_size=8, seed=0)


def test_head_whose_target_is_missing_is_skipped(make_policy, city, capsys):
    policy = make_policy()
    episode = city.read("train")[0]
    episode = replace(episode, frames=replace(episode.frames, landmark_ids=None))
    for head in policy.heads.values():
        declare_metrics(head, forward=get_final_forward)
    assert list(compute_head_metrics(policy, [episode], city, batch_size=8, seed=0)) == ["flow"]
    assert "heads.grounding are not computed" in capsys.readouterr().err


def test_metrics_of_a_reasoning_head_are_stored_beside_its_rollout_results(
    make_policy, city, limit_rollout_steps, tmp_path
):
    policy = make_policy("heads={flow: null, dual: {thinking: false}}", "observation.max_answer_tokens=24")
    declare_metrics(policy.heads["dual"], tokens=lambda targets: (targets.completion_ids >= 0).sum(1))
    config = EvalConfig(["val"], episodes=1, controls=False)
    heads = evaluate(create_torch_pilot(policy), city, config, tmp_path, "title")["val"]["heads"]
    assert list(heads) == ["waypoint", "language", "dual"]
    assert heads["dual"]["tokens"] > 2 and "sr" in heads["waypoint"]
