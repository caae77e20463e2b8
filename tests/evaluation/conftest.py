import json
from pathlib import Path

import pytest

from flyvla.datamodules.generation.city import City, CityConfig


@pytest.fixture(scope="session")
def stored_policy():
    return Path(__file__).parents[1] / "stored" / "v1" / "policy"


@pytest.fixture(scope="session")
def default_city():
    return City(CityConfig())


@pytest.fixture(scope="session")
def sample_city(default_city):
    """Return a function that samples city episodes, and returns them with their worlds."""

    def sample_episodes(split, episode_count):
        episodes = default_city.sample(split, episode_count, seed=3)
        return episodes, {episode.scene: default_city.world(episode.scene) for episode in episodes}

    return sample_episodes


@pytest.fixture
def run_eval(run_cli, stored_policy, tmp_path):
    """Evaluate the stored policy into `tmp_path/out`. Return the metrics and the output, or the error message."""

    def run_command(*overrides, status=0):
        output = run_cli(
            "eval",
            stored_policy,
            "eval={controls: false, questions: 0}",
            *overrides,
            "--out",
            tmp_path / "out",
            status=status,
        )
        if status:
            return output
        return json.loads((tmp_path / "out/metrics.json").read_text()), " ".join(output.split())

    return run_command
