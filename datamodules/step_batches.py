"""The batches of a stage. Each is a function of the seed and its index, so a resumed run gets the same ones."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Generic, TypeVar

import numpy as np

from flyvla.datamodules.batch import MicroBatch
from flyvla.datamodules.dataset import NavigationDataset, SampleKey
from flyvla.datamodules.source import Source
from flyvla.datamodules.vqa.dataset import VqaDataset
from flyvla.distributed import SINGLE_PROCESS, DistributedContext
from flyvla.geometry import Array

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingDatasets:
    """The datasets of one stage."""

    navigation: NavigationDataset
    questions: VqaDataset | None = None
    source: Source | None = None  # provides the worlds and the validation split


@dataclass(frozen=True)
class Assignment(Generic[T]):
    """One micro-batch that a rank runs."""

    index: int  # within the global batch; it seeds the noise, which is then independent of the world size
    micro_batch: T
    is_padding: bool = False  # a duplicate with zero weight, so that this rank joins the others' collectives


@dataclass(frozen=True)
class StepBatch:
    """One rank's micro-batches of the global batch `index`."""

    index: int
    assignments: Sequence[Assignment[MicroBatch]] = ()


@dataclass(frozen=True)
class StepBatchDataset:
    """Maps a batch index to this rank's micro-batches. Each holds only navigation samples or only VQA samples."""

    datasets: TrainingDatasets
    step_count: int  # of the stage; bucketing stops there, so that every bucketed sample is used
    batch_size: int
    micro_batch_size: int | None
    seed: int
    distributed: DistributedContext = SINGLE_PROCESS
    lockstep: bool = False  # see `assign_micro_batches`
    vqa_fraction: float = 0.0
    mirror: bool = False
    neighbor_count: int = 1  # consecutive frames that are sampled together
    bucket_steps: int = 1  # steps whose navigation samples are sorted by length together
    _keys_by_step: dict[int, list[SampleKey]] = field(default_factory=dict, init=False)  # of the latest bucket

    @property
    def max_micro_batch_size(self) -> int:
        return min(self.micro_batch_size or self.batch_size, math.ceil(self.batch_size / self.distributed.world_size))

    def __getitem__(self, step: int) -> StepBatch:
        navigation = self.datasets.navigation
        loader_groups: list[list[Callable[[], MicroBatch]]] = [
            [partial(navigation.build_batch, keys) for keys in self._split(self._get_navigation_keys(step))]
        ]
        if vqa := self.datasets.questions:
            indices = (self._shuffle_position(position, len(vqa))[1] for position in self._get_positions(step)[1])
            samples = sorted(map(vqa.sample, indices), key=len)
            loader_groups.append([partial(vqa.collate, micro_batch) for micro_batch in self._split(samples)])
        assignments = [
            Assignment(assignment.index, self._load(assignment.micro_batch), assignment.is_padding)
            for assignment in assign_micro_batches(loader_groups, self.distributed, self.lockstep)
        ]
        return StepBatch(step, assignments)

    def _load(self, load_micro_batch: Callable[[], MicroBatch]) -> MicroBatch:
        micro_batch = load_micro_batch()
        if not self.lockstep:
            return micro_batch
        # A shared prefix adds a decoder pass only where rows repeat, so the ranks' pass counts would differ.
        observation = replace(micro_batch.observation, instruction_prefixes=None, history_prefixes=None)
        return replace(micro_batch, observation=observation)

    def _get_positions(self, step: int) -> tuple[range, range]:
        """Return the positions of `step` in the navigation stream and in the VQA stream.

        They count from step 0, so `vqa_fraction` holds over time even if it is less than one sample per batch.
        """
        start = step * self.batch_size
        stop = start + self.batch_size
        vqa_positions = range(int(start * self.vqa_fraction), int(stop * self.vqa_fraction))
        return range(start - vqa_positions.start, stop - vqa_positions.stop), vqa_positions

    def _get_navigation_keys(self, step: int) -> list[SampleKey]:
        if step not in self._keys_by_step:
            origin = 0 if step < self.step_count else self.step_count
            first_step = step - (step - origin) % self.bucket_steps
            stop_step = first_step + self.bucket_steps
            steps = range(first_step, stop_step if origin else min(stop_step, self.step_count))
            self._keys_by_step.clear()
            self._keys_by_step.update(self._bucket_by_length(steps))
        return self._keys_by_step[step]

    def _bucket_by_length(self, steps: range) -> dict[int, list[SampleKey]]:
        """Give each of `steps` samples of similar token count, which reduces padding. Neighbors stay together."""
        navigation = self.datasets.navigation
        group_count = math.ceil(len(navigation) / self.neighbor_count)
        positions_by_step = {step: self._get_positions(step)[0] for step in steps}
        groups = defaultdict(list)
        for position in itertools.chain(*positions_by_step.values()):
            group_position, offset = divmod(position, self.neighbor_count)
            epoch, group_index = self._shuffle_position(group_position, group_count)
            # Each frame is mirrored in every other epoch.
            mirrored = self.mirror and (group_index + epoch) % 2 == 1
            groups[group_position].append(((group_index * self.neighbor_count + offset) % len(navigation), mirrored))
        by_length = sorted(groups.values(), key=lambda group: max(navigation.count_tokens(*key) for key in group))
        shuffled_steps = np.random.default_rng([self.seed, steps.start, 1]).permutation(list(steps)).tolist()
        keys = itertools.chain(*by_length)
        return {step: list(itertools.islice(keys, len(positions_by_step[step]))) for step in shuffled_steps}

    def _shuffle_position(self, position: int, item_count: int) -> tuple[int, int]:
        """Return the epoch of a stream `position`, and the index among `item_count` items that it selects."""
        epoch, offset = divmod(position, item_count)
        return epoch, int(_compute_permutation(self.seed, epoch, item_count)[offset])

    def _split(self, samples: list[T]) -> list[list[T]]:
        size = self.max_micro_batch_size
        return [samples[start : start + size] for start in range(0, len(samples), size)]


def assign_micro_batches(
    groups: Sequence[Sequence[T]], distributed: DistributedContext, lockstep: bool
) -> list[Assignment[T]]:
    """Return the micro-batches in `groups` that round-robin gives to the rank of `distributed`, at least one.

    DDP communicates once per step, so a rank is padded only if it has no micro-batch. FSDP2 communicates in every
    layer of every pass, so with `lockstep` all ranks get the same number of micro-batches from each group.
    """
    micro_batches = list(itertools.chain(*groups))
    if not lockstep:
        indices = range(len(micro_batches))[distributed.rank_slice]
        assignments = [Assignment(index, micro_batches[index]) for index in indices]
        return assignments or [Assignment(0, micro_batches[0], is_padding=True)]
    assignments = []
    for start, stop in itertools.pairwise(itertools.accumulate(map(len, groups), initial=0)):
        for round_start in range(start, stop, distributed.world_size):
            index = round_start + distributed.rank
            assignments.append(Assignment(index, micro_batches[min(index, stop - 1)], is_padding=index >= stop))
    return assignments


@lru_cache(maxsize=4)
def _compute_permutation(seed: int, epoch: int, item_count: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(item_count)
