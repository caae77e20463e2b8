import re

import numpy as np
import pytest

from flyvla.config.schema import load_recipe
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.datamodules.generation.instructions import SYNONYMS, TEMPLATES
from flyvla.geometry import compute_bearing, to_body, wrap_angle
from flyvla.head import GROUNDING

CITY = City(CityConfig())
CANONICAL_WORDS = {synonym: word for word, synonyms in SYNONYMS.items() for synonym in synonyms}


@pytest.fixture(scope="module")
def unseen_episodes():
    return CITY.sample("unseen", 120, seed=11)


def resolve_references(instruction, landmarks):
    """Return, for each landmark phrase in `instruction`, the indices of the `landmarks` that match it."""
    text = " ".join(CANONICAL_WORDS.get(word, word) for word in re.findall(r"\w+", instruction.lower()))
    phrases = re.findall(r"the (?:(tall|short) )?(\w+) (tower|pyramid|globe|pagoda)", text)
    return [
        [
            index
            for index, landmark in enumerate(landmarks)
            if (landmark.colour, landmark.shape) == (color, shape) and size in ("", landmark.size)
        ]
        for size, color, shape in phrases
    ]


def compute_first_goal_offset(episode):
    return to_body(np.append(episode.goals[0], 0), episode.poses[0])


def test_instructions_landmarks_and_routes_are_diverse(unseen_episodes):
    assert len(TEMPLATES) >= 12
    assert len({episode.instruction for episode in unseen_episodes}) > 110
    assert all(len(episode.landmarks) >= 14 for episode in unseen_episodes)
    landmarks = [landmark for episode in unseen_episodes for landmark in episode.landmarks]
    assert len({landmark.colour for landmark in landmarks}) == 6
    assert len({landmark.shape for landmark in landmarks}) == 4
    assert np.ptp([episode.poses[0, 2] for episode in unseen_episodes]) > 15
    assert [len(episode.goals) for episode in unseen_episodes] == [1, 2] * 60


def test_first_frame_shows_off_center_target_and_distractor(unseen_episodes):
    view_angles = []
    look_alike_count = 0
    for episode in unseen_episodes:
        goal_offset = compute_first_goal_offset(episode)
        assert 80 <= np.linalg.norm(goal_offset[:3]) <= 200
        view_angles.append(np.degrees(abs(compute_bearing(goal_offset))))
        landmark_ids = CITY.world(episode.scene).render(episode.poses[:1], episode.camera).landmark_ids
        visible_indices = set(np.unique(landmark_ids[landmark_ids > 0]) - 1)
        assert episode.route[0] in visible_indices and len(visible_indices) > 1
        if "wrong_shape" in episode.decoys:
            target = episode.landmarks[episode.route[0]]
            (look_alike_index,) = resolve_references(episode.decoys["wrong_shape"], episode.landmarks)[0]
            assert look_alike_index in visible_indices
            assert episode.landmarks[look_alike_index].colour == target.colour
            assert episode.landmarks[look_alike_index].shape != target.shape
            look_alike_count += 1
    assert 35 < max(view_angles) <= 40
    assert look_alike_count >= len(unseen_episodes) / 3


def test_instruction_matches_route_and_counterfactual_does_not(unseen_episodes):
    for episode in unseen_episodes:
        assert resolve_references(episode.instruction, episode.landmarks) == [[index] for index in episode.route]
        wrong_indices = resolve_references(episode.decoys["wrong_instruction"], episode.landmarks)
        assert len(wrong_indices) == len(episode.route) and wrong_indices[0] != [episode.route[0]]
        if len(episode.goals) == 2:
            first_bearing, second_bearing = compute_bearing(np.diff([episode.poses[0, :3], *episode.goals], axis=0))
            assert ("left" if wrap_angle(second_bearing - first_bearing) > 0 else "right") in episode.instruction


def test_paths_are_smooth_and_collision_free(unseen_episodes):
    for episode in unseen_episodes:
        assert not CITY.world(episode.scene).collides(episode.poses[:-1, :3], episode.poses[1:, :3]).any()
        assert np.degrees(np.abs(wrap_angle(np.diff(episode.poses[1:, 3])))).max() < 45


def test_hard_routes_climb_start_facing_away_and_require_memory():
    episodes = CITY.sample("hard", 40, seed=0)
    assert all(len(episode.goals) == 3 for episode in episodes)
    assert any(np.ptp(episode.poses[:, 2]) > 10 for episode in episodes)
    assert any(abs(compute_bearing(compute_first_goal_offset(episode))) > 1 for episode in episodes)
    attribute_pairs = [
        [episode.landmarks[index].attributes[:2] for index in episode.route[:2]]
        for episode in episodes
        if "the second" in episode.instruction
    ]
    assert attribute_pairs and all(first == second for first, second in attribute_pairs)


def test_only_seen_split_reuses_training_cities_and_seed_changes_episodes():
    splits_and_seeds = [("train", 0), ("seen", 0), ("seen", 1), ("val", 0), ("unseen", 0), ("unseen", 1), ("hard", 0)]
    samples = [CITY.sample(split, 2, seed) for split, seed in splits_and_seeds]
    cities = [{episode.landmarks for episode in episodes} for episodes in samples]
    assert cities[0] == cities[1] == cities[2]
    assert len(set.union(*cities)) == 5
    assert len({tuple(episode.poses[0]) for episodes in samples for episode in episodes}) == 14


def test_training_episodes_are_generated_once_and_cached_with_all_fields(small_overrides, monkeypatch):
    city = load_recipe("demo", small_overrides).data.build()
    city.read("train")
    monkeypatch.setattr(City, "generate", None)
    for cached, expected in zip(city.read("train"), city.sample("train", 12, seed=0), strict=True):
        for field in ("id", "scene", "instruction", "camera", "landmarks", "route", "decoys"):
            assert getattr(cached, field) == getattr(expected, field)
        np.testing.assert_array_equal(cached.reference_path, expected.poses)
        rendered = city.world(cached.scene).render(cached.frames.poses[-1:], cached.camera)
        last_index = len(cached.frames) - 1
        assert np.abs(np.asarray(cached.frames.images[last_index], float) - rendered.colour[0]).mean() < 3
        np.testing.assert_array_equal(cached.frames.landmark_ids[last_index], rendered.landmark_ids[0])
    assert load_recipe("demo", [*small_overrides, "data.seed=1"]).data.build().cache_directory != city.cache_directory


@pytest.mark.parametrize("mirrored", [False, True])
def test_images_labels_and_instructions_agree_on_left_and_right(small_overrides, make_policy, mirrored):
    policy = make_policy("observation.max_instruction_tokens=200")
    for episode in load_recipe("demo", small_overrides).data.build().read("train"):
        dataset = NavigationDataset([episode], policy.preprocessor, policy.config.waypoints, target_names=[GROUNDING])
        sample = dataset.sample(0, mirrored)
        forward, left, _ = sample.extra_targets[GROUNDING].offsets[0]
        if len(episode.goals) < 3:
            assert sample.extra_targets[GROUNDING].goals[:, int(4 - 4 * left / forward), 0].any()
            assert abs(compute_bearing(sample.waypoints[-1]) - np.arctan2(left, forward)) < 0.25
        image, original_image = dataset.collate([sample, dataset.sample(0)]).observation.images
        np.testing.assert_array_equal(image, original_image.flip(1) if mirrored else original_image)
        instruction = policy.preprocessor.tokenizer.decode(sample.instruction_ids)
        assert instruction.count("left") == episode.instruction.count("right" if mirrored else "left")
