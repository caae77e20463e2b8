import torch

from flyvla.stages.advantages import compute_advantages


def test_equal_or_missing_rewards_have_zero_advantage():
    rewards = torch.tensor([[0.1] * 3, [1e6 + 0.1] * 3, [torch.nan] * 3, [torch.nan, 2.0, torch.nan]])
    assert compute_advantages(rewards).tolist() == [[0.0] * 3] * 4
