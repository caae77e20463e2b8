"""Lightning's strategies for a recipe's `machine.strategy`, with atomic checkpoint writes."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch.distributed.checkpoint import CheckpointException

from flyvla.cluster import COLLECTIVE_TIMEOUT
from flyvla.errors import UserError
from flyvla.storage.files import write_directory_atomically, write_file_atomically


class AtomicCheckpointIO(TorchCheckpointIO):
    """Streams to a temporary file beside the target. Lightning's default builds the whole file in memory first."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Write `checkpoint` to `path`, so that an interruption leaves the previous file."""
        with write_file_atomically(Path(path)) as temp_path, temp_path.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # On a full disk torch still tries to close its archive, and that error hides the cause.
                raise error.__context__ or error from None


class AtomicModelParallelStrategy(ModelParallelStrategy):
    """Lightning writes a distributed checkpoint in place, so an interruption would destroy the previous one."""

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Write each rank's shards of `checkpoint` to a temporary directory, and then rename that to `filepath`."""
        with write_directory_atomically(Path(filepath)) if self.is_global_zero else nullcontext(filepath) as directory:
            try:
                # This broadcasts the path of rank 0, and returns there once all ranks have written their shards.
                super().save_checkpoint(checkpoint, directory, storage_options)
            except CheckpointException as error:
                cause, _ = next(iter(error.failures.values()))
                raise UserError(f"{filepath} cannot be written, and was left unchanged: {cause}") from None


def create_strategy(name: str, world_size: int) -> Strategy | str:
    """Return the `strategy` argument of a Trainer for `name`, which is ddp or fsdp, on `world_size` ranks."""
    if world_size == 1:
        return "auto"
    if name == "fsdp":
        return AtomicModelParallelStrategy(
            data_parallel_size=world_size, tensor_parallel_size=1, timeout=COLLECTIVE_TIMEOUT
        )
    return DDPStrategy(timeout=COLLECTIVE_TIMEOUT)
