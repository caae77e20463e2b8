"""The micro-batch type."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from flyvla.geometry import Array
from flyvla.head import Targets, VqaTargets
from flyvla.policy.observation import Observation

T = TypeVar("T", Targets, VqaTargets)


@dataclass(frozen=True)
class MicroBatch(Generic[T]):
    """The samples of one forward pass, as tensors. They are either all navigation samples or all VQA samples."""

    observation: Observation
    targets: T
    indices: Sequence[int] = ()  # into the navigation dataset
    image_keys: Sequence[Hashable] = ()  # a key for each of `observation.images`, which is stable across batches

    def __len__(self) -> int:
        return len(self.observation.state)


def to_float_tensor(values: Array | Sequence[Array]) -> Tensor:
    """Return a float32 copy of `values`."""
    return torch.from_numpy(np.array(values, dtype=np.float32))
