import pytest

from flyvla.config.schema import load_recipe
from flyvla.errors import UserError


@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        *(("demo", f"data.{key}") for key in ("episodes", "cities")),
        *(("demo", f"stages.sft.{key}") for key in ("batch_size", "steps", "epochs")),
        *(("freefly-nano", f"stages.grpo.{key}") for key in ("batch_size", "steps", "epochs")),
        *(("openflyv2-nano-rl", f"stages.rl.{key}") for key in ("batch_size", "tasks", "updates", "held_out.episodes")),
        ("openflyv2-nano", "questions.pairs"),
        ("demo", "waypoints.horizon"),
        ("demo", "stages.sft.held_out.samples"),
        ("freefly-nano", "stages.grpo.held_out.samples"),
    ],
)
def test_size_above_limit_is_rejected(recipe, key):
    with pytest.raises(UserError, match=f"{key.rpartition('.')[2]} is 1,000,000,000.*expected at most"):
        load_recipe(recipe, [f"{key}=1000000000"])
