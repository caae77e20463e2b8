import pytest

from flyvla.datamodules.reasoning.teacher_prompts import RationaleRequest, RejectedResponseError


@pytest.fixture
def left_turn_request(monkeypatch):
    monkeypatch.setattr(RationaleRequest, "_action", "turn left")
    return RationaleRequest(config=None, episode=None)


@pytest.mark.parametrize(
    "response",
    [
        "The tower is to the right of the bridge.",
        "I have flown straight, and now turn slightly to the left.",
        "<think>The tower is near.</think> <action>Turn Left</action>",
    ],
)
def test_rationale_consistent_with_action_is_accepted_without_tags(left_turn_request, response):
    assert "<" not in left_turn_request.parse_response(response)["rationale"]


@pytest.mark.parametrize(
    "response",
    [
        "The tower is near. <action>stop</action>",
        "I am turning to the right.",
        "Turn left or turn right.",
        "Keep flying forward.",
        " ... ",
        "word " * 61,
    ],
)
def test_contradictory_empty_or_long_rationale_is_rejected(left_turn_request, response):
    with pytest.raises(RejectedResponseError):
        left_turn_request.parse_response(response)
