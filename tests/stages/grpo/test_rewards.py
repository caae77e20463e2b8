import numpy as np
import pytest
from PIL import Image, ImageDraw

from flyvla.actions import ACTIONS
from flyvla.errors import UserError
from flyvla.replies import parse_completion
from flyvla.stages.grpo.rewards import ActionReward, GroundingReward, LengthReward, compute_format_reward

GROUND_TRUTH = "Stage one of two: the red tower is far, to the left. I line up with it."


def parse_replies(*texts):
    return [parse_completion(text, True, ACTIONS) for text in texts]


def create_stop_replies(*rationales):
    return parse_replies(*(f"<think>{rationale}</think><action>stop</action>" for rationale in rationales))


def test_format_and_action_rewards():
    replies = parse_replies("<think>a</think><action>stop</action>", "<think>a</think><action>ascend</action>", "stop")
    assert compute_format_reward(reply=replies) == [1, 1, 0]
    columns = {"reply": replies, "action": ["stop"] * 3, "original_action": ["ascend"] * 3}
    assert ActionReward()(**columns) == [1, 0, 0]
    assert ActionReward(relabelled=False)(**columns) == [0, 1, 0]


def test_length_reward_peaks_at_best_ratio():
    replies = create_stop_replies(*("word " * word_count for word_count in (6, 10, 12, 15, 40)))
    replies += parse_replies("word " * 12, "word " * 40)
    scores = LengthReward()(reply=replies, rationale=["word " * 10] * 7)
    np.testing.assert_allclose(scores, [0.5, 10 / 12, 1, 0, -1, 0, -1], atol=1e-9)
    assert LengthReward()(reply=replies[:1], rationale=[None]) == [None]


def test_grounding_reward_counts_correct_facts_and_ignores_contradictory_ones():
    replies = create_stop_replies(
        GROUND_TRUTH.lower(),
        GROUND_TRUTH.replace("red", "blue"),
        GROUND_TRUTH.replace("left", "right").replace("far", "near"),
        "Stage one, stage two: the red tower is, the blue globe is, far, near, ahead, to the left",
    )
    columns = {"image": [None] * 4, "instruction": ["Go."] * 4, "rationale": [GROUND_TRUTH] * 4}
    assert GroundingReward()(reply=replies, truth=[GROUND_TRUTH] * 4, **columns) == [1, 0.75, 0.5, 0]
    with pytest.raises(UserError, match="no ground truth"):
        GroundingReward()(reply=replies, truth=[None] * 4, **columns)


@pytest.mark.download
def test_pretrained_reranker_prefers_rationale_that_matches_image(smolvlm):
    image_by_color = {color: Image.new("RGB", (256, 256), "white") for color in ("red", "blue")}
    for color, image in image_by_color.items():
        ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill=color)
    rationales = [f"I see a {color} ball ahead." for color in image_by_color] * 2
    scores = GroundingReward(reranker=smolvlm, image_size=256)(
        reply=[*create_stop_replies(*rationales), *parse_replies("junk")],
        image=[image_by_color[color] for color in ("red", "red", "blue", "blue", "blue")],
        instruction=["Fly to the ball."] * 5,
        rationale=[GROUND_TRUTH] * 5,
        truth=[None] * 5,
    )
    assert scores[0] > scores[1] and scores[3] > scores[2] and scores[4] == 0
