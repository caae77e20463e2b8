import pytest
import torch

from flyvla.stages.optimizer import orthogonalize


@pytest.mark.parametrize("shape", [(3, 40, 96), (3, 96, 40)])
def test_orthogonalize_keeps_singular_vectors_and_moves_singular_values_near_one(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left_vectors, _, right_vectors = torch.linalg.svd(matrices, full_matrices=False)
    projection = left_vectors.mT @ orthogonalize(matrices) @ right_vectors.mT
    singular_values = projection.diagonal(dim1=1, dim2=2)
    assert singular_values.min() > 0.65 and singular_values.max() < 1.25
    torch.testing.assert_close(projection, singular_values.diag_embed(), atol=1e-3, rtol=0)
