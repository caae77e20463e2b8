"""A stage inherits the modules and statistics of the previous stage or policy."""

import numpy as np
import pytest
import torch

from flyvla.config.schema import load_recipe
from flyvla.errors import UserError
from flyvla.policy.serialization import load_policy
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.training.builder import build_stages
from flyvla.training.runner import train


def test_later_stages_keep_the_memory_and_prior_that_a_stage_added(small_overrides, freefly_overrides):
    modules = build_stages(load_recipe("freefly-nano", [*freefly_overrides, "stages.sft.memory=events"])).modules
    assert [bool(module.policy.memory) for module in modules.values()] == [False, True, True]

    stages = ["stages.sft={memory: events, prior: motion}", "stages.more={objective: sft, held_out: null}"]
    stages.append("stages.plain={objective: sft, memory: frames, prior: gaussian, held_out: null}")
    policies = [
        module.policy for module in build_stages(load_recipe("demo", [*small_overrides, *stages])).modules.values()
    ]
    enabled_modules = [(bool(policy.memory), bool(policy.heads["flow"].prior)) for policy in policies]
    assert enabled_modules == [(True, True), (True, True), (False, False)]


def test_grpo_requires_trained_policy(freefly_overrides):
    with pytest.raises(UserError, match="needs a trained policy"):
        build_stages(load_recipe("freefly-nano", [*freefly_overrides, "stages.glance=null", "stages.sft=null"]))


@pytest.mark.parametrize("head", ["flow", "waypoint"])
def test_fine_tuning_widens_the_action_range_and_keeps_the_predictions(head, write_flights, tmp_path):
    def create_recipe(name, climb, *overrides):
        root = write_flights(tmp_path / name, ["oak"], row_count=16)
        rows = "".join(f"{row * (9 - climb**2) ** 0.5},0,{30 + row * climb},0\n" for row in range(16))
        (root / "oak" / "poses.csv").write_text("x,y,z,yaw\n" + rows)
        data = f"data={{source: flights, root: {root}, held_out: {{val: null, unseen: null}}}}"
        heads = ["heads.grounding=null", *(["heads={flow: null, waypoint: {}}"] if head == "waypoint" else [])]
        settings = ["stages.sft={steps: 3, batch_size: 4, held_out: null}", "eval.splits=[train]"]
        machine = "machine={accelerator: cpu, cpu_processes: 1}"
        return load_recipe("demo", [data, *heads, *settings, machine, *overrides])

    def predict_waypoints(policy):
        pilot = create_torch_pilot(policy.eval())
        return pilot.step(pilot.start("Fly to the oak."), np.zeros((32, 64, 3), np.uint8)).waypoints

    start = train(create_recipe("level", 0.0), tmp_path / "run")
    policy = build_stages(create_recipe("steep", 2.96, f"start={start}")).pop()[1].policy
    np.testing.assert_allclose(predict_waypoints(policy), predict_waypoints(load_policy(start)), atol=1e-4)

    # Any climb that the network outputs is now clamped to the range of the new data.
    output_layer = policy.heads[head].expert.action_out if head == "flow" else policy.heads[head].readout[-1]
    with torch.no_grad():
        output_layer.bias[2] = 1000
    assert predict_waypoints(policy)[0, 2] == pytest.approx(2.96, abs=0.01)
