import pytest
import torch

from flyvla.config.schema import load_recipe
from flyvla.datamodules.generation.city import City
from flyvla.errors import UserError
from flyvla.policy.serialization import load_policy
from flyvla.training.builder import build_stages


def test_second_stage_adds_memory_and_prior_to_policy_of_first_stage(v2_policy):
    first = load_policy(v2_policy.parent / "stages" / "history")
    second = load_policy(v2_policy)
    assert first.memory is None and first.heads["flow"].prior is None and first.config.observation.past_frames
    assert second.memory and len(second.heads["flow"].prototypes()) == 4 and not second.config.observation.past_frames
    assert (first.trained_steps, second.trained_steps) == (4, 8)


def test_start_policy_keeps_weights_and_statistics_and_only_new_modules_are_fitted(v2_policy, v2_overrides):
    start = v2_policy.parent / "stages" / "history"
    overrides = [*v2_overrides, f"start={start}", "data.episodes=2"]
    _, module = build_stages(load_recipe("openflyv2-nano", [*overrides, "stages.history=null"])).pop()
    start_state = load_policy(start).state_dict()
    state = module.policy.state_dict()
    torch.testing.assert_close({key: state[key] for key in start_state}, start_state, rtol=0, atol=0)
    assert state["heads.flow.prior.typical_length"] > 10

    for override, message in {
        "heads.flow.width=32": "Keep its size",
        "trunk.nano.depth=1": "trained with trunk",
    }.items():
        with pytest.raises(UserError, match=message):
            build_stages(load_recipe("openflyv2-nano", [*overrides, override]))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("questions=null", "needs a `questions` section"),
        ("heads.language=null", "No head learns from"),
        ("stages.memory.prior=moton", 'Did you mean "motion"'),
        ("stages.memory.memory=event", 'Did you mean "events"'),
        ("heads.flow.max_committed=12", "expected 0 to 11"),
        ("observation.max_answer_tokens=2", "higher observation.max_answer_tokens"),
        ("questions={source: files, splits: {val: a.json}}", "no file for train"),
        ("questions={source: files, splits: {test: a.json}}", 'split in questions.splits: "test"'),
        ("start=nowhere", "nowhere does not exist"),
    ],
)
def test_invalid_setting_is_reported_before_data_generation(override, message, monkeypatch):
    monkeypatch.setattr(City, "read", None)
    with pytest.raises(UserError, match=message):
        build_stages(load_recipe("openflyv2-nano", [override]))
