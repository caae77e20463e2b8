import pytest

from flyvla.errors import UserError
from flyvla.stages.reward_spec import wrap_reward_errors


def test_reward_exception_includes_user_traceback():
    def compute_reward(completion):
        return completion.lenght

    with pytest.raises(UserError) as exception_info, wrap_reward_errors("custom"):
        compute_reward("text")
    assert 'reward "custom" failed: AttributeError' in str(exception_info.value)
    assert "in compute_reward\n    return completion.lenght" in str(exception_info.value)
    assert "in wrap_reward_errors" not in str(exception_info.value)
