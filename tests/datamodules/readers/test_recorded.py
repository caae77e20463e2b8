"""Custom sources that define only the members that docs/data.md names."""

import numpy as np
import pytest
from PIL import Image

from flyvla.config.schema import load_data_recipe
from flyvla.datamodules.readers.recorded import Recorded, RecordedConfig
from flyvla.datamodules.source import Source
from flyvla.episode import Camera, Episode, Frames


def create_episode(episode_id):
    poses = np.array([[0.0, 0, 9, 0], [3, 0, 9, 0]])
    return Episode(
        id=episode_id,
        scene="site",
        instruction="Fly forward.",
        camera=Camera(fov=1.5, pitch=0.0, width=64, height=32),
        poses=poses,
        goals=poses[-1:, :3],
        arrivals=np.array([1]),
        frames=Frames(np.arange(2), poses, [Image.new("RGB", (64, 32))] * 2),
    )


class CustomReader(Recorded):
    Config = RecordedConfig
    splits = ("train",)

    def find(self, split):
        yield from map(create_episode, "abc")


class CustomSource(Source):
    Config = RecordedConfig

    def __init__(self, config):
        self.config = config

    def read(self, split):
        return [create_episode(episode_id) for episode_id in "abc" if episode_id not in self.config.exclude]


@pytest.mark.parametrize("class_name", ["CustomReader", "CustomSource"])
def test_custom_source_is_loaded_by_import_path(class_name):
    section = {"source": f"{__name__}:{class_name}", "root": ".", "exclude": ["b"]}
    source = load_data_recipe({"data": section}, []).data.build()
    for episodes in (source.read("train"), source.filmed("train", 5, seed=0), source.scan_split("train").episodes):
        assert [episode.id for episode in episodes] == ["a", "c"]
    assert source.get_instructions() == ["Fly forward."] * 2
    assert source.get_worlds(source.sample("train", 5, seed=0)) == {}
