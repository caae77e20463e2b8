from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from flyvla.config.schema import load_recipe
from flyvla.datamodules.dataset import FrameReference, NavigationDataset
from flyvla.datamodules.reasoning import subset
from flyvla.datamodules.reasoning.labels import ReasoningLabel, ReasoningLabeler
from flyvla.datamodules.reasoning.subset import ImageTextScorer, SubsetConfig, select_subset
from flyvla.episode import Frames
from flyvla.errors import UserError


@pytest.fixture(scope="module")
def dataset(freefly_overrides, make_policy):
    recipe = load_recipe("freefly-nano", freefly_overrides)
    labeler = ReasoningLabeler(recipe.waypoints, relabel=2)
    episodes = recipe.data.build().read("train")
    return NavigationDataset(episodes, make_policy().preprocessor, recipe.waypoints, labeler=labeler)


def score_by_x(frame_references):
    return np.array([reference.episode.frames.poses[reference.frame, 0] for reference in frame_references])


def compute_sorted_scores(dataset, is_straight):
    references = map(dataset.get_frame_reference, range(len(dataset)))
    return sorted(score_by_x(frame for frame in references if (frame.label.action == "straight") == is_straight))


def test_subset_has_top_scores_of_both_classes_in_configured_ratio(dataset, monkeypatch):
    monkeypatch.setattr(subset, "ImageTextScorer", lambda *_: score_by_x)
    straight_scores = compute_sorted_scores(dataset, is_straight=True)
    maneuver_scores = compute_sorted_scores(dataset, is_straight=False)

    selected = select_subset(dataset, SubsetConfig(size=30), seed=0, device="cpu")
    assert compute_sorted_scores(selected, is_straight=True) == straight_scores[-12:]
    assert compute_sorted_scores(selected, is_straight=False) == maneuver_scores[-18:]

    largest = select_subset(dataset, SubsetConfig(), seed=0, device="cpu")
    assert len(compute_sorted_scores(largest, is_straight=True)) / len(largest) == pytest.approx(0.4, abs=0.01)
    assert len(compute_sorted_scores(largest, is_straight=False)) >= len(maneuver_scores) - 1


@pytest.mark.download
def test_siglip_scores_matching_text_higher(dataset):
    try:
        snapshot_download(SubsetConfig.model, allow_patterns=["*.json", "*.model", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"SigLIP cannot be downloaded: {error}")
    images = [Image.new("RGB", (64, 32), color) for color in ("red", "blue")]
    frames = Frames(steps=np.arange(2), poses=np.zeros((2, 4)), images=images)
    episode = replace(dataset.get_frame_reference(0).episode, frames=frames)
    frame_references = [
        FrameReference(episode, frame_index, ReasoningLabel("stop", f"a {color} wall"))
        for frame_index in (0, 1)
        for color in ("red", "blue")
    ]
    scores = ImageTextScorer(SubsetConfig.model, "cpu")(frame_references)
    assert scores[0] > scores[1] and scores[3] > scores[2]


def test_non_clip_model_is_rejected(qwen3_vl):
    with pytest.raises(UserError, match="not a CLIP-style model"):
        ImageTextScorer.require_usable(str(qwen3_vl))
