import re
from collections import Counter
from random import Random

import numpy as np
import pytest

from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.datamodules.generation.instructions import SYNONYMS
from flyvla.datamodules.vqa.city import GeneratedConversations
from flyvla.datamodules.vqa.templates import QUESTION_GENERATORS, QuestionBuilder
from flyvla.datamodules.vqa.visibility import find_visible_landmarks
from flyvla.episode import Camera, Landmark
from flyvla.vqa import BoundingBox, parse_box, parse_distance
from flyvla.worlds.rendering.mesh import MeshWorld, TriangleMesh
from flyvla.worlds.rendering.primitives import create_colored_mesh, create_walls


@pytest.fixture(scope="module")
def conversations():
    episodes = list(City(CityConfig()).filmed("val", 20, seed=0))
    task_weights = {**dict.fromkeys(QUESTION_GENERATORS, 1), "spatial": 7}
    return list(GeneratedConversations(episodes, task_weights, count=1500, id_prefix="test"))


def measure_mask(mask):
    """Return the bounding box of the 128x64 `mask`, in percent."""
    rows, columns = np.nonzero(mask)
    return BoundingBox(
        left=columns.min() / 1.28,
        top=rows.min() / 0.64,
        right=(columns.max() + 1) / 1.28,
        bottom=(rows.max() + 1) / 0.64,
    )


def measure_landmark(conversation, reference_index):
    """Return a landmark that the question refers to, the box of its pixels in percent, and its distance."""
    subject = conversation.subject
    frames = subject.episode.frames
    landmark_index = subject.landmark_indices[reference_index]
    landmark = subject.episode.landmarks[landmark_index]
    box = measure_mask(np.asarray(frames.landmark_ids[subject.frame_index]) == landmark_index + 1)
    return landmark, box, np.linalg.norm(frames.poses[subject.frame_index, :2] - (landmark.x, landmark.y))


def measure_cyan_box(conversation):
    return measure_mask((np.asarray(conversation.load_image()) == (0, 255, 255)).all(-1))


def test_answers_match_rendered_frame(conversations):
    all_subtasks = {subtask for generators in QUESTION_GENERATORS.values() for subtask in generators}
    assert {conversation.subtask for conversation in conversations} == all_subtasks
    for conversation in conversations:
        question, answer = conversation.turns[0]
        landmark, box, distance = measure_landmark(conversation, 0)
        _, other_box, other_distance = measure_landmark(conversation, -1)
        side = "left" if box.center_x < other_box.center_x else "right"
        depth = "nearer" if distance < other_distance else "farther"
        if conversation.subtask == "grounding":
            np.testing.assert_allclose(parse_box(answer), box, atol=1.001)
        elif conversation.subtask == "distance":
            assert parse_distance(answer) == pytest.approx(distance, abs=0.5)
        elif conversation.subtask == "containment":
            if "cyan" in question:
                contained_fraction = measure_cyan_box(conversation).compute_intersection_area(box) / box.area
                assert contained_fraction == pytest.approx(float(answer == "yes"), abs=0.3)
        else:
            expected_answers = {
                "colour": landmark.colour,
                "description": f"a {landmark.size} {landmark.colour} {landmark.shape}",
                "position": "left" if box.center_x < 33.3 else "right" if box.center_x > 66.7 else "centre",
                "side": side,
                "depth": depth,
                "composition": f"{side} and {depth}",
                "size": "larger" if box.area > other_box.area else "smaller",
                "overlap": "yes" if box.compute_intersection_area(other_box) else "no",
            }
            assert answer == expected_answers[conversation.subtask]


def test_questions_use_words_or_box_without_revealing_answer(conversations):
    reference_styles = set()
    for conversation in conversations:
        if conversation.task not in ("colour", "description", "distance"):
            continue
        question = conversation.turns[0].question
        landmark, box, _ = measure_landmark(conversation, 0)
        question_words = set(re.findall(r"\w+", question))
        revealed_attributes = {word for word in landmark.attributes if set(SYNONYMS[word]) & question_words}
        allowed_attributes = {"colour": {landmark.shape}, "description": set(), "distance": set(landmark.attributes)}
        assert revealed_attributes <= allowed_attributes[conversation.task]
        reference_styles.add((conversation.task, "box" in question))
        if "cyan box" in question:
            np.testing.assert_allclose(measure_cyan_box(conversation), box, atol=1.6)
    assert len(reference_styles) == 6


@pytest.mark.parametrize("subtask", ["side", "depth", "size", "overlap", "containment"])
def test_binary_answers_are_balanced(conversations, subtask):
    answers = [conversation.turns[0].answer for conversation in conversations if conversation.subtask == subtask]
    answer_counts = Counter(answers)
    assert len(answer_counts) == 2 and max(answer_counts.values()) < 0.63 * len(answers)


def render_towers(*towers, wall_height=None):
    """Return the visible landmarks among 60 m high `towers` (color, x, y), behind an optional wall at x = 50."""
    landmarks = tuple(Landmark(colour=color, shape="tower", size="tall", x=x, y=y, top=60.0) for color, x, y in towers)
    meshes = [
        create_colored_mesh(create_walls(np.array([landmark.x, landmark.y]), 8, 60), (1, 0, 0), 0, 1 + index)
        for index, landmark in enumerate(landmarks)
    ]
    if wall_height:
        meshes.append(create_colored_mesh(create_walls(np.array([50, 0]), (1, 10), wall_height), (1, 1, 1)))
    pose = np.array([0, 0, 30.0, 0])
    camera = Camera(fov=np.pi / 2, pitch=0, width=128, height=64)
    world = MeshWorld(TriangleMesh.concatenate(meshes), landmarks, half_width=300, sun_direction=np.ones(3))
    return find_visible_landmarks(world.render(pose[None], camera).landmark_ids[0], landmarks, pose, camera)


def generate_turn(task, visible_landmarks, seed=0):
    return QUESTION_GENERATORS[task][task](QuestionBuilder(visible_landmarks, Random(seed)), True)


def test_occluded_cropped_and_small_landmarks_get_no_questions():
    assert [visible.is_recognizable for visible in render_towers(("red", 100, 0), wall_height=20)] == [True]
    for visible_landmarks in (
        render_towers(("red", 100, 0), wall_height=37),
        render_towers(("red", 100, 96)),
        render_towers(("red", 40, 0)),
        render_towers(("red", 700, 0)),
    ):
        assert [visible.is_recognizable for visible in visible_landmarks] == [False]
        assert generate_turn("colour", visible_landmarks) is None


def test_ambiguous_descriptions_are_not_used():
    assert generate_turn("grounding", render_towers(("red", 100, 40), ("red", 120, -40))) is None
    visible_landmarks = render_towers(("red", 100, 40), ("blue", 120, -40))
    assert generate_turn("grounding", visible_landmarks)
    questions = [generate_turn("colour", visible_landmarks, seed).question for seed in range(40)]
    assert not re.search("tower|skyscraper", "".join(questions))
