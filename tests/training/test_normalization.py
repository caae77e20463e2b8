import copy
from dataclasses import replace

import pytest
import torch

from flyvla.config.schema import load_recipe
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.policy.serialization import load_policy
from flyvla.training.builder import build_stages
from flyvla.training.normalization import fit_statistics


def test_cached_statistics_equal_fitted_ones_and_depend_on_data(make_policy, monkeypatch):
    monkeypatch.setattr("flyvla.storage.cache.MIN_COMPUTE_SECONDS", 0)
    initial_policy = make_policy("heads.flow.prior=motion", "heads.dual={}")
    episodes = list(City(CityConfig()).filmed("val", 3, 0))

    def fit_heads(episodes, require_cache_hit=False):
        policy = copy.deepcopy(initial_policy)
        dataset = NavigationDataset(episodes, policy.preprocessor, policy.config.waypoints)
        if require_cache_hit:
            dataset.iter_chunks = None
        fit_statistics(policy, dataset, mirror=False)
        return {name: policy.heads[name].state_dict() for name in ("flow", "dual")}

    states = fit_heads(episodes)
    torch.testing.assert_close(fit_heads(episodes, require_cache_hit=True), states, atol=0, rtol=0)
    climbing_states = fit_heads(
        [replace(episode, poses=episode.poses + episode.poses[:, :1] * (0, 0, 0.2, 0)) for episode in episodes]
    )
    for head_name, state in states.items():
        assert any(not torch.equal(climbing_states[head_name][key], tensor) for key, tensor in state.items())


@pytest.mark.parametrize("refit", [False, True])
def test_start_policy_keeps_action_range_unless_refit_is_set(refit, trained_policy, write_flights, tmp_path):
    overrides = [
        f"data={{source: flights, root: {write_flights(tmp_path, 'abc')}}}",
        f"start={trained_policy}",
        "observation.image_size=[128,64]",
        "heads.grounding=null",
        f"stages.sft={{refit: {refit}, held_out: null}}",
    ]
    _, module = build_stages(load_recipe("demo", overrides)).pop()
    expected = [3, 0, 0] if refit else load_policy(trained_policy).heads["flow"].range.high.tolist()
    assert module.policy.heads["flow"].range.high.tolist() == expected
