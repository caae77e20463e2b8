import pytest
import torch

from flyvla.errors import UserError
from flyvla.heads.grounding import GroundingHead
from flyvla.policy.observation import Observation, convert_prompt_to_tensors


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
@torch.no_grad()
def test_head_does_not_attend_to_the_queries_of_another_head(family, request, make_policy):
    trunk = f"trunk.name={request.getfixturevalue(family)}"
    policy = make_policy(trunk, "heads={second: {type: flow, width: 16}}")
    instruction_ids = [policy.preprocessor.tokenize_instruction(text) for text in ("stop", "fly to the tower")]
    observation = Observation(
        prompt=convert_prompt_to_tensors(policy.preprocessor.build_prompt(instruction_ids)),
        images=torch.randint(256, (2, 64, 128, 3), dtype=torch.uint8),
        frames=torch.arange(2)[:, None],
        state=torch.zeros(2, 5),
    )
    contexts = policy(observation)
    del policy.heads["flow"]
    expected = policy(observation)["second"]
    mask = expected.mask
    torch.testing.assert_close(contexts["second"].hidden[mask], expected.hidden[mask], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(contexts["flow"].queries, expected.queries, atol=0.01)


@pytest.mark.parametrize("attribute", ["target_names", "metric_names", "output_names"])
def test_string_in_place_of_a_tuple_of_names_is_rejected(make_policy, monkeypatch, attribute):
    monkeypatch.setattr(GroundingHead, attribute, "depth")
    with pytest.raises(UserError, match=f"heads.grounding: {attribute} is 'depth', expected a tuple"):
        make_policy()
