import json
from collections import Counter

import pytest

from flyvla.config.schema import load_data_recipe, load_evaluation_config, load_recipe
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.errors import UserError
from flyvla.training.runner import train


@pytest.fixture
def mixture_override(write_flights, tmp_path):
    city = f"{{source: city, episodes: 6, cities: 1, cache: {tmp_path}}}"
    logs = f"{{source: flights, root: {write_flights(tmp_path / 'flights', 'abcd')}}}"
    return f"data={{source: mix, sources: {{city: {city}, logs: {logs}}}, weights: {{city: 1, logs: 3}}}}"


def test_epoch_follows_source_weights_and_contains_every_frame(mixture_override, make_policy):
    policy = make_policy()
    episodes = load_data_recipe("demo", [mixture_override]).data.build().read("train")
    dataset = NavigationDataset(episodes, policy.preprocessor, policy.config.waypoints)
    frame_counts = Counter(
        (reference.episode.id, reference.frame) for reference in map(dataset.get_frame_reference, range(len(dataset)))
    )
    assert len(frame_counts) == sum(len(episode.frames) for episode in episodes)
    log_counts = [count for (name, _), count in frame_counts.items() if name.startswith("logs/")]
    assert sum(log_counts) / len(dataset) == pytest.approx(0.75, abs=0.005) and max(log_counts) - min(log_counts) <= 1


def test_mixture_trains_and_evaluates_sources_in_closed_and_open_loop(mixture_override, run_cli, tmp_path):
    settings = ["heads.grounding=null", "stages.sft={steps: 2, batch_size: 4}", "eval.splits=[city/val,logs/unseen]"]
    policy = train(load_recipe("demo", [mixture_override, *settings]), tmp_path / "run")
    run_cli("eval", policy, "--quick", "eval.episodes=1", "--out", tmp_path / "eval")
    metrics = json.loads((tmp_path / "eval/metrics.json").read_text())
    assert "sr" in metrics["city/val"] and "ade" in metrics["logs/unseen"]


@pytest.mark.parametrize(
    ("world", "message"),
    [("{type: 'os:system'}", "not part of flyvla"), ("{type: airsim, host: sim.example}", "names a simulator")],
)
def test_stored_recipe_rejects_code_and_hosts_in_nested_sections(tmp_path, world, message):
    inner = f"{{source: openfly, root: ., worlds: {{a: {world}}}}}"
    (tmp_path / "recipe.yaml").write_text(
        f"eval: {{}}\ndata: {{source: mix, sources: {{a: {inner}}}, weights: {{a: 1}}}}"
    )
    with pytest.raises(UserError, match=message):
        load_evaluation_config(tmp_path / "recipe.yaml", [], trust_code=False)
