import torch
from torch.nn import functional as F

from flyvla.trunks.attention import build_attention_bias, cross_attention


def split_heads(states):
    return states.unflatten(-1, (3, 4)).transpose(1, 2)


def test_cross_attention_matches_attention_over_projected_keys_and_values():
    queries = torch.randn(2, 5, 12)
    context = torch.randn(2, 9, 7)
    key_projection = torch.nn.Linear(7, 12)
    value_projection = torch.nn.Linear(7, 12)
    bias = build_attention_bias(torch.rand(2, 1, 1, 9) < 0.7)

    expected = F.scaled_dot_product_attention(
        split_heads(queries), split_heads(key_projection(context)), split_heads(value_projection(context)), bias
    )
    actual = cross_attention(
        queries,
        context,
        key_weight=key_projection.weight,
        value_weight=value_projection.weight,
        head_count=3,
        bias=bias,
    )
    torch.testing.assert_close(actual + value_projection.bias, expected.transpose(1, 2).flatten(2))
