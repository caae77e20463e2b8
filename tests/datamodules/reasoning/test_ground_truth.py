import numpy as np
import pytest

from flyvla.datamodules.reasoning.ground_truth import build_ground_truth_rationale
from flyvla.episode import Episode, Landmark

EPISODE = Episode(
    id="a",
    scene="a",
    instruction="Go.",
    camera=None,
    poses=None,
    goals=np.array([[100, 0, 30], [100, 100, 30]]),
    arrivals=np.array([10, 20]),
    landmarks=(
        Landmark(colour="red", shape="tower", size="tall", x=100, y=0, top=60),
        Landmark(colour="blue", shape="globe", size="short", x=100, y=100, top=50),
    ),
    route=(0, 1),
)


@pytest.mark.parametrize(
    ("step", "pose", "action", "expected"),
    [
        (0, [0, 0, 30, 0.5], "turn right", "Stage one of two: the red tower is far, to the right. I line up with it."),
        (
            8,
            [60, 0, 30, 0],
            "straight",
            "Stage one of two: the red tower is near, ahead. I pass it for the blue globe.",
        ),
        (20, [110, 85, 30, np.pi / 2], "stop", "Stage two of two: the blue globe is close, to the left. I hold here."),
    ],
)
def test_rationale_names_stage_landmark_and_plan(step, pose, action, expected):
    assert build_ground_truth_rationale(EPISODE, step, np.array(pose), action) == expected
