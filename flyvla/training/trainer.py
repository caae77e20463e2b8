"""Builds the Lightning Trainer that a recipe's `machine` section describes."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger

from flyvla.cluster import Cluster
from flyvla.config.machine import TrainerConfig
from flyvla.config.registry import instantiate_sections
from flyvla.policy.device import select_device, select_precision
from flyvla.training.module import PolicyModule
from flyvla.training.strategies import AtomicCheckpointIO, create_strategy

IGNORED_WARNINGS = (
    "does not have many workers",  # The data module chooses the worker count.
    "resuming from a checkpoint that ended",  # Its sampler does resume within an epoch.
    "LeafSpec",  # Lightning's own use of a deprecated torch class.
    "returned a view tensor",  # These are views of the KV cache, which is never modified in place.
)


def detect_cluster(machine: TrainerConfig) -> Cluster:
    """Return the processes that a launcher has started, or else those that `machine` requests."""
    device = select_device(machine.accelerator)
    if machine.devices:
        return Cluster.detect(machine.devices)
    if device == "cpu":
        return Cluster.detect(min(machine.cpu_processes, torch.get_num_threads()))
    # A recipe selects FSDP because one GPU is too small for it.
    return Cluster.detect(torch.cuda.device_count() if device == "cuda" and machine.strategy == "fsdp" else 1)


def create_user_extensions(machine: TrainerConfig) -> tuple[list[Logger], list[Callback]]:
    """Return new instances of the loggers and callbacks that `machine` names."""
    loggers = instantiate_sections(machine.loggers, Logger, "machine.loggers")  # type: ignore[type-abstract]
    return loggers, instantiate_sections(machine.callbacks, Callback, "machine.callbacks")


def format_stage_header(module: PolicyModule, machine: TrainerConfig, world_size: int) -> str:
    """Return a line with the size of the stage of `module`, and how `machine` runs it on `world_size` ranks."""
    trained_count = sum(map(torch.numel, module.stage.get_parameters()))
    total_count = sum(map(torch.numel, module.policy.parameters()))
    placement = select_device(machine.accelerator).upper()
    if world_size > 1:
        placement += f" in {world_size} processes"
    if machine.strategy == "fsdp":
        placement += " with FSDP" if world_size > 1 else " without FSDP, which needs more than one process"
    return (
        f"Stage {module.stage_name}: {module.stage.steps:,} steps on the {placement}, "
        f"training {trained_count:,} of {total_count:,} parameters"
    )


def fit_stage(
    module: PolicyModule,
    machine: TrainerConfig,
    cluster: Cluster | None = None,
    checkpoint: Path | None = None,
    **trainer_options: Any,
) -> None:
    """Train `module`, which is from `build_stages`, as `machine` describes, resuming from `checkpoint` if it is set.

    `cluster` must have been launched, and is by default this process. Without `trainer_options`, the Trainer takes
    all of the stage's steps, and neither validates nor writes files.
    """
    cluster = cluster or Cluster()
    device = select_device(machine.accelerator)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    default_options: dict[str, Any] = {
        "max_steps": module.stage.steps,
        "limit_val_batches": 0,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    trainer = Trainer(
        accelerator=device,
        devices=cluster.devices_per_node,
        num_nodes=cluster.node_count,
        strategy=create_strategy(machine.strategy, cluster.world_size),
        plugins=[cluster.environment_class(), AtomicCheckpointIO()],
        precision=select_precision(machine.precision, device),
        max_epochs=1,
        enable_model_summary=False,
        **default_options | trainer_options,
    )
    # With one Lightning epoch for the whole stage, the progress bar and the validation schedule count in steps.
    module.datamodule.steps_per_epoch = module.stage.steps
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*({'|'.join(IGNORED_WARNINGS)})")
        trainer.fit(module, datamodule=module.datamodule, ckpt_path=checkpoint, weights_only=True)
    # Only the cycle collector frees a Trainer, and the next stage needs the optimizer's memory: twice the weights.
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
        optimizer.param_groups.clear()
