"""Callbacks and a reward that observe the processes of `test_distributed`."""

import json
import os
import signal
from pathlib import Path

import torch
from lightning import Callback
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import DTensor

from flyvla.errors import require


def compute_local_fraction(tensors):
    tensors = list(tensors)
    local_count = sum((tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel() for tensor in tensors)
    return local_count / sum(tensor.numel() for tensor in tensors)


class MemoryProbe(Callback):
    """Writes the fraction of each tensor type that this rank holds at an optimizer step."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        parameters = list(module.parameters())
        fractions = {
            "parameters": compute_local_fraction(parameters),
            "gradients": compute_local_fraction(tensor.grad for tensor in parameters if tensor.grad is not None),
            "optimizer": compute_local_fraction(
                tensor for state in optimizer.state.values() for tensor in state.values()
            ),
        }
        (self.directory / f"{module.stage_name}-{trainer.global_rank}.json").write_text(json.dumps(fractions))


class ReductionCounter(Callback):
    """Counts the backward passes, and those in which DDP reduces gradients."""

    backward_count = 0
    reduction_count = 0

    def on_train_start(self, trainer, module):
        def count_reduction(group, bucket):
            self.reduction_count += bucket.is_last()
            return allreduce_hook(group, bucket)

        if isinstance(trainer.model, torch.nn.parallel.DistributedDataParallel):
            trainer.model.register_comm_hook(None, count_reduction)

    def on_after_backward(self, trainer, module):
        self.backward_count += 1


class Interruption(Callback):
    """Sends a signal to `rank`, or raises an error there, during one step of one stage."""

    def __init__(self, stage, step, signal_name=None, rank=0):
        self.position = (stage, step, rank)
        self.signal_name = signal_name

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if (module.stage_name, trainer.global_step, trainer.global_rank) == self.position:
            require(self.signal_name, "An image is corrupt.")
            signal.raise_signal(signal.Signals[self.signal_name])


def record_task(rollout, file):
    with Path(file).open("a") as log:
        print(os.getpid(), rollout.task.episode.id, rollout.task.start, file=log)
    return 0.0
