import pytest

from flyvla.replies import Reply
from flyvla.stages.grpo.rewards import LengthReward


@pytest.mark.parametrize(("best", "limit"), [(1.2, 1.5), (0.7, 3.0)])
@pytest.mark.parametrize("reference_length", [1, 7, 20])
def test_length_reward_matches_closed_form(best, limit, reference_length):
    word_counts = range(1, 6 * reference_length + 1)
    completions = [Reply(text="", reasoning="word " * word_count, action="stop") for word_count in word_counts]
    scores = LengthReward(best, limit)(reply=completions, rationale=["word " * reference_length] * len(completions))
    ratios = [word_count / reference_length for word_count in word_counts]
    expected = [max(min(ratio / best, (limit - ratio) / (limit - best)), -1) for ratio in ratios]
    assert scores == pytest.approx(expected, abs=1e-12)
