"""The interface between a training objective and the Lightning module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from flyvla.datamodules.batch import MicroBatch
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.step_batches import Assignment, StepBatch, StepBatchDataset, TrainingDatasets
from flyvla.distributed import SINGLE_PROCESS, DistributedContext
from flyvla.policy.model import Policy
from flyvla.stages.optimizer import OptimizerConfig
from flyvla.stages.validation import RolloutValidator, ValidationConfig


@dataclass(frozen=True)
class ExecutionContext:
    """Where and how a stage runs."""

    device: str = "cpu"
    distributed: DistributedContext = SINGLE_PROCESS
    is_sharded: bool = False  # by FSDP2, which needs the same sequence of passes on every rank
    # Within this context the policy has its full weights, and passes without gradients issue no collectives.
    gather_weights: Callable[[], AbstractContextManager[object]] = nullcontext


class Stage(ABC):
    """A training objective. A subclass is constructed with `(config, policy, datasets, seed)`.

    For each batch the module calls `prepare_step`, and then `compute_losses` on each assignment that it returned.
    """

    requires_trained_policy = False  # it needs a trained policy, and keeps that policy's memory, history and prior
    samples_from_policy = False  # so FSDP2 gathers the full weights during training
    mirror = False  # it also trains on mirrored samples
    refit = False  # it recomputes the statistics of inherited heads
    steps_per_round = 1  # the period of its work
    rollout_validator: RolloutValidator | None = None  # set by a stage that selects its own validation episodes
    # Data loader workers get only this object, and not the stage. It is None if the stage collects its own data.
    batches: StepBatchDataset | None = None
    execution = ExecutionContext()

    steps: int
    steps_per_epoch: int
    validation_batch_size: int

    def __init__(
        self,
        policy: Policy,
        datasets: TrainingDatasets,
        optimizer_config: OptimizerConfig,
        validation_config: ValidationConfig | None,
    ) -> None:
        self.policy = policy
        self.datasets = datasets
        self.optimizer_config = optimizer_config
        self.validation_config = validation_config

    def get_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that the stage trains."""
        return [parameter for parameter in self.policy.parameters() if parameter.requires_grad]

    def count_auxiliary_bytes(self, device: str) -> int:
        """Return the size of the weights that the stage keeps on `device` in addition to the policy's."""
        return 0

    def format_summary(self) -> str:
        """Return the dataset and batch sizes, for a dry run to print."""
        navigation = self.datasets.navigation
        vqa_summary = f", and {len(self.datasets.questions):,} questions" if self.datasets.questions else ""
        return f"{len(navigation):,} samples of {len(navigation.episodes):,} episodes{vqa_summary}."

    def setup(self, execution: ExecutionContext) -> None:
        """Prepare to train or validate in `execution`."""
        self.execution = execution

    def setup_training(self) -> None:
        """Prepare to train. The policy has the stage's initial weights, since a checkpoint is loaded afterward."""
        return None

    def teardown(self) -> None:
        """Free the memory that `setup` and `setup_training` allocated, except for `state_dict`."""
        return None

    def load_batch(self, index: int) -> StepBatch:
        """Return this rank's part of the global batch `index`."""
        return self.batches[index] if self.batches else StepBatch(index)

    @abstractmethod
    def prepare_step(self, batch: StepBatch) -> Sequence[Assignment]:
        """Return this rank's micro-batches for `batch`, at least one. Every rank calls it."""

    @abstractmethod
    def compute_losses(self, assignment: Assignment) -> dict[str, Tensor]:
        """Return named losses of `assignment`. Their sums over all micro-batches and ranks are the batch's losses."""

    def compute_metrics(self) -> dict[str, float]:
        """Return training metrics, averaged over the ranks. It is called only at steps that are logged."""
        return {}

    def validate_micro_batch(self, dataset: NavigationDataset, micro_batch: MicroBatch) -> Mapping[str, list[float]]:
        """Return the objective's own per-sample metrics on `micro_batch`, which is from the validation `dataset`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs beside the policy and the optimizer."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""
        return None
