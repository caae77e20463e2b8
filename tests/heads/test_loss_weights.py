import pytest
import torch

from flyvla.config.schema import load_recipe
from flyvla.errors import UserError
from flyvla.training.builder import build_stages

HEADS = """
from dataclasses import dataclass
from flyvla.head import Head

@dataclass
class Empty:
    pass

@dataclass
class Weighted:
    weight: float = 1.0

class PlainHead(Head):
    Config = Empty

    def __init__(self, config, shape):
        super().__init__()

    def losses(self, context, targets):
        return {"size": context.image.square().mean((1, 2)).sum()}

class WeightedHead(PlainHead):
    Config = Weighted
"""


@pytest.mark.parametrize("head", ["PlainHead", "WeightedHead"])
def test_weight_scales_the_losses_of_every_head_once(head, small_overrides, tmp_path, monkeypatch):
    (tmp_path / "weighted_heads.py").write_text(HEADS)
    monkeypatch.syspath_prepend(tmp_path)

    def compute_losses(weight):
        weights = [f"heads.{name}.weight={weight}" for name in ("custom", "flow", "grounding")]
        recipe = load_recipe("demo", [*small_overrides, f"heads.custom.type=weighted_heads:{head}", *weights])
        stage = build_stages(recipe).pop()[1].stage
        torch.manual_seed(0)
        assignment = stage.prepare_step(stage.load_batch(0))[0]
        return {name: loss.item() for name, loss in stage.compute_losses(assignment).items()}

    unweighted = compute_losses(1)
    assert unweighted["custom/size"] > 0
    for weight in (0, 3):
        assert compute_losses(weight) == pytest.approx({name: weight * loss for name, loss in unweighted.items()})


def test_negative_weight_is_rejected():
    with pytest.raises(UserError, match=r"heads.flow: weight is -1"):
        load_recipe("demo", ["heads.flow.weight=-1"])
