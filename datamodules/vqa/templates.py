"""Question templates of the five VQA tasks of OpenFlyV2 (section 2.3)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal

from flyvla.datamodules.generation.instructions import SYNONYMS
from flyvla.datamodules.vqa.visibility import VisibleLandmark
from flyvla.vqa import BOX_COLORS, BoundingBox, DialogueTurn, format_box

# A relation below these margins is ambiguous, and is not asked about.
MIN_GAP = 0.03  # fraction of the image width
MIN_DISTANCE_RATIO = 1.25
MIN_AREA_RATIO = 1.5
MIN_OVERLAP = 0.1  # fraction of the smaller box

# The attributes that a reference to a landmark must not reveal, because they are the answer.
HiddenAttributes = Literal["none", "color", "all"]
# Returns how the first landmark relates to the second, or "" if that is ambiguous.
Relation = Callable[[VisibleLandmark, VisibleLandmark], str]


@dataclass
class QuestionBuilder:
    """Samples the landmarks of one question, and records how the question refers to them."""

    visible_landmarks: Sequence[VisibleLandmark]
    rng: Random
    referenced_landmarks: list[VisibleLandmark] = field(default_factory=list)
    boxes: dict[str, BoundingBox] = field(default_factory=dict)  # to draw on the image, by color

    def sample_landmark(self, predicate: Callable[[VisibleLandmark], bool] = lambda _: True) -> VisibleLandmark | None:
        """Return a random recognizable landmark that satisfies `predicate`, or None."""
        candidates = [visible for visible in self.visible_landmarks if visible.is_recognizable and predicate(visible)]
        return self.rng.choice(candidates) if candidates else None

    def sample_pair(
        self, predicate: Callable[[VisibleLandmark, VisibleLandmark], bool]
    ) -> tuple[VisibleLandmark, VisibleLandmark] | None:
        """Return a random ordered pair of recognizable landmarks that satisfies `predicate`, or None."""
        recognizable = [visible for visible in self.visible_landmarks if visible.is_recognizable]
        candidates = [
            (first, second)
            for first in recognizable
            for second in recognizable
            if first is not second and predicate(first, second)
        ]
        return self.rng.choice(candidates) if candidates else None

    def add_reference(
        self, target: VisibleLandmark, box_probability: float = 0.3, hidden: HiddenAttributes = "none"
    ) -> str:
        """Return a phrase that identifies `target` without the `hidden` attributes.

        The phrase refers to a drawn box with `box_probability`, and always if no description is unique.
        """
        self.referenced_landmarks.append(target)
        descriptions = self.find_unique_descriptions(target, hidden)
        if descriptions and self.rng.random() >= box_probability:
            words = self.rng.choice(descriptions)
            return "the " + " ".join(self.rng.choice(SYNONYMS.get(word, (word,))) for word in words)
        return f"the landmark in the {self.add_box(target.box)} box"

    def find_unique_descriptions(
        self, target: VisibleLandmark, hidden: HiddenAttributes = "none"
    ) -> list[tuple[str, ...]]:
        """Return the word sequences that match only `target` and do not reveal the `hidden` attributes."""
        others = [visible for visible in self.visible_landmarks if visible is not target]
        color, shape, _ = target.landmark.attributes
        if hidden == "none":
            is_ambiguous = any(other.landmark.attributes[:2] == (color, shape) for other in others)
            return [] if is_ambiguous else [(color, shape)]
        descriptions: list[tuple[str, ...]] = []
        if hidden == "color" and all(other.landmark.shape != shape for other in others):
            descriptions.append((shape,))
        for word, sign in (("leftmost", 1), ("rightmost", -1)):
            if all(sign * (other.box.center_x - target.box.center_x) > MIN_GAP for other in others):
                descriptions.append((word, "landmark"))
        return descriptions

    def add_box(self, box: BoundingBox) -> str:
        """Add `box` to `boxes` under a random unused color, and return the color."""
        color = self.rng.choice([name for name in BOX_COLORS if name not in self.boxes])
        self.boxes[color] = box
        return color

    def build_turn(self, answer: str, templates: Sequence[str], *references: str) -> DialogueTurn:
        """Return a turn with `answer`, whose question is one of `templates` formatted with `references`."""
        return DialogueTurn(question=self.rng.choice(templates).format(*references), answer=answer)


def _build_color_question(builder: QuestionBuilder, _: bool) -> DialogueTurn | None:
    if not (target := builder.sample_landmark()):
        return None
    templates = ("What colour is {}?", "Name the colour of {}.", "Which colour does {} have?")
    return builder.build_turn(target.landmark.colour, templates, builder.add_reference(target, hidden="color"))


def _build_description_question(builder: QuestionBuilder, _: bool) -> DialogueTurn | None:
    if not (target := builder.sample_landmark()):
        return None
    answer = f"a {target.landmark.size} {target.landmark.colour} {target.landmark.shape}"
    templates = ("Describe {}.", "What does {} look like?")
    return builder.build_turn(answer, templates, builder.add_reference(target, hidden="all"))


def _build_distance_question(builder: QuestionBuilder, _: bool) -> DialogueTurn | None:
    if not (target := builder.sample_landmark()):
        return None
    templates = ("How far away is {}?", "Estimate the distance to {}.", "How many metres is it to {}?")
    return builder.build_turn(f"{round(target.distance)} m", templates, builder.add_reference(target))


def _build_grounding_question(builder: QuestionBuilder, _: bool) -> DialogueTurn | None:
    if not (target := builder.sample_landmark(lambda visible: bool(builder.find_unique_descriptions(visible)))):
        return None
    templates = ("Locate {}.", "Give the bounding box of {}.", "Draw a box around {}.")
    return builder.build_turn(format_box(target.box), templates, builder.add_reference(target, box_probability=0))


def _build_position_question(builder: QuestionBuilder, _: bool) -> DialogueTurn | None:
    def is_unambiguous(visible: VisibleLandmark) -> bool:
        return min(abs(visible.box.center_x - boundary) for boundary in (1 / 3, 2 / 3)) > MIN_GAP

    if not (target := builder.sample_landmark(is_unambiguous)):
        return None
    answer = ("left", "centre", "right")[int(3 * target.box.center_x)]
    templates = ("Is {} in the left, centre or right of the picture?", "Which third of the picture is {} in?")
    return builder.build_turn(answer, templates, builder.add_reference(target))


def _build_side_question(builder: QuestionBuilder, _: bool) -> DialogueTurn | None:
    return _build_comparison(builder, [_compare_side], ("Is {} left or right of {}?", "On which side is {} from {}?"))


def _build_depth_question(builder: QuestionBuilder, _: bool) -> DialogueTurn | None:
    templates = ("Is {} nearer or farther than {}?", "Does {} stand nearer or farther than {}?")
    return _build_comparison(builder, [_compare_depth], templates)


def _build_size_question(builder: QuestionBuilder, _: bool) -> DialogueTurn | None:
    templates = ("Does {} look larger or smaller than {}?", "Is {} drawn larger or smaller than {}?")
    return _build_comparison(builder, [_compare_size], templates)


def _build_composition_question(builder: QuestionBuilder, _: bool) -> DialogueTurn | None:
    return _build_comparison(builder, [_compare_side, _compare_depth], ("Where is {} from {}, sideways and in depth?",))


def _build_overlap_question(builder: QuestionBuilder, is_positive: bool) -> DialogueTurn | None:
    def matches_answer(first: VisibleLandmark, second: VisibleLandmark) -> bool:
        if is_positive:
            return first.box.compute_intersection_area(second.box) > MIN_OVERLAP * min(first.box.area, second.box.area)
        return max(first.box.left - second.box.right, second.box.left - first.box.right) > MIN_GAP

    if not (pair := builder.sample_pair(matches_answer)):
        return None
    templates = ("Do {} and {} overlap in the picture?",)
    return builder.build_turn("yes" if is_positive else "no", templates, *map(builder.add_reference, pair))


def _build_containment_question(builder: QuestionBuilder, is_positive: bool) -> DialogueTurn | None:
    """The region encloses a landmark for either answer, so that the region alone does not reveal the answer."""
    if not (inside := builder.sample_landmark()):
        return None
    region = BoundingBox(
        left=max(inside.box.left - builder.rng.uniform(MIN_GAP, 0.15), 0),
        top=max(inside.box.top - builder.rng.uniform(MIN_GAP, 0.15), 0),
        right=min(inside.box.right + builder.rng.uniform(MIN_GAP, 0.15), 1),
        bottom=min(inside.box.bottom + builder.rng.uniform(MIN_GAP, 0.15), 1),
    )

    def is_describable_outside(visible: VisibleLandmark) -> bool:
        return not visible.box.compute_intersection_area(region) and bool(builder.find_unique_descriptions(visible))

    outside = builder.sample_landmark(is_describable_outside)
    if not (outside and builder.find_unique_descriptions(inside)):
        return None
    reference = builder.add_reference(inside if is_positive else outside, box_probability=0)
    templates = ("Is {} inside the {} box?",)
    return builder.build_turn("yes" if is_positive else "no", templates, reference, builder.add_box(region))


# Question generators by task and subtask. Each takes a builder and a random bool, which is the required answer of a
# yes/no question. It returns None if the frame has no such question with an unambiguous answer.
QUESTION_GENERATORS: dict[str, dict[str, Callable[[QuestionBuilder, bool], DialogueTurn | None]]] = {
    "colour": {"colour": _build_color_question},
    "description": {"description": _build_description_question},
    "distance": {"distance": _build_distance_question},
    "spatial": {
        "position": _build_position_question,
        "side": _build_side_question,
        "depth": _build_depth_question,
        "overlap": _build_overlap_question,
        "containment": _build_containment_question,
        "size": _build_size_question,
        "composition": _build_composition_question,
    },
    "grounding": {"grounding": _build_grounding_question},
}


def _build_comparison(
    builder: QuestionBuilder, relations: Sequence[Relation], templates: Sequence[str]
) -> DialogueTurn | None:
    if not (pair := builder.sample_pair(lambda first, second: all(relation(first, second) for relation in relations))):
        return None
    answer = " and ".join(relation(*pair) for relation in relations)
    return builder.build_turn(answer, templates, *map(builder.add_reference, pair))


def _compare_side(first: VisibleLandmark, second: VisibleLandmark) -> str:
    offset = first.box.center_x - second.box.center_x
    return "right" if offset > MIN_GAP else "left" if offset < -MIN_GAP else ""


def _compare_depth(first: VisibleLandmark, second: VisibleLandmark) -> str:
    return _classify_ratio(first.distance / second.distance, MIN_DISTANCE_RATIO, above="farther", below="nearer")


def _compare_size(first: VisibleLandmark, second: VisibleLandmark) -> str:
    return _classify_ratio(first.box.area / second.box.area, MIN_AREA_RATIO, above="larger", below="smaller")


def _classify_ratio(ratio: float, threshold: float, above: str, below: str) -> str:
    return above if ratio > threshold else below if ratio < 1 / threshold else ""
