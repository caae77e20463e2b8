import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from flyvla.config.schema import load_recipe
from flyvla.loading import open_pilot
from flyvla.policy.cuda_graph_backend import CudaGraphBackend
from flyvla.policy.device import select_device, select_precision
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.runtime.parity import TOLERANCES, ParityInputs, RecordingBackend
from flyvla.stages.sft import SftStage
from flyvla.training.runner import train

pytestmark = pytest.mark.cuda


def read_weights(directory):
    return load_file(directory / "model.safetensors")


def test_gpu_waypoints_are_within_one_centimeter_of_cpu_waypoints(pretrained_trunk, make_policy):
    policy = make_policy(f"trunk.name={pretrained_trunk}", "observation={image_size: [128, 128], history: 1}")
    frame = np.random.default_rng(0).integers(256, size=(90, 160, 3), dtype=np.uint8)

    def predict_waypoints(device):
        pilot = create_torch_pilot(policy.to(device))
        return pilot.step(pilot.start("Fly to the red tower."), frame).waypoints[:, :3]

    np.testing.assert_allclose(predict_waypoints("cuda"), predict_waypoints("cpu"), atol=0.01)


@pytest.mark.parametrize("tuning", ["trunk.lora=null", "trunk.lora.rank=4", "trunk.frozen=true"])
def test_sft_trains_and_resumes_on_gpu(pretrained_trunk, tuning, small_overrides, tmp_path, monkeypatch):
    observation = "observation={image_size: [64, 64], max_instruction_tokens: 250}"
    machine = "machine={accelerator: auto, workers: 2, checkpoint_minutes: 1e-9}"
    recipe = load_recipe("demo", [*small_overrides, f"trunk.name={pretrained_trunk}", tuning, observation, machine])
    compute_losses = SftStage.compute_losses
    calls = []

    def record_call(stage, assignment):
        calls.append((assignment.micro_batch.observation.images.device.type, torch.is_autocast_enabled("cuda")))
        # Each of the 6 steps has 2 micro-batches, so this is the first call of the fourth step.
        if len(calls) == 7:
            raise SystemError
        return compute_losses(stage, assignment)

    monkeypatch.setattr(SftStage, "compute_losses", record_call)
    with pytest.raises(SystemError):
        train(recipe, tmp_path)
    weights = read_weights(train(recipe, tmp_path))
    assert calls == [("cuda", select_precision("auto", select_device()) == "bf16-mixed")] * 13
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert weights["heads.flow.expert.action_out.weight"].any()


def test_flow_rl_trains_on_gpu(rl_overrides, v2_policy, tmp_path):
    overrides = [*rl_overrides, "machine.accelerator=auto", "stages.rl.held_out=null"]
    before = read_weights(v2_policy)
    after = read_weights(train(load_recipe("openflyv2-nano-rl", overrides), tmp_path))
    changed_names = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed_names
    assert all(name.startswith("heads.flow.expert.") and after[name].isfinite().all() for name in changed_names)


def test_flow_rl_validates_and_restores_best_weights_on_gpu(rl_overrides, tmp_path, capsys):
    recipe = load_recipe("openflyv2-nano-rl", [*rl_overrides, "machine.accelerator=auto"])
    weights = read_weights(train(recipe, tmp_path))
    output = capsys.readouterr().err
    assert output.count("Validation at step") == 3 and "keeps its best weights" in output
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize("tuning", ["trunk.lora=null", "trunk.lora.rank=4"])
def test_dual_head_trains_with_sft_and_grpo_on_gpu(pretrained_trunk, tuning, freefly_overrides, tmp_path):
    overrides = [
        f"trunk.name={pretrained_trunk}",
        "observation={image_size: [64, 64], max_instruction_tokens: 250, max_answer_tokens: 150}",
        "machine={accelerator: auto, workers: 2, activation_checkpointing: true}",
        "stages={glance: null, sft: {steps: 3}, grpo: {waypoint_weight: 0}}",
        "stages.grpo.rewards.varied={function: 'trl.rewards:get_soft_overlong_punishment', max_completion_len: 160, "
        "soft_punish_cache: 160}",
    ]
    policy_directory = train(load_recipe("freefly-nano", [*freefly_overrides, *overrides, tuning]), tmp_path)
    before = read_weights(tmp_path / "stages" / "sft")
    after = read_weights(policy_directory)
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert any(not torch.equal(before[name], after[name]) for name in before)
    pilot = open_pilot(policy_directory)
    assert pilot.step(pilot.start("Fly on."), np.zeros((9, 16, 3), np.uint8)).reply


def test_cuda_graph_backend_is_within_bf16_tolerance(pretrained_trunk, make_policy):
    policy = make_policy(
        f"trunk.name={pretrained_trunk}", "observation={image_size: [128, 128], memory: events}"
    ).cuda()
    frames = np.random.default_rng(0).integers(256, size=(6, 128, 128, 3), dtype=np.uint8)
    inputs = ParityInputs("Fly to the red tower.", frames, np.arange(6)[:, None] * np.array([30.0, 0, 0, 0.1]))
    expected = RecordingBackend(create_torch_pilot(policy), inputs).chunks
    actual = RecordingBackend(create_torch_pilot(policy, backend=CudaGraphBackend), inputs).chunks
    np.testing.assert_allclose(actual, expected, atol=TOLERANCES["bf16"].metres)
