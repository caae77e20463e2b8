"""Template rationales from the ground truth of a world with landmarks, and the agreement score of a rationale."""

import math
import re

import numpy as np

from flyvla.action_scale import OPENFLY_SCALE
from flyvla.episode import Episode
from flyvla.errors import require
from flyvla.geometry import Array, to_body

NUMERALS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
MAX_DISTANCES = {"close": 24.0, "near": 48.0, "far": math.inf}  # from the goal, in meters
# By the first word of the action.
PLAN_PHRASES = {
    "stop": "hold here",
    "straight": "keep toward it",
    "turn": "line up with it",
    "ascend": "gain height",
    "descend": "lose height",
    "move": "slide across",
}
# Extract the stage, the landmark, its distance and its direction from a rationale.
FACT_PATTERNS = (
    re.compile(r"stage (\w+)"),
    re.compile(r"the ((?:(?!the )[^:.])+?) is\b"),
    re.compile(rf"\b({'|'.join(MAX_DISTANCES)})\b"),
    re.compile(r"\b(ahead|(?<=to the )(?:left|right))\b"),
)


def build_ground_truth_rationale(episode: Episode, step: int, pose: Array, action: str) -> str:
    """Describe the stage of `episode` at `step`, its landmark relative to `pose`, and the plan behind `action`."""
    require(
        len(episode.route) <= len(NUMERALS),
        f"Episode {episode.id} has {len(episode.route)} landmarks on its route, expected at most {len(NUMERALS)}.",
    )
    leg_index = int(np.searchsorted(episode.arrivals[:-1], step, side="right"))
    names = [episode.landmarks[index].label for index in episode.route]
    forward, left, _, _ = to_body(np.append(episode.goals[leg_index], 0), pose).tolist()
    distance = next(word for word, maximum in MAX_DISTANCES.items() if math.hypot(forward, left) <= maximum)
    is_ahead = abs(math.atan2(left, forward)) < OPENFLY_SCALE.min_turn
    direction = "ahead" if is_ahead else f"to the {'left' if left > 0 else 'right'}"
    is_passing = leg_index + 1 < len(names) and distance != "far"
    plan = f"pass it for the {names[leg_index + 1]}" if is_passing else PLAN_PHRASES[action.split()[0]]
    stage = f"Stage {NUMERALS[leg_index]} of {NUMERALS[len(names) - 1]}"
    return f"{stage}: the {names[leg_index]} is {distance}, {direction}. I {plan}."


def compute_agreement(rationale: str, ground_truth: str) -> float:
    """Return the fraction of facts on which `rationale` equals `ground_truth`. Listing alternatives is a mismatch."""
    match_count = sum(
        set(pattern.findall(rationale.lower())) == set(pattern.findall(ground_truth.lower()))
        for pattern in FACT_PATTERNS
    )
    return match_count / len(FACT_PATTERNS)


def get_rationale_vocabulary() -> list[str]:
    """Return texts that contain every word of the template rationales, except for landmark names."""
    template_words = "Stage of: the is, ahead. I pass it for, to the left right"
    return [template_words, *NUMERALS, *MAX_DISTANCES, *PLAN_PHRASES.values()]
