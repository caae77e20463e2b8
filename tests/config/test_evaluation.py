import pytest

from flyvla.config.evaluation import EvalConfig
from flyvla.errors import UserError


@pytest.mark.parametrize("key", ["episodes", "batch_size", "questions", "flow_steps", "latency"])
def test_value_above_maximum_is_rejected(key):
    with pytest.raises(UserError, match=f"{key} is 1,000,000,000, expected at most"):
        EvalConfig(**{key: 10**9})
