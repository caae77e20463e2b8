"""GRPO: sample a group of completions for each frame, score them, and raise the probability of the better ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from flyvla.config.limits import MAX_BATCH_SIZE, MAX_EPOCHS, MAX_STEPS
from flyvla.datamodules.batch import MicroBatch
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.reasoning.subset import (
    ImageTextScorer,
    SubsetConfig,
    compute_subset_counts,
    sample_candidates,
    select_subset,
)
from flyvla.datamodules.step_batches import Assignment, StepBatch, StepBatchDataset, TrainingDatasets
from flyvla.errors import UserError, require, require_at_most, require_positive
from flyvla.head import IGNORE_INDEX, Chunk, Targets
from flyvla.policy.model import Policy
from flyvla.stages.advantages import compute_advantages
from flyvla.stages.base import ExecutionContext, Stage
from flyvla.stages.grpo.loss import compute_grpo_losses
from flyvla.stages.grpo.rewards import BUILT_IN
from flyvla.stages.grpo.sampling import GroupSampler, ReferencePolicy, SamplingConfig
from flyvla.stages.grpo.scoring import MetricValues, RewardEvaluator
from flyvla.stages.metric_means import MetricMeans
from flyvla.stages.optimizer import OptimizerConfig
from flyvla.stages.validation import SplitValidationConfig


@dataclass
class GrpoValidationConfig(SplitValidationConfig):
    """GRPO's `held_out` section. Validation samples completions, so by default it runs only at the start and end."""

    times: int = 1


@dataclass
class GrpoConfig(SamplingConfig):
    """The keys of a stage with `objective: grpo`."""

    epochs: float = 1.0  # over the subset
    steps: int | None = None  # overrides `epochs`
    batch_size: int = 16  # prompts per optimizer step, each with a group of completions
    micro_batch_size: int | None = None  # prompts per forward pass; by default the whole batch
    beta: float = 0.001
    waypoint_weight: float = 0.1  # of the supervised waypoint loss; the paper has 0
    rewards: dict[str, Any] = field(default_factory=lambda: {name: {} for name in BUILT_IN})
    subset: SubsetConfig = field(default_factory=SubsetConfig)
    held_out: GrpoValidationConfig | None = field(default_factory=GrpoValidationConfig)
    optimiser: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(lr=2e-6))

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "epochs", "steps", "batch_size", "micro_batch_size")
        require_at_most(self, "epochs", MAX_EPOCHS)
        require_at_most(self, "steps", MAX_STEPS)
        require_at_most(self, "batch_size", MAX_BATCH_SIZE)
        for key, value in {"beta": self.beta, "waypoint_weight": self.waypoint_weight}.items():
            require(0 <= value < math.inf, f"{key} is {value}, expected 0 or more.")


