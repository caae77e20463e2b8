"""Instruction templates for routes, and counterfactual instructions for the evaluation controls."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from flyvla.datamodules.generation.routes import Leg, Route
from flyvla.episode import Landmark

# The clause of the first leg, the clause of each later leg, and the suffix.
TEMPLATES = (
    ("fly to {target}", ", then {turn} and fly to {target}", "."),
    ("head for {target}", ", then {turn} toward {target}", " and stop."),
    ("go to {target}", ". From there {turn} and go to {target}", ". Stop there."),
    ("make your way to {target}", ", {turn}, and continue to {target}", "."),
    ("approach {target}", ". Next, {turn} and approach {target}", " and hover."),
    ("find {target}", ". After that, {turn} to reach {target}", " and wait there."),
    ("navigate to {target}", ", where you {turn} for {target}", "."),
    ("proceed toward {target}", "; then {turn} and proceed to {target}", ", and halt."),
    ("set course for {target}", ". Once there, {turn} for {target}", "."),
    ("take the drone to {target}", ", {turn} and carry on to {target}", ", then hold."),
    ("move toward {target}", ". When close, {turn} and aim for {target}", " and finish there."),
    ("please visit {target}", " and afterwards {turn} to visit {target}", "."),
)
SYNONYMS = {
    "red": ("red", "crimson"),
    "orange": ("orange", "amber"),
    "yellow": ("yellow", "golden"),
    "green": ("green", "emerald"),
    "blue": ("blue", "cobalt"),
    "purple": ("purple", "violet"),
    "tower": ("tower", "skyscraper"),
    "pyramid": ("pyramid", "spire"),
    "globe": ("globe", "sphere"),
    "pagoda": ("pagoda", "temple"),
    "tall": ("tall", "lofty"),
    "short": ("short", "squat"),
}
HEIGHT_PHRASES = {
    "keep": ("{}",),
    "top": ("the top of {}", "the summit of {}"),
    "low": ("the foot of {}", "the base of {}"),
}
MAX_SHALLOW_TURN = np.radians(55)
REDUNDANT_SIZE_PROBABILITY = 0.15


def build_instruction(legs: Sequence[Leg], landmarks: Sequence[Landmark], text_seed: int) -> str:
    """Return the instruction for `legs`, which index into `landmarks`.

    The same `text_seed` selects the same template and synonyms for any landmarks.
    """
    rng = np.random.default_rng(text_seed)
    first_clause, later_clause, suffix = TEMPLATES[rng.integers(len(TEMPLATES))]
    if legs[0].turn is not None:
        first_clause = "{turn} and " + first_clause
    text = "".join(
        (later_clause if index else first_clause).format(
            target=_format_target(leg, landmarks, rng), turn=_format_turn(leg.turn or 0.0, rng)
        )
        for index, leg in enumerate(legs)
    )
    return text[0].upper() + text[1:] + suffix


def build_counterfactual_instructions(
    route: Route, landmarks: Sequence[Landmark], text_seed: int, rng: Generator
) -> dict[str, str]:
    """Return, by control name, the instruction of `route` and `text_seed` with other `landmarks`, drawn from `rng`."""
    route_indices = {leg.landmark_index for leg in route.legs}
    candidates = [index for index in rng.permutation(len(landmarks)).tolist() if index not in route_indices]
    # The first wrong landmark is visible from the start, so that the instruction can be followed.
    first_index = next((index for index in candidates if index in route.visible_indices), route.visible_indices[0])
    wrong_indices = [first_index, *(index for index in candidates if index != first_index)]
    legs_by_control = {
        "wrong_instruction": [
            replace(leg, landmark_index=index, ordinal=None)
            for leg, index in zip(route.legs, wrong_indices, strict=False)
        ]
    }
    if route.look_alike_indices:
        first_leg = replace(route.legs[0], landmark_index=route.look_alike_indices[0], ordinal=None)
        legs_by_control["wrong_shape"] = [first_leg, *route.legs[1:]]
    return {control: build_instruction(legs, landmarks, text_seed) for control, legs in legs_by_control.items()}


def _format_target(leg: Leg, landmarks: Sequence[Landmark], rng: Generator) -> str:
    landmark = landmarks[leg.landmark_index]
    if landmark.name:
        return landmark.name
    color, shape, size = (_sample_phrase(SYNONYMS[word], rng) for word in landmark.attributes)
    is_ambiguous = sum(other.attributes[:2] == landmark.attributes[:2] for other in landmarks) > 1
    includes_size = rng.random() < REDUNDANT_SIZE_PROBABILITY or is_ambiguous
    qualifier = leg.ordinal or (size if includes_size else None)
    noun_phrase = " ".join(filter(None, ["the", qualifier, color, shape]))
    return _sample_phrase(HEIGHT_PHRASES[leg.height_mode], rng).format(noun_phrase)


def _format_turn(angle: float, rng: Generator) -> str:
    verbs = ("bear", "veer") if abs(angle) < MAX_SHALLOW_TURN else ("turn", "swing")
    return f"{_sample_phrase(verbs, rng)} {'left' if angle > 0 else 'right'}"


def _sample_phrase(phrases: Sequence[str], rng: Generator) -> str:
    return phrases[int(rng.random() * len(phrases))]
