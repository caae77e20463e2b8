"""The rank of this process, and the collectives that training and evaluation need beside gradient reduction.

Evaluating a bundle in one process must not import torch, so torch is imported where it is used.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, SupportsFloat, TypeVar

T = TypeVar("T")

# The other ranks wait this long while rank 0 prepares the data. Gloo notices a dead rank at once.
CONTROL_GROUP_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class DistributedContext:
    """The position of this process in its job. Every rank must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1

    @staticmethod
    def from_process_group() -> "DistributedContext":
        """Return the context of torch's default process group, or that of a single process if there is none."""
        import torch.distributed as dist

        return DistributedContext(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else SINGLE_PROCESS

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    @property
    def rank_slice(self) -> slice:
        """The items of any sequence that round-robin assignment gives to this rank. There may be none."""
        return slice(self.rank, None, self.world_size)

    @property
    def control_group(self) -> Any:
        """The Gloo process group for small CPU messages, or None for a single process."""
        if self.world_size == 1:
            return None
        import torch.distributed as dist

        return _create_control_group(dist.group.WORLD)

    def all_gather(self, value: T) -> list[T]:
        """All-gather the picklable `value`, and return one item per rank, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            import torch.distributed as dist

            dist.all_gather_object(values, value, self.control_group)
        return values

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each of `flags`, whether any rank has set it. It takes half the time of `all_gather`."""
        if self.world_size == 1:
            return list(flags)
        import torch

        counts = torch.tensor(flags, dtype=torch.int32)
        torch.distributed.all_reduce(counts, group=self.control_group)
        return counts.bool().tolist()

    def all_reduce_sums(self, values: Mapping[str, SupportsFloat]) -> dict[str, Any]:
        """Sum `values` over the ranks by name. A name that a rank lacks counts as zero."""
        if self.world_size == 1:
            return dict(values)
        rank_values = self.all_gather({name: float(value) for name, value in values.items()})
        names = dict.fromkeys(name for by_name in rank_values for name in by_name)
        return {name: sum(by_name.get(name, 0.0) for by_name in rank_values) for name in names}

    def wait_for_ranks(self) -> None:
        """Block until every rank has called this method."""
        self.all_gather(None)

    @contextmanager
    def rank_zero_first(self) -> Iterator[None]:
        """Run the block on rank 0 before the other ranks, which then find its results in the disk cache."""
        if not self.is_global_zero:
            self.wait_for_ranks()
        yield
        if self.is_global_zero:
            self.wait_for_ranks()


SINGLE_PROCESS = DistributedContext()


def is_externally_launched() -> bool:
    """Return whether torchrun or srun started this process. An sbatch script alone has no SLURM step."""
    return bool(os.environ.keys() & {"TORCHELASTIC_RUN_ID", "SLURM_STEP_ID"})


@cache
def _create_control_group(default_group: object) -> Any:
    """Create one control group for each default group. `default_group` is only the cache key."""
    import torch.distributed as dist

    return dist.new_group(backend="gloo", timeout=CONTROL_GROUP_TIMEOUT)
