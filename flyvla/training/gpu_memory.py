"""A lower bound on the GPU memory of each stage, checked before the first stage trains."""

from collections.abc import Mapping

import torch

from flyvla.config.machine import TrainerConfig
from flyvla.errors import require
from flyvla.policy.device import select_device
from flyvla.training.module import PolicyModule

FLOAT_BYTES = 4  # weights, gradients and optimizer state are fp32 at every `machine.precision`
GIB = 2**30
MOMENT_COUNTS = {"adamw": 2, "muon": 1}  # per parameter, at least


def count_optimizer_bytes(parameter_count: int, optimizer_name: str) -> int:
    """Return the size of the unsharded state of `optimizer_name` for `parameter_count` parameters."""
    return MOMENT_COUNTS[optimizer_name] * FLOAT_BYTES * parameter_count


def count_minimum_bytes(module: PolicyModule, shard_count: int) -> int:
    """Return the bytes that each of `shard_count` GPUs holds during the stage of `module`, without activations."""
    stage = module.stage
    trunk = module.policy.trunk
    trained = set(stage.get_parameters())
    # A head or an untied output layer may be unused, and then has no gradient.
    output_only = set(trunk.model.lm_head.parameters()) - set(trunk.decoder.parameters())
    gradient_bytes = sum(parameter.nbytes for parameter in (trained & set(trunk.parameters())) - output_only)
    weight_bytes = sum(parameter.nbytes for parameter in module.policy.parameters())
    optimizer_bytes = count_optimizer_bytes(sum(map(torch.numel, trained)), stage.optimizer_config.name)
    transient_bytes = gradient_bytes // shard_count
    if shard_count > 1 and (stage.samples_from_policy or module.datamodule.validation):
        transient_bytes = max(transient_bytes, weight_bytes)
    return (weight_bytes + optimizer_bytes) // shard_count + transient_bytes + stage.count_auxiliary_bytes("cuda")


def require_gpu_memory(modules: Mapping[str, PolicyModule], machine: TrainerConfig, world_size: int) -> None:
    """Raise a UserError if one of `modules` cannot fit on each of `world_size` GPUs with the strategy of `machine`."""
    if select_device(machine.accelerator) != "cuda":
        return
    total_bytes = torch.cuda.get_device_properties().total_memory
    shard_count = world_size if machine.strategy == "fsdp" else 1
    for name, module in modules.items():
        minimum_bytes = count_minimum_bytes(module, shard_count)
        require(
            minimum_bytes <= total_bytes,
            f"stages.{name} needs at least {minimum_bytes / GIB:.1f} GiB per GPU before activations, with "
            f"machine.strategy={machine.strategy} on {world_size} GPU(s). This GPU has {total_bytes / GIB:.1f} GiB. "
            "Use machine.strategy=fsdp on more GPUs, or train adapters with trunk.lora={}.",
        )
