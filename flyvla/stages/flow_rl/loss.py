"""The flow RL loss: PPO's clipped objective on trajectory-level advantages, and the KL to the reference expert."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from flyvla.heads.action_expert import ActionExpert
from flyvla.stages.flow_rl.collector import RolloutBuffer
from flyvla.stages.flow_rl.transitions import StochasticFlowSampler, TransitionMeans


@dataclass(frozen=True)
class PpoMinibatch:
    """Decisions, with the terms of their loss that are constant during the updates."""

    buffer: RolloutBuffer
    advantages: Float[Tensor, "batch 1"]
    log_probs: Float[Tensor, "batch transitions"]  # under the behavior expert
    reference_means: TransitionMeans

    @staticmethod
    @torch.no_grad()
    def from_buffer(
        buffer: RolloutBuffer,
        advantages: Tensor,
        sampler: StochasticFlowSampler,
        behavior_expert: ActionExpert,
        reference_expert: ActionExpert,
    ) -> "PpoMinibatch":
        """Evaluate `behavior_expert` and `reference_expert` on `buffer` with `sampler`. `advantages` is per rollout.

        The log-probabilities are recomputed with the batching of the update, so that its first ratio is exactly 1.
        """
        behavior_means = sampler.compute_means(behavior_expert, buffer.context, buffer.path)
        return PpoMinibatch(
            buffer=buffer,
            advantages=advantages[buffer.rollout_indices, None],
            log_probs=sampler.compute_log_probs(behavior_means, buffer.path, buffer.noise_mask),
            reference_means=sampler.compute_means(reference_expert, buffer.context, buffer.path),
        )

    def compute_losses(self, sampler: StochasticFlowSampler, clip: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the policy loss, the KL and the importance ratio of each transition, for the expert of `sampler`.

        The objective clips the ratio to within `clip` of 1.
        """
        buffer = self.buffer
        means = sampler.compute_means(sampler.head.expert, buffer.context, buffer.path)
        ratios = (sampler.compute_log_probs(means, buffer.path, buffer.noise_mask) - self.log_probs).exp()
        objective = torch.minimum(ratios * self.advantages, ratios.clamp(1 - clip, 1 + clip) * self.advantages)
        return -objective, sampler.compute_kl(means, self.reference_means), ratios.detach()
