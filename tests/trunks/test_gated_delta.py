import pytest
import torch
from torch.nn import functional as F

from flyvla.trunks.gated_delta import apply_delta_rule


def apply_recurrence(query, key, value, beta, log_decay, state):
    outputs = []
    for index in range(query.shape[2]):
        token = slice(index, index + 1)
        state = state * log_decay[:, :, token].exp()
        delta = beta[:, :, token] * (value[:, :, token] - key[:, :, token] @ state)
        state = state + key[:, :, token].mT @ delta
        outputs.append(query[:, :, token] @ state)
    return torch.cat(outputs, dim=2), state


@pytest.mark.parametrize("token_count", [1, 31, 32, 75])
@pytest.mark.parametrize("noise_scale", [1.0, 1e-4], ids=["distinct keys", "nearly equal keys"])
@pytest.mark.parametrize("decay", [0.01, 20.0])
def test_chunked_outputs_and_gradients_match_recurrence(token_count, noise_scale, decay):
    torch.manual_seed(0)
    inputs = {
        "key": F.normalize(torch.randn(2, 3, 1, 8) + noise_scale * torch.randn(2, 3, token_count, 8), dim=-1),
        "beta": 1 - noise_scale * torch.rand(2, 3, token_count, 1),
        "log_decay": -decay * torch.rand(2, 3, token_count, 1),
        "query": torch.randn(2, 3, token_count, 8),
        "value": torch.randn(2, 3, token_count, 5),
        "state": torch.randn(2, 3, 8, 5),
    }
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]

    def compute_outputs_and_gradients(apply_rule):
        outputs, state = apply_rule(**inputs)
        return outputs, state, *torch.autograd.grad(outputs.sin().sum() + state.sin().sum(), leaves)

    actual = compute_outputs_and_gradients(apply_delta_rule)
    expected = compute_outputs_and_gradients(apply_recurrence)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
