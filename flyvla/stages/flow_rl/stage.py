"""Flow-policy RL: each round collects groups of rollouts, and moves the expert toward the better ones of each group."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flyvla.datamodules.step_batches import Assignment, StepBatch, TrainingDatasets
from flyvla.errors import UserError, require
from flyvla.heads.flow import FlowHead
from flyvla.policy.model import Policy
from flyvla.protocols import PROTOCOLS, Trajectory
from flyvla.stages.advantages import compute_advantages
from flyvla.stages.base import ExecutionContext, Stage
from flyvla.stages.flow_rl.collector import StochasticStepGraph, collect_rollouts
from flyvla.stages.flow_rl.config import FlowRlConfig
from flyvla.stages.flow_rl.loss import PpoMinibatch
from flyvla.stages.flow_rl.returns import ReturnFunction
from flyvla.stages.flow_rl.scenes import schedule_simulators, select_episodes_with_worlds
from flyvla.stages.flow_rl.task_sampler import TaskSampler
from flyvla.stages.flow_rl.terms import Rollout
from flyvla.stages.flow_rl.transitions import StochasticFlowSampler
from flyvla.stages.flow_rl.validation import create_rollout_validator
from flyvla.stages.metric_means import compute_means
from flyvla.worlds import require_one_process_per_simulator


class FlowRlStage(Stage):
    """Trains the action expert of a flow head with a clipped policy gradient on closed-loop returns."""

    Config = FlowRlConfig
    requires_trained_policy = True
    samples_from_policy = True

    def __init__(self, config: FlowRlConfig, policy: Policy, datasets: TrainingDatasets, seed: int) -> None:
        self.head_name = policy.resolve_action_head(config.head)
        head = policy.heads[self.head_name]
        if not isinstance(head, FlowHead):
            raise UserError(f'Flow RL trains a flow head, and "{self.head_name}" is not one. Name one with `head`.')
        self.head = head
        super().__init__(policy, datasets, optimizer_config=config.optimiser, validation_config=config.held_out)
        self.config = config
        self.seed = seed
        self.validation_batch_size = config.batch_size

        source = datasets.source
        assert source
        protocol = PROTOCOLS[config.protocol]
        episodes, self.worlds = select_episodes_with_worlds(source, datasets.navigation.episodes, "training")
        if config.held_out:
            self.rollout_validator = create_rollout_validator(
                config=config.held_out,
                source=source,
                training_episodes=episodes,
                protocol=protocol,
                head_name=self.head_name,
            )
            held_out_ids = {episode.id for episode in self.rollout_validator.held_out_episodes}
            episodes = [episode for episode in episodes if episode.id not in held_out_ids]
        self.task_sampler = TaskSampler(config.starts, episodes, self.worlds, policy.config.waypoints, protocol)
        self.return_function = ReturnFunction(config.rewards)
        # Scoring the expert's path makes a broken reward term fail before training.
        task = self.task_sampler.sample(np.random.default_rng(seed))
        self.return_function([Rollout(task, Trajectory(task.episode.id, task.path, task.is_final))])

        round_count = math.ceil(config.tasks / config.batch_size)
        self.steps_per_round = config.updates * config.epochs
        self.steps = round_count * self.steps_per_round
        self.steps_per_epoch = self.steps
        samplers = self.task_sampler.group_by_simulator()
        weights = {key: sampler.total_weight for key, sampler in samplers.items()}
        self.round_samplers = [samplers[key] for key in schedule_simulators(weights, round_count, config.scene_cycles)]

    def get_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the action expert."""
        return list(self.head.expert.parameters())

    def format_summary(self) -> str:
        """Return the number of rounds, worlds and start states."""
        start_points = self.task_sampler.start_points
        starts = ", ".join(f"{len(points):,} to {start_type}" for start_type, points in start_points.items())
        summary = (
            f"{len(self.round_samplers):,} rounds of {self.config.batch_size * self.config.group_size} rollouts, "
            f"in {len(self.worlds):,} worlds. Starts: {starts}."
        )
        if self.rollout_validator and (held_out_episodes := self.rollout_validator.held_out_episodes):
            summary += f" Training episodes held out for validation: {len(held_out_episodes):,}."
        return summary

    def setup(self, execution: ExecutionContext) -> None:
        """Raise a UserError if the ranks of `execution` would have to use the same simulator."""
        super().setup(execution)
        validation_worlds = self.rollout_validator.worlds.values() if self.rollout_validator else ()
        worlds = [*self.worlds.values(), *validation_worlds]
        require_one_process_per_simulator(worlds, execution.distributed.world_size)

    def setup_training(self) -> None:
        """Copy the expert twice: as the KL reference, and as the behavior policy of the current round."""
        config = self.config
        world_size = self.execution.distributed.world_size
        require(
            config.batch_size // world_size * config.group_size >= config.updates,
            f"batch_size={config.batch_size} is too small for {world_size} processes: each needs at least "
            f"updates={config.updates} rollouts per round.",
        )
        copies = {name: copy.deepcopy(self.head.expert) for name in ("reference", "behavior")}
        self.experts: Any = nn.ModuleDict(copies).requires_grad_(False).to(self.execution.device)
        self.minibatches: list[list[PpoMinibatch]] = []  # each as its micro-batches

    def teardown(self) -> None:
        """Free the rollouts of the last round."""
        self.minibatches = []

    def prepare_step(self, batch: StepBatch) -> Sequence[Assignment[PpoMinibatch]]:
        """Collect rollouts if `batch` starts a round, and return this rank's part of the step's minibatch."""
        round_index, step_in_round = divmod(batch.index, self.steps_per_round)
        # A run that resumes within a round collects it again, with the same behavior policy and the same noise.
        if step_in_round == 0 or not self.minibatches:
            with self.execution.gather_weights(), self._disable_autocast():
                if step_in_round == 0:
                    self._update_behavior_policy()
                self._collect_round(round_index)

        distributed = self.execution.distributed
        micro_batches = self.minibatches[step_in_round % self.config.updates]
        transition_count = sum(micro_batch.log_probs.numel() for micro_batch in micro_batches)
        transition_counts, lengths = zip(*distributed.all_gather((transition_count, len(micro_batches))), strict=True)
        self._transition_count = sum(transition_counts)
        self._step_metrics: dict[str, list[float]] = defaultdict(list)
        assignments = [Assignment(index, micro_batch) for index, micro_batch in enumerate(micro_batches)]
        padding_count = max(lengths) - len(micro_batches) if self.execution.is_sharded else 0
        return assignments + [Assignment(0, micro_batches[0], is_padding=True)] * padding_count

    def compute_losses(self, assignment: Assignment[PpoMinibatch]) -> dict[str, Tensor]:
        """Return the policy loss and the KL term of `assignment`, as means over the minibatch's transitions."""
        with self._disable_autocast():
            policy_losses, kl, ratios = assignment.micro_batch.compute_losses(self._flow_sampler, self.config.clip)
        if not assignment.is_padding:
            ratio_gaps = (ratios - 1).abs().flatten()
            self._step_metrics["ratio_gap"] += ratio_gaps.tolist()
            self._step_metrics["clipped"] += (ratio_gaps > self.config.clip).tolist()
            self._step_metrics["divergence"] += kl.flatten().tolist()
        return {
            "policy": policy_losses.sum() / self._transition_count,
            "kl": self.config.beta * kl.sum() / self._transition_count,
        }

    def compute_metrics(self) -> dict[str, float]:
        """Return the mean rewards of the current round, and the ratio statistics of the current step."""
        return compute_means(self._round_metrics | self._step_metrics, self.execution.distributed)

    def state_dict(self) -> dict[str, Any]:
        """Return the weights of the reference and behavior policies."""
        return {"experts": self.experts.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""
        self.experts.load_state_dict(state["experts"])

    def _update_behavior_policy(self) -> None:
        # `state_dict` would make FSDP2 shard the gathered weights again.
        for target, source in zip(self.experts.behavior.parameters(), self.head.expert.parameters(), strict=True):
            target.copy_(source.detach())

    def _collect_round(self, round_index: int) -> None:
        config = self.config
        distributed = self.execution.distributed
        rng = np.random.default_rng([self.seed, round_index])
        task_sampler = self.round_samplers[round_index % len(self.round_samplers)]
        tasks = [task_sampler.sample(rng) for _ in range(config.batch_size)]
        channel_options = (config.explores[task.start_type] for task in tasks)
        channels = [channel_sets[rng.integers(len(channel_sets))] for channel_sets in channel_options]

        self.minibatches = []
        self._flow_sampler = StochasticFlowSampler(config, self.head, self.policy.config.waypoints.execute)
        rollouts, buffer = collect_rollouts(
            step_graph=StochasticStepGraph(self.policy, self.head_name, self.experts.behavior, self._flow_sampler),
            tasks=tasks[distributed.rank_slice],
            worlds=self.worlds,
            channels=channels[distributed.rank_slice],
            group_size=config.group_size,
            seed=[self.seed, round_index, distributed.rank],
        )
        returns, self._round_metrics = self.return_function(rollouts)
        for start_type in self.task_sampler.start_points:
            mask = [rollout.task.start_type == start_type for rollout in rollouts]
            self._round_metrics[f"reward_at/{start_type}"] = returns[mask].tolist()
        advantages = compute_advantages(torch.from_numpy(returns).view(-1, config.group_size)).flatten().to(buffer.path)

        prompt_lengths = buffer.context.mask.sum(1)
        permutation = torch.from_numpy(rng.permutation(len(buffer))).to(prompt_lengths.device)
        for rows in permutation.tensor_split(config.updates):
            # Sorting by prompt length reduces the padding of each micro-batch.
            sorted_rows = rows[prompt_lengths[rows].argsort(stable=True)]
            micro_batches = [
                PpoMinibatch.from_buffer(
                    buffer=buffer[micro_batch_rows],
                    advantages=advantages,
                    sampler=self._flow_sampler,
                    behavior_expert=self.experts.behavior,
                    reference_expert=self.experts.reference,
                )
                for micro_batch_rows in sorted_rows.split(config.micro_batch_size)
            ]
            self.minibatches.append(micro_batches)

    def _disable_autocast(self) -> torch.autocast:
        """Inference is in fp32, and in bf16 the rounding error of a mean would be comparable to the noise."""
        return torch.autocast(self.execution.device, enabled=False)
