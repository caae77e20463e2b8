"""A user's head that writes a completion works wherever the dual head does. It shares no code or key with it."""

import csv

import numpy as np
import pytest
import torch

from flyvla.config.schema import load_recipe
from flyvla.errors import UserError
from flyvla.export.bundle import export_bundle
from flyvla.loading import open_pilot
from flyvla.policy.serialization import load_policy
from flyvla.replies import TAGS
from flyvla.training.runner import train

HEAD_MODULE = """
from dataclasses import dataclass

import torch
from torch import nn

from flyvla.actions import MOVES
from flyvla.head import Chunk, Head
from flyvla.heads.language import compute_token_losses
from flyvla.runtime.reasoning import ReasoningSpec

@dataclass
class TalkerConfig:
    explains: bool = True

class TalkerHead(Head):
    Config = TalkerConfig
    noise_shape = (0,)

    def __init__(self, config, shape):
        super().__init__()
        self.explains = config.explains
        self.queries = nn.Parameter(0.02 * torch.randn(shape.horizon, shape.width))
        self.readout = nn.Linear(shape.width, 5)

    @property
    def reasoning(self):
        return ReasoningSpec(self.explains, 1, [list(move) for move in MOVES.values()])

    def losses(self, context, targets):
        text_loss = compute_token_losses(context, context.completion_hidden, targets.completion_ids).sum()
        return {"text": text_loss, **self.query_losses(context, targets)}

    def query_losses(self, context, targets):
        errors = self.predict(context, None).waypoints - targets.chunk.waypoints
        return {"path": errors.abs().mean((1, 2)).sum()}

    def predict(self, context, noise):
        output = self.readout(context.queries).float()
        return Chunk(output[..., :4], output[..., 4].sigmoid())

class QuerylessHead(TalkerHead):
    def __init__(self, config, shape):
        super().__init__(config, shape)
        self.queries = None
"""
HEADS = 'heads={dual: null, talker: {type: "talker_head:TalkerHead"}}'


@pytest.fixture(autouse=True)
def install_head_module(tmp_path, monkeypatch):
    (tmp_path / "talker_head.py").write_text(HEAD_MODULE)
    monkeypatch.syspath_prepend(tmp_path)


def test_recipe_reads_the_reasoning_spec_without_consuming_random_numbers():
    recipe = load_recipe("freefly-nano", [HEADS])
    generator_state = torch.get_rng_state()
    assert (recipe.reasoning_head_name, recipe.reasoning.thinking, recipe.reasoning.relabel) == ("talker", True, 1)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert load_recipe("demo").reasoning is None


def test_missing_rationales_error_suggests_no_setting_that_the_head_lacks(run_cli, tmp_path):
    message = run_cli("train", "freefly", "data.root=nowhere", HEADS, "--out", tmp_path / "run", status=2)
    assert "heads.talker learns rationales" in message and "thinking" not in message


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        ("heads.talker.type=talker_head:QuerylessHead", "Set its `queries`"),
        ("heads={dual: {}, talker: {type: 'talker_head:TalkerHead'}}", "dual and talker each write a completion"),
    ],
)
def test_inconsistent_reasoning_heads_are_rejected(make_policy, heads, message):
    with pytest.raises(UserError, match=message):
        make_policy(heads)


def test_custom_reasoning_head_runs_in_sft_grpo_pilot_and_bundle(freefly_overrides, tmp_path):
    recipe = load_recipe("freefly-nano", [*freefly_overrides, HEADS])
    policy_directory = train(recipe, tmp_path / "run")
    with (tmp_path / "run/logs/grpo/version_0/metrics.csv").open() as file:
        assert "talker/path" in csv.DictReader(file).fieldnames
    tokenizer = load_policy(policy_directory, trust_code=True).preprocessor.tokenizer
    assert all(tokenizer.token_to_id(tag) is not None for tag in TAGS)

    export_bundle(policy_directory, tmp_path / "bundle", trust_code=True)
    episode = recipe.data.build().read("train")[0]
    for mode in ("waypoint", "language"):
        pilots = [open_pilot(path, mode, trust_code=True) for path in (policy_directory, tmp_path / "bundle")]
        torch_plan, bundle_plan = (
            pilot.step(pilot.start(episode.instruction), episode.load_image(0)) for pilot in pilots
        )
        assert torch_plan.reply.action and torch_plan.reply.text == bundle_plan.reply.text
        np.testing.assert_allclose(torch_plan.waypoints, bundle_plan.waypoints, atol=1e-3)