class GrpoStage(Stage):
    """Trains the decoder on rewards for its completions, and the head's waypoints on the expert's."""

    Config = GrpoConfig
    requires_trained_policy = True
    samples_from_policy = True
    reference: ReferencePolicy | None = None
    _reference_checksum = 0.0

    def __init__(self, config: GrpoConfig, policy: Policy, datasets: TrainingDatasets, seed: int) -> None:
        if not (policy.reasoning_head_name and policy.reasoning):
            raise UserError(
                "GRPO needs a head that writes a completion, such as `dual`, and the policy has none. "
                "Add one, or remove the stage."
            )
        super().__init__(policy, datasets, optimizer_config=config.optimiser, validation_config=config.held_out)
        self.config = config
        self.seed = seed
        self.head_name = policy.reasoning_head_name
        self.validation_batch_size = config.micro_batch_size or config.batch_size

        candidates = sample_candidates(datasets.navigation, config.subset, seed)
        subset_size = sum(compute_subset_counts(candidates, config.subset))
        self.steps_per_epoch = math.ceil(subset_size / config.batch_size)
        self.steps = config.steps or math.ceil(config.epochs * subset_size / config.batch_size)
        if config.subset.model:
            ImageTextScorer.require_usable(config.subset.model)
        self.reward_evaluator = RewardEvaluator(config.rewards, policy, policy.reasoning.thinking)
        self.reward_evaluator.trainer_state.max_steps = self.steps
        self.reward_evaluator.check_rewards(datasets.navigation.get_frame_reference(0))

    def get_parameters(self) -> list[nn.Parameter]:
        """Return the language model's trainable parameters, and the head's if `waypoint_weight` is positive."""
        head_parameters = self.policy.heads[self.head_name].parameters() if self.config.waypoint_weight else ()
        return [*self.policy.trunk.get_language_parameters(), *head_parameters]

    def count_auxiliary_bytes(self, device: str) -> int:
        """Return the size of the reference weights and the rerankers on `device`."""
        reference = self.policy.trunk.get_language_parameters() if self.config.beta else []
        reranker_bytes = sum(reranker.count_bytes(device) for reranker in self.reward_evaluator.rerankers)
        return sum(tensor.nbytes for tensor in reference) + reranker_bytes

    def format_summary(self) -> str:
        """Return the subset and batch sizes, and the names of the rewards."""
        reward_names = ", ".join(reward.name for reward in self.reward_evaluator.rewards)
        return (
            f"{len(self.subset):,} of {super().format_summary()} {self.config.batch_size} prompts per step, "
            f"with {self.config.group_size} completions each. Rewards: {reward_names}."
        )

    def setup(self, execution: ExecutionContext) -> None:
        """Move the rerankers to the device of `execution`."""
        super().setup(execution)
        for reranker in self.reward_evaluator.rerankers:
            reranker.move_to(execution.device)

    def setup_training(self) -> None:
        """Select the training subset, and copy the reference weights."""
        config = self.config
        self.subset = select_subset(
            dataset=self.datasets.navigation.without_extra_targets(),
            config=config.subset,
            seed=self.seed,
            device=self.execution.device,
            distributed=self.execution.distributed,
        )
        self.batches = StepBatchDataset(
            datasets=TrainingDatasets(self.subset),
            step_count=self.steps,
            batch_size=config.batch_size,
            micro_batch_size=config.micro_batch_size,
            seed=self.seed,
            distributed=self.execution.distributed,
            lockstep=self.execution.is_sharded,
        )
        self._metric_means = MetricMeans(self.execution.distributed)
        if config.beta:
            self.reference = ReferencePolicy(self.policy)
            self._reference_checksum = self.reference.compute_checksum()

    def teardown(self) -> None:
        """Free the reference weights, and move the rerankers to the CPU."""
        self.reference = None
        for reranker in self.reward_evaluator.rerankers:
            reranker.move_to("cpu")

    def prepare_step(self, batch: StepBatch) -> Sequence[Assignment[MicroBatch]]:
        """Tell the reward functions the index of `batch`, and return its assignments."""
        self.reward_evaluator.trainer_state.global_step = batch.index
        return batch.assignments

    def compute_losses(self, assignment: Assignment[MicroBatch]) -> dict[str, Tensor]:
        """Sample and score completions for `assignment`. Each loss is a mean over the global batch's completions."""
        micro_batch = assignment.micro_batch
        prompt = micro_batch.observation.prompt
        # The vision tower and the memory are not trained, so the policy and its reference use the same features.
        with torch.no_grad():
            observation = self.policy.encode_observation(micro_batch.observation)
        sampler = GroupSampler(self.policy, prompt, observation, self.config)
        reference_log_probs = None
        with self.execution.gather_weights():
            completion_ids = sampler.sample_completions()
            if self.reference:
                reference_log_probs = self.reference.compute_log_probs(prompt, observation, self.config, completion_ids)
        if assignment.is_padding:
            rewards = torch.zeros(len(micro_batch), self.config.group_size, device=completion_ids.device)
        else:
            rewards, metric_values = self._compute_rewards(self.subset, micro_batch, completion_ids)
            self._metric_means.update(metric_values)
        losses = self.sum_losses(
            chunk=micro_batch.targets.chunk,
            sampler=sampler,
            completion_ids=completion_ids,
            rewards=rewards,
            reference_log_probs=reference_log_probs,
        )
        return {name: loss / (self.config.group_size * self.config.batch_size) for name, loss in losses.items()}

    def sum_losses(
        self,
        chunk: Chunk,
        sampler: GroupSampler,
        completion_ids: Tensor,
        rewards: Tensor,
        reference_log_probs: Tensor | None,
    ) -> dict[str, Tensor]:
        """Return each loss, summed over `completion_ids`, which `sampler` produced and which earned `rewards`.

        `chunk` has the expert's waypoints for each prompt. Without `reference_log_probs`, the KL term is zero.
        """
        log_probs, context = sampler.compute_log_probs(completion_ids)
        policy_losses, kl = compute_grpo_losses(
            log_probs=log_probs,
            reference_log_probs=log_probs.detach() if reference_log_probs is None else reference_log_probs,
            advantages=compute_advantages(rewards).flatten(),
            completion_mask=completion_ids != IGNORE_INDEX,
        )
        losses = {"policy": policy_losses.sum(), "kl": self.config.beta * kl.sum()}
        if self.config.waypoint_weight:
            # The waypoints follow the policy's sampled completions, as they do at inference.
            targets = Targets(Chunk(chunk.waypoints[sampler.prompt_indices], chunk.stop[sampler.prompt_indices]))
            weight = self.config.waypoint_weight * self.policy.config.heads[self.head_name].weight
            head_losses = self.policy.heads[self.head_name].query_losses(context, targets)
            losses |= {f"{self.head_name}/{name}": weight * loss for name, loss in head_losses.items()}
        return losses

    def compute_metrics(self) -> dict[str, float]:
        """Return the mean rewards and completion length since the last call."""
        metrics = self._metric_means.compute()
        self._metric_means = MetricMeans(self.execution.distributed)
        return metrics

    def validate_micro_batch(self, dataset: NavigationDataset, micro_batch: MicroBatch) -> MetricValues:
        """Return the rewards of sampled completions for `micro_batch`, which is from `dataset`."""
        observation = self.policy.encode_observation(micro_batch.observation)
        sampler = GroupSampler(self.policy, micro_batch.observation.prompt, observation, self.config)
        return self._compute_rewards(dataset, micro_batch, sampler.sample_completions())[1]

    def state_dict(self) -> dict[str, Any]:
        """Return a checksum of the reference. A resumed stage copies the reference from its initial policy again."""
        return {"reference_checksum": self._reference_checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Raise a UserError if the reference is not the one that `state` was saved with."""
        require(
            math.isclose(state["reference_checksum"], self._reference_checksum, rel_tol=1e-10),
            "The GRPO checkpoint was trained against other reference weights. To resume it, build the module with "
            "PolicyModule.from_recipe and the original `start` policy, and pass the checkpoint as ckpt_path.",
        )

    def _compute_rewards(
        self, dataset: NavigationDataset, micro_batch: MicroBatch, completion_ids: Tensor
    ) -> tuple[Tensor, MetricValues]:
        frames = [dataset.get_frame_reference(index) for index in micro_batch.indices]
        return self.reward_evaluator.compute_rewards(frames, completion_ids)
