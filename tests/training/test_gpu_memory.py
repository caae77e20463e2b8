from types import SimpleNamespace

import pytest
import torch
from lightning import Callback

from flyvla.config.schema import load_recipe
from flyvla.errors import UserError
from flyvla.training.builder import build_stages
from flyvla.training.dry_run import estimate_stages
from flyvla.training.gpu_memory import count_minimum_bytes, require_gpu_memory
from flyvla.training.runner import train
from flyvla.training.trainer import detect_cluster, fit_stage


@pytest.fixture
def mock_gpus(monkeypatch):
    def patch_cuda(gpu_count, total_memory=0):
        for module in ("trainer", "gpu_memory"):
            monkeypatch.setattr(f"flyvla.training.{module}.select_device", lambda _: "cuda")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=total_memory))

    return patch_cuda


@pytest.mark.parametrize(
    ("overrides", "expected"), [([], 8), (["machine.devices=2"], 2), (["machine.strategy=ddp"], 1)]
)
def test_freefly_uses_every_visible_gpu_by_default(overrides, expected, mock_gpus):
    mock_gpus(8)
    assert detect_cluster(load_recipe("freefly", ["data.root=.", *overrides]).machine).world_size == expected


def test_reranker_that_exceeds_gpu_memory_is_rejected_before_sft(freefly_overrides, qwen3_vl, mock_gpus, tmp_path):
    modules = build_stages(load_recipe("freefly-nano", freefly_overrides)).modules
    mock_gpus(1, total_memory=max(count_minimum_bytes(module, shard_count=1) for module in modules.values()))
    reranker = f"stages.grpo.rewards.grounding={{reranker: {qwen3_vl}, image_size: 64}}"
    recipe = load_recipe("freefly-nano", [*freefly_overrides, reranker, "stages.grpo.optimiser.name=adamw"])
    for start_run in (lambda: train(recipe, tmp_path / "run"), lambda: next(estimate_stages(recipe))):
        with pytest.raises(UserError, match=r"stages\.grpo needs at least .* on 1 GPU"):
            start_run()
    assert not (tmp_path / "run" / "checkpoints").exists()

    modules = build_stages(recipe).modules
    with pytest.raises(UserError, match="strategy=ddp on 8 GPU"):
        require_gpu_memory(modules, recipe.machine, world_size=8)
    recipe.machine.strategy = "fsdp"
    require_gpu_memory(modules, recipe.machine, world_size=8)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_lower_bound_does_not_exceed_tensor_bytes_of_real_step(optimizer, small_overrides):
    class ByteCounter(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            weights = list(module.policy.parameters())
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            moments = [value for state in optimizer.state.values() for value in state.values()]
            self.byte_count = sum(tensor.nbytes for tensor in [*weights, *gradients, *moments])

    recipe = load_recipe("demo", [*small_overrides, "stages.sft.steps=2", f"stages.sft.optimiser.name={optimizer}"])
    _, module = build_stages(recipe).pop()
    lower_bound = count_minimum_bytes(module, shard_count=1)
    counter = ByteCounter()
    fit_stage(module, recipe.machine, callbacks=[counter])
    assert 0.5 * counter.byte_count < lower_bound <= counter.byte_count
