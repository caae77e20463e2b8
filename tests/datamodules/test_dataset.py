import numpy as np
import pytest
from PIL import Image

from flyvla.config.schema import load_recipe
from flyvla.datamodules import dataset as module
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.episode import Episode, Frames
from flyvla.runtime.history import ObservationHistory
from flyvla.training.builder import build_stages


@pytest.mark.parametrize(("cache_bytes", "decode_count"), [(module.MAX_IMAGE_CACHE_BYTES, 1), (1000, 3)])
def test_image_is_decoded_once_if_all_images_fit_in_the_cache(
    make_policy, small_overrides, monkeypatch, cache_bytes, decode_count
):
    recipe = load_recipe("demo", small_overrides)
    episodes = recipe.data.build().read("train")
    preprocessor = make_policy().preprocessor
    expected = preprocessor.resize_image(episodes[0].load_image(2))
    decode_calls = []
    load_image = Episode.load_image
    monkeypatch.setattr(module, "MAX_IMAGE_CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(Episode, "load_image", lambda *arguments: decode_calls.append(1) or load_image(*arguments))
    dataset = NavigationDataset(episodes, preprocessor, recipe.waypoints)
    for mirrored in (True, False, True):
        (image,) = dataset.build_batch([(2, mirrored)]).observation.images
        assert np.array_equal(image, expected[:, ::-1] if mirrored else expected)
        image.zero_()
    assert len(decode_calls) == decode_count


@pytest.mark.parametrize("max_cached_targets", [module.MAX_CACHED_TARGETS, 0])
def test_epoch_cost_is_linear_in_episode_length(make_policy, monkeypatch, max_cached_targets):
    policy = make_policy("observation.history=2")
    visited_counts = []
    observe = ObservationHistory.observe
    compute_plans = module.expert_plans
    monkeypatch.setattr(module, "MAX_CACHED_TARGETS", max_cached_targets)
    monkeypatch.setattr(
        ObservationHistory, "observe", lambda *arguments: visited_counts.append(1) or observe(*arguments)
    )
    monkeypatch.setattr(
        module,
        "expert_plans",
        lambda episode, *rest: visited_counts.append(len(episode.poses)) or compute_plans(episode, *rest),
    )

    def count_visited_poses(row_count):
        poses = np.arange(row_count)[:, None] * np.array([3.0, 0, 0, 0])
        episode = Episode(
            id="a",
            scene="site",
            instruction="Fly.",
            camera=None,
            poses=poses,
            goals=poses[-1:, :3],
            arrivals=np.array([row_count - 1]),
            frames=Frames(np.arange(row_count), poses, []),
        )
        dataset = NavigationDataset([episode], policy.preprocessor, policy.config.waypoints)
        visited_counts.clear()
        for index in range(row_count):
            dataset.sample(index)
        return sum(visited_counts)

    assert count_visited_poses(1000) <= 12 * count_visited_poses(100)


def test_overlong_instruction_of_a_public_dataset_is_counted_and_skipped(write_openfly, tmp_path, capsys):
    Image.new("RGB", (16, 9)).save(tmp_path / "frame.png")
    record = {"action": [1, 0], "index_list": ["0", "1"], "pos": [[0, 0, 9], [3, 0, 9]], "yaw": [0, 0]}
    instructions = {"env/short": "Go.", "env/long": "Go on. " * 200}
    records = [record | {"image_path": name, "gpt_instruction": text} for name, text in instructions.items()]
    root = write_openfly(tmp_path / "OpenFly", records, [(tmp_path / "frame.png").read_bytes()], "parquet")
    recipe = load_recipe("demo", [f"data={{source: openfly, root: {root}}}", "heads.grounding=null"])
    episodes = build_stages(recipe).pop()[1].stage.datasets.navigation.episodes
    assert [episode.id for episode in episodes] == ["env/short"]
    assert "Left out 1 of 2 training episodes" in capsys.readouterr().err
