"""The LightningDataModule of one stage."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from flyvla.config.schema import Recipe
from flyvla.datamodules.step_batches import Assignment, StepBatch
from flyvla.errors import UserError, require_choice
from flyvla.policy.model import Policy
from flyvla.policy.observation import move_to_device
from flyvla.stages.base import Stage
from flyvla.training.stage_policies import RunProgress, create_stage_policies, get_stage_seed
from flyvla.training.training_data import TrainingData
from flyvla.training.validation_data import ValidationData, read_validation_data

MAX_WORKERS = 8


class PolicyDataModule(LightningDataModule):
    """Serves the batches of the stage `stage_name` from `data`. Create it with `from_recipe`.

    A batch is one rank's part of an optimizer step, and an epoch is one pass over the stage's samples or tasks.
    """

    stage: Stage
    validation: ValidationData | None

    def __init__(self, data: TrainingData, stage_name: str) -> None:
        super().__init__()
        self.data = data
        self.stage_name = stage_name
        self.steps_per_epoch: int | None = None  # overrides the length of an epoch
        self._policy: Policy | None = None

    @classmethod
    def from_recipe(cls, recipe: Recipe, stage: str | None = None) -> "PolicyDataModule":
        """Return the data module of `stage` in `recipe`, by default the first."""
        return cls(TrainingData(recipe), resolve_stage_name(recipe, stage))

    def prepare_stage(self, policy: Policy) -> Stage:
        """Build the datasets with the preprocessor of `policy`, unless that is done, and return the stage."""
        if policy is not self._policy:
            recipe = self.data.recipe
            datasets = self.data.create_datasets(policy, self.stage_name)
            self.stage = recipe.stages[self.stage_name].build(policy, datasets, get_stage_seed(recipe, self.stage_name))
            self.validation = read_validation_data(self.data, self.stage)
            self._policy = policy
        return self.stage

    def setup(self, stage: str) -> None:
        """Without a Trainer, whose module would supply it, create a policy, so that batches can be inspected."""
        if self.trainer is None and self._policy is None:
            stage_policies = create_stage_policies(self.data, [self.stage_name], RunProgress())
            self.prepare_stage(stage_policies[self.stage_name].policy).setup_training()

    def train_dataloader(self) -> DataLoader:
        """Return a loader that continues after the batches that the Trainer has processed."""
        batch_count = self.steps_per_epoch or self.stage.steps_per_epoch
        interval = self.trainer.val_check_interval if self.trainer else None
        if self.trainer and isinstance(interval, int) and interval > batch_count:
            # Lightning rejects an interval that is longer than an epoch, unless it counts across epochs.
            self.trainer.check_val_every_n_epoch = None
        sampler = _BatchIndexSampler(batch_count, self._count_processed_batches)
        if not self.stage.batches:
            return DataLoader(_BatchDataset(StepBatch), batch_size=None, sampler=sampler)
        dataset = _BatchDataset(self.stage.batches.__getitem__)
        return DataLoader(dataset, batch_size=None, sampler=sampler, num_workers=self._count_workers())

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        """Return the loader of the validation samples, or no loader if the stage has none."""
        if not self.validation:
            return []
        distributed = self.stage.execution.distributed
        sampler = _BatchIndexSampler(self.validation.count_batches(distributed), lambda: 0)
        dataset = _BatchDataset(partial(self.validation.load_batch, distributed))
        return DataLoader(dataset, batch_size=None, sampler=sampler)

    def transfer_batch_to_device(
        self, batch: StepBatch | UserError, device: torch.device, dataloader_idx: int
    ) -> StepBatch:
        """Move each micro-batch of `batch` to `device`, or raise the error that loading it caused."""
        if isinstance(batch, UserError):
            raise batch
        assignments: list[Assignment] = [move_to_device(assignment, device) for assignment in batch.assignments]
        return StepBatch(batch.index, assignments)

    def _count_processed_batches(self) -> int:
        if self.trainer is None:
            return 0
        # Unlike `completed`, this includes the batch at whose end a checkpoint was saved.
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]

    def _count_workers(self) -> int:
        if (worker_count := self.data.recipe.machine.workers) is not None:
            return worker_count
        if self.trainer is None or self.stage.execution.device == "cpu":
            return 0
        return max(0, min(MAX_WORKERS, (os.cpu_count() or 1) // self.trainer.num_devices - 1))


def resolve_stage_name(recipe: Recipe, name: str | None) -> str:
    """Return `name` if `recipe` has that stage, or the first stage if it is None."""
    name = name or next(iter(recipe.stages))
    require_choice("stage", name, recipe.stages)
    return name


class _BatchDataset(Dataset[StepBatch | UserError]):
    def __init__(self, load_batch: Callable[[int], StepBatch]) -> None:
        self._load_batch = load_batch

    def __getitem__(self, index: int) -> StepBatch | UserError:
        try:
            return self._load_batch(index)
        except UserError as error:
            # If a worker process raised it, the message would be wrapped in that worker's traceback.
            return error


class _BatchIndexSampler(DistributedSampler[int]):
    """Yields the same indices on every rank. Lightning would replace any sampler that is not a DistributedSampler."""

    def __init__(self, batch_count: int, get_start_index: Callable[[], int]) -> None:
        super().__init__(range(batch_count), num_replicas=1, rank=0)  # type: ignore[arg-type]
        self._get_start_index = get_start_index

    def __iter__(self) -> Iterator[int]:
        # After resuming within an epoch, Lightning takes only the epoch's remaining number of batches.
        start_index = self._get_start_index()
        return iter(range(start_index, start_index + len(self)))
