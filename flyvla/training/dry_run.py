"""Makes every check of a real run, and times a few steps of each stage. No run directory is written."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from flyvla.config.schema import Recipe
from flyvla.policy.device import select_device
from flyvla.training.builder import build_stages
from flyvla.training.gpu_memory import require_gpu_memory
from flyvla.training.trainer import create_user_extensions, detect_cluster, fit_stage, format_stage_header

# Measured after one warm-up round. The duration of a single short step varies too much.
MIN_TIMED_SECONDS = 2.0


@dataclass(frozen=True)
class StageEstimate:
    """The size and the estimated duration of one stage."""

    header: str
    data_summary: str
    steps: int
    step_seconds: float
    gpu_bytes: int  # this process's peak allocation; 0 without CUDA

    @property
    def seconds(self) -> float:
        return self.steps * self.step_seconds

    def __str__(self) -> str:
        memory = f" {self.gpu_bytes / 2**30:.1f} GiB of GPU memory." if self.gpu_bytes else ""
        timing = f"{self.step_seconds:.3g} s per step, so about {format_duration(self.seconds)}."
        return f"{self.header}.\n  {self.data_summary}\n  {timing}{memory}"


class StepTimer(Callback):
    """Records when each round of `steps_per_round` steps ends, and stops training after `MIN_TIMED_SECONDS`."""

    def __init__(self, steps_per_round: int) -> None:
        self.steps_per_round = steps_per_round
        self.timestamps: list[float] = []

    def on_train_start(self, *_: Any) -> None:
        """Record the start of the first round."""
        self.timestamps.append(time.perf_counter())

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Record the end of a round, and stop `trainer` if enough time has been measured."""
        if trainer.global_step % self.steps_per_round == 0:
            if pl_module.device.type == "cuda":
                torch.cuda.synchronize()
            self.timestamps.append(time.perf_counter())
            timed_seconds = self.timestamps[-1] - self.timestamps[1]
            trainer.should_stop = trainer.strategy.broadcast(timed_seconds >= MIN_TIMED_SECONDS)

    @property
    def step_seconds(self) -> float:
        timestamps = self.timestamps[1:] if len(self.timestamps) > 2 else self.timestamps
        return (timestamps[-1] - timestamps[0]) / (len(timestamps) - 1) / self.steps_per_round


def estimate_stages(recipe: Recipe) -> Iterator[StageEstimate]:
    """Yield an estimate for each stage of `recipe`, on rank 0 only. Generated data and statistics stay cached."""
    machine = recipe.machine
    device = select_device(machine.accelerator)
    create_user_extensions(machine)  # Reports a wrong import path.
    cluster = detect_cluster(machine)
    with cluster.launch(device) as distributed:
        with distributed.rank_zero_first():
            stage_queue = build_stages(recipe)
            require_gpu_memory(stage_queue.modules, machine, cluster.world_size)
        for stage_index in range(len(recipe.stages)):
            with distributed.rank_zero_first():
                _, module = stage_queue.pop()
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            header = format_stage_header(module, machine, cluster.world_size)
            timer = StepTimer(module.stage.steps_per_round)
            fit_stage(module, machine, cluster, callbacks=[timer])
            if distributed.is_global_zero:
                yield StageEstimate(
                    header=header,
                    data_summary=module.stage.format_summary(),
                    steps=module.stage.steps,
                    step_seconds=timer.step_seconds,
                    gpu_bytes=torch.cuda.max_memory_allocated() if device == "cuda" else 0,
                )
            if module.stage.execution.is_sharded and stage_queue.modules:
                # FSDP2 cannot be undone, so the next stage gets a new trunk, with its initial weights.
                module.to("meta")
                stage_queue = build_stages(recipe)
                for _ in range(stage_index + 1):
                    stage_queue.pop()


def format_duration(seconds: float) -> str:
    """Return `seconds` as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))
