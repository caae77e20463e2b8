import json

import pytest

from flyvla.datamodules.generation.city import City, CityConfig


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_episodes_without_trajectory_are_counted_as_missing(run_cli, write_flights, tmp_path):
    root = write_flights(tmp_path / "flights", "abcdefgh", row_count=12)
    poses = [[0, 0, 30, 0], [33, 0, 30, 0]]
    records = [{"id": name, "poses": poses, "stopped": name != "c"} for name in "abc"]
    scores = json.loads(run_cli("score", root, write_lines(tmp_path / "custom.jsonl", records)))
    assert (scores["episodes"], scores["missing"], scores["sr"]) == (3, 5, 66.67)


@pytest.mark.parametrize(
    "overrides", [["eval.episodes=2"], ["eval={episodes: 3, seed: 7, splits: [val, hard], protocol: freefly}"]]
)
def test_score_reproduces_eval_metrics(run_cli, run_eval, limit_rollout_steps, tmp_path, overrides):
    metrics, _ = run_eval(*overrides)
    scores = json.loads(run_cli("score", "demo", tmp_path / "out/flights.jsonl"))
    assert list(scores["by_split"]) == list(metrics)
    for split, expected in metrics.items():
        assert scores["protocol"] == expected["protocol"]
        for key in ("episodes", "sr", "osr", "spl", "ne", "outcomes"):
            assert scores["by_split"][split][key] == expected[key]


def test_protocol_precedence_is_option_then_override_then_file(run_cli, tmp_path):
    episodes = City(CityConfig()).sample("unseen", 3, seed=2)[1:]
    records = [
        {"id": episode.id, "poses": episode.reference_path.tolist(), "stopped": False, "protocol": "freefly"}
        for episode in episodes
    ]
    path = write_lines(tmp_path / "flights.jsonl", records)

    def run_score(*arguments):
        return json.loads(run_cli("score", "demo", path, "eval.episodes=5", *arguments))

    assert (run_score()["sr"], run_score()["missing"]) == (100, 3)
    assert run_score("eval.protocol=openflyv2")["sr"] == 0
    assert run_score("eval.protocol=openflyv2", "--protocol", "freefly")["sr"] == 100


def test_episode_index_above_maximum_is_rejected_before_generation(run_cli, tmp_path):
    path = write_lines(tmp_path / "f.jsonl", [{"id": "unseen-0-1000000000", "poses": [[0] * 4], "stopped": True}])
    assert "expected under 1,000,000" in run_cli("score", "demo", path, status=2)
