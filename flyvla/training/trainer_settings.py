"""Checks a user's Trainer, and derives from it what the module needs."""

import math

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy

from flyvla.console import console
from flyvla.errors import require
from flyvla.policy.device import disable_malloc_trimming

PRECISIONS = ("32-true", "bf16-mixed")
# Lightning sets this before any hook runs if the Trainer has neither `max_steps` nor `max_epochs`.
LIGHTNING_DEFAULT_MAX_EPOCHS = 1000


def configure_trainer(trainer: Trainer) -> None:
    """Raise a UserError if `trainer` cannot train a policy correctly, and set the options that a policy needs."""
    strategy = trainer.strategy
    require(
        isinstance(strategy, SingleDeviceStrategy | DDPStrategy | ModelParallelStrategy),
        f'{type(strategy).__name__} is not supported. Use strategy="ddp", or ModelParallelStrategy() for FSDP2.',
    )
    require(
        trainer.precision in PRECISIONS,
        f"precision is {trainer.precision}, expected {' or '.join(PRECISIONS)}: other types overflow or lose updates.",
    )
    if isinstance(strategy, DDPStrategy):
        # The parent process would get the weights, but not the cameras and history spacing that training sets.
        require(strategy._start_method == "popen", 'Spawned and forked DDP are not supported. Use strategy="ddp".')
        # Heads are unused in micro-batches of the other sample type, and buffers are constant during training.
        strategy._ddp_kwargs = {
            "forward_sync_buffers": False,
            "gradient_as_bucket_view": True,
            **strategy._ddp_kwargs,
            "find_unused_parameters": True,
        }
    disable_malloc_trimming()
    # cuDNN builds a new attention plan for each sequence length, and the batches have many lengths.
    torch.backends.cuda.enable_cudnn_sdp(False)


def count_training_steps(trainer: Trainer, stage_step_count: int) -> int:
    """Return the optimizer steps that `trainer` will take. If it has no limit, set it to `stage_step_count`."""
    limits = [trainer.max_steps] if trainer.max_steps != -1 else []
    if trainer.max_epochs not in (None, -1, LIGHTNING_DEFAULT_MAX_EPOCHS):
        assert trainer.max_epochs is not None
        limits.append(trainer.max_epochs * math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
    if limits:
        return min(limits)
    if trainer.is_global_zero:
        console.print(f"The Trainer has no max_steps, so training takes the recipe's {stage_step_count:,} steps.")
    trainer.fit_loop.epoch_loop.max_steps = stage_step_count
    return stage_step_count


def is_logging_step(trainer: Trainer) -> bool:
    """Return whether to compute training metrics in the current step of `trainer`, which needs a collective.

    Besides the steps that loggers record, these are the first and last, so that callbacks find current values.
    """
    step_number = trainer.global_step + 1
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return step_number in (1, trainer.max_steps) or trainer.is_last_batch or (interval and step_number % interval == 0)
