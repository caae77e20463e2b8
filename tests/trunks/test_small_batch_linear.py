import pytest
import torch
from torch import nn

from flyvla.trunks.small_batch_linear import SmallBatchLinearMode


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch_shape", [(), (4,), (4, 1), (3, 200)])
def test_output_matches_stock_linear_layer(batch_shape, bias):
    layer = nn.Linear(256, 300, bias)
    inputs = torch.randn(*batch_shape, 256)
    with SmallBatchLinearMode():
        actual = layer(inputs)
    torch.testing.assert_close(actual, layer(inputs), check_stride=True)
