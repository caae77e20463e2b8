"""Supervised fine-tuning: every head learns the expert's targets, the answers to questions, or both."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from flyvla.config.limits import MAX_BATCH_SIZE, MAX_EPOCHS, MAX_STEPS
from flyvla.console import console
from flyvla.datamodules.batch import MicroBatch
from flyvla.datamodules.mirroring import Mirroring, WordSwap
from flyvla.datamodules.step_batches import Assignment, StepBatch, StepBatchDataset, TrainingDatasets
from flyvla.errors import require, require_at_most, require_choice, require_positive
from flyvla.head import VqaTargets
from flyvla.policy.model import Policy
from flyvla.runtime.preprocessor import MEMORY_TYPES
from flyvla.stages.base import Stage
from flyvla.stages.feature_cache import VisionFeatureCache
from flyvla.stages.optimizer import OptimizerConfig
from flyvla.stages.supervised_losses import count_loss_terms, sum_losses
from flyvla.stages.validation import SplitValidationConfig

MAX_POOL = 64


@dataclass
class SftConfig:
    """The keys of a stage with `objective: sft`."""

    epochs: float = 1.0  # over the navigation samples
    steps: int | None = None  # overrides `epochs`
    batch_size: int = 32  # samples per optimizer step, over all ranks
    micro_batch_size: int | None = None  # samples per forward pass; by default the whole batch
    neighbours: int = 1  # consecutive frames that are sampled together, and reuse their instruction and past frames
    pool: int = 1  # steps whose navigation samples are bucketed by length together
    question_share: float = 0.25  # the fraction of VQA samples, if the recipe has questions
    memory: str | None = None  # overrides observation.memory
    history: int | None = None  # overrides observation.history
    prior: str | None = None  # overrides each head's `prior`
    frozen_trunk: bool = False  # train only the heads and the memory in this stage
    refit: bool = False  # recompute inherited normalization statistics from this stage's data
    past_gradients: bool = True  # backpropagate into the vision tower from past frames, which triples their cost
    feature_gib: float = 4.0  # main memory per process for the features of a frozen vision tower
    mirror: bool = False  # also train on mirror images of the episodes whose text can be mirrored
    mirror_words: list[list[str]] = field(default_factory=list)  # pairs to swap in text that flyvla did not generate
    held_out: SplitValidationConfig | None = field(default_factory=SplitValidationConfig)
    optimiser: OptimizerConfig = field(default_factory=OptimizerConfig)

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "steps", "batch_size", "micro_batch_size", "neighbours", "pool")
        require_at_most(self, "epochs", MAX_EPOCHS)
        require_at_most(self, "steps", MAX_STEPS)
        require_at_most(self, "batch_size", MAX_BATCH_SIZE)
        require(self.neighbours <= self.batch_size, f"neighbours is {self.neighbours}, more than batch_size.")
        require(self.pool <= MAX_POOL, f"pool is {self.pool}, and the limit is {MAX_POOL}.")
        require(0 <= self.question_share < 1, f"question_share is {self.question_share}, expected 0 or more, below 1.")
        require(self.feature_gib >= 0, f"feature_gib is {self.feature_gib}, expected 0 or more.")
        require_choice("memory", self.memory or MEMORY_TYPES[0], MEMORY_TYPES)
        require(self.mirror or not self.mirror_words, "mirror_words has no effect without mirror=true.")
        WordSwap.from_config(self.mirror_words)


class SftStage(Stage):
    """Each loss is a mean over the global batch: over its navigation samples, its VQA samples, or the head's counts."""

    Config = SftConfig
    batches: StepBatchDataset
    feature_cache: VisionFeatureCache | None = None

    def __init__(self, config: SftConfig, policy: Policy, datasets: TrainingDatasets, seed: int) -> None:
        super().__init__(policy, datasets, optimizer_config=config.optimiser, validation_config=config.held_out)
        self.config = config
        self.validation_batch_size = config.micro_batch_size or config.batch_size
        self.mirror = config.mirror
        self.refit = config.refit

        vqa_fraction = config.question_share if datasets.questions else 0.0
        require(
            not (config.frozen_trunk and (vqa_fraction or policy.reasoning)),
            "frozen_trunk=true conflicts with the stage's text losses (questions or a head's completion), "
            "which need a trainable trunk. Set frozen_trunk=false.",
        )
        navigation_batch_size = config.batch_size * (1 - vqa_fraction)
        self.steps_per_epoch = math.ceil(len(datasets.navigation) / navigation_batch_size)
        self.steps = config.steps or math.ceil(config.epochs * len(datasets.navigation) / navigation_batch_size)
        self.batches = StepBatchDataset(
            datasets=datasets,
            step_count=self.steps,
            batch_size=config.batch_size,
            micro_batch_size=config.micro_batch_size,
            seed=seed,
            vqa_fraction=vqa_fraction,
            mirror=config.mirror,
            neighbor_count=config.neighbours,
            bucket_steps=config.pool,
        )
        mirroring = Mirroring(WordSwap.from_config(config.mirror_words) if config.mirror_words else None)
        if config.mirror and (skipped_count := datasets.navigation.prepare_mirroring(mirroring)):
            console.print(
                f"{skipped_count:,} of {len(datasets.navigation.episodes):,} episodes are not mirrored, since flyvla "
                "did not generate their text. To mirror them, set the stage's mirror_words."
            )

    def get_parameters(self) -> list[nn.Parameter]:
        """Return every trainable parameter, without the trunk's if `frozen_trunk` is set."""
        frozen = set(self.policy.trunk.parameters()) if self.config.frozen_trunk else ()
        return [parameter for parameter in super().get_parameters() if parameter not in frozen]

    def format_summary(self) -> str:
        """Return the dataset and batch sizes, and the prompt length of the first batch."""
        micro_batches = (assignment.micro_batch for assignment in self.load_batch(0).assignments)
        token_count = max(micro_batch.observation.prompt.ids.shape[1] for micro_batch in micro_batches)
        return (
            f"{super().format_summary()} {self.config.batch_size} per step, in micro-batches of "
            f"{self.batches.max_micro_batch_size}. The first step's longest prompt has {token_count} tokens."
        )

    def setup_training(self) -> None:
        """Distribute the batches over the ranks, and cache vision features if the vision tower is frozen."""
        self.batches = replace(self.batches, distributed=self.execution.distributed, lockstep=self.execution.is_sharded)
        trunk_config = self.policy.config.trunk
        if trunk_config.frozen or trunk_config.lora or self.config.frozen_trunk:
            self.feature_cache = VisionFeatureCache(self.policy.trunk, self.config.feature_gib)

    def teardown(self) -> None:
        """Free the feature cache."""
        self.feature_cache = None

    def prepare_step(self, batch: StepBatch) -> Sequence[Assignment[MicroBatch]]:
        """Count the loss terms of the global `batch`, so that accumulation and ranks do not change the update."""
        counts: dict[str, Any] = defaultdict(float)
        for assignment in batch.assignments:
            if not assignment.is_padding:
                counts[_get_sample_type(assignment.micro_batch)] += len(assignment.micro_batch)
                for name, term_count in count_loss_terms(self.policy, assignment.micro_batch).items():
                    counts[name] += term_count
        self._term_counts = self.execution.distributed.all_reduce_sums(counts)
        return batch.assignments

    def compute_losses(self, assignment: Assignment[MicroBatch]) -> dict[str, Tensor]:
        """Return the heads' losses on `assignment`, divided by the term counts of the global batch."""
        micro_batch = assignment.micro_batch
        if self.feature_cache and not isinstance(micro_batch.targets, VqaTargets):
            micro_batch = self.feature_cache.add_features(micro_batch)
        sample_count = self._term_counts[_get_sample_type(micro_batch)]
        return {
            name: loss / torch.as_tensor(self._term_counts.get(name, sample_count)).clamp(min=1)
            for name, loss in sum_losses(self.policy, micro_batch, self.config.past_gradients).items()
        }


def _get_sample_type(micro_batch: MicroBatch) -> str:
    return type(micro_batch.targets).__name__
