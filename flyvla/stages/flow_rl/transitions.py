"""The flow as a stochastic policy. A transition is an Euler step plus Gaussian noise, for any source distribution."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from flyvla.errors import require, require_positive
from flyvla.head import Context
from flyvla.heads.action_expert import ActionExpert, ExpertConditioning
from flyvla.heads.flow import FlowHead

# The source sample of each chunk, followed by the result of each transition.
DenoisingPath = Float[Tensor, "batch transitions+1 horizon channels"]
TransitionMeans = Float[Tensor, "batch transitions horizon channels"]
NoiseMask = Float[Tensor, "batch horizon channels"]

CHANNELS = ("level", "vertical", "yaw", "stop")


@dataclass
class NoiseConfig:
    """The standard deviation of each channel over the full flow, in normalized actions from -1 to 1."""

    level: float = 0.1  # both horizontal channels
    vertical: float = 0.1
    yaw: float = 0.1
    stop: float = 0.3

    def __post_init__(self) -> None:
        require_positive(self, *CHANNELS)


@dataclass
class TransitionConfig:
    """The keys of a flow RL stage that define its stochastic sampler."""

    flow_times: list[float] = field(default_factory=lambda: [1.0, 0.05])  # the start time of each transition
    noise: NoiseConfig = field(default_factory=NoiseConfig)

    def __post_init__(self) -> None:
        is_decreasing = all(start > end for start, end in itertools.pairwise([*self.flow_times, 0]))
        require(
            self.flow_times[:1] == [1] and is_decreasing,
            f"flow_times is {self.flow_times}, but it must fall from 1 strictly monotonically and stay above 0.",
        )


class StochasticFlowSampler:
    """Samples the flow of `head` with the transitions of `config`, and evaluates their densities.

    Only the first `executed_count` waypoints get noise. The others do not affect the rollout, so their noise would
    only add variance to the gradient.
    """

    def __init__(self, config: TransitionConfig, head: FlowHead, executed_count: int) -> None:
        self.head = head
        self.time_intervals = list(itertools.pairwise([*config.flow_times, 0.0]))
        self.channels = ["level", "level", "vertical", *["yaw"] * head.config.yaw, "stop"]
        active_channels = head.range.active_channels
        durations = active_channels.new_tensor([start - end for start, end in self.time_intervals])
        channel_stds = active_channels.new_tensor([getattr(config.noise, name) for name in self.channels])
        self.stds = durations.sqrt()[:, None, None] * channel_stds
        is_executed = torch.arange(head.noise_shape[0], device=active_channels.device) < executed_count
        self._executed_mask = active_channels * is_executed[:, None]

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of the noise of one decision: for the source sample, and for each transition."""
        return (len(self.time_intervals) + 1, *self.head.noise_shape)

    def build_noise_mask(self, channels: Collection[str] = CHANNELS) -> Float[Tensor, "horizon channels"]:
        """Return 1 for each element of a chunk that gets noise when `channels` are explored, and 0 elsewhere."""
        return self._executed_mask * self._executed_mask.new_tensor([name in channels for name in self.channels])

    def sample(
        self, expert: ActionExpert, context: Context, noise: DenoisingPath, noise_mask: NoiseMask
    ) -> DenoisingPath:
        """Integrate `expert` on `context`, and add the standard normal `noise`, scaled, where `noise_mask` is 1."""
        head = self.head
        conditioning = expert.build_conditioning(context)
        path = [head.build_source(head.prior(context) if head.prior else None, noise[:, 0])]
        for index, std in enumerate(self.stds):
            mean = self._compute_mean(expert, path[-1], index, conditioning)
            path.append(mean + std * noise_mask * noise[:, index + 1])
        return torch.stack(path, dim=1)

    def compute_means(self, expert: ActionExpert, context: Context, path: DenoisingPath) -> TransitionMeans:
        """Return the mean of each transition of `path` under `expert`, conditioned on `context`."""
        conditioning = expert.build_conditioning(context)
        means = [self._compute_mean(expert, path[:, index], index, conditioning) for index in range(len(self.stds))]
        return torch.stack(means, dim=1)

    def compute_log_probs(
        self, means: TransitionMeans, path: DenoisingPath, noise_mask: NoiseMask
    ) -> Float[Tensor, "batch transitions"]:
        """Return the Gaussian log-density of each transition of `path` around `means`, summed over `noise_mask`."""
        z_scores = (path[:, 1:] - means) / self.stds
        log_densities = -z_scores.square() / 2 - (self.stds * math.sqrt(math.tau)).log()
        return (log_densities * noise_mask[:, None]).sum((2, 3))

    def compute_kl(
        self, means: TransitionMeans, reference_means: TransitionMeans
    ) -> Float[Tensor, "batch transitions"]:
        """Return the KL divergence between the transitions with `means` and with `reference_means`.

        It treats the full chunk as noisy, so that it also regularizes the waypoints that are not executed.
        """
        return (((means - reference_means) / self.stds).square() / 2 * self.head.range.active_channels).sum((2, 3))

    def _compute_mean(
        self, expert: ActionExpert, actions: Tensor, index: int, conditioning: ExpertConditioning
    ) -> Tensor:
        start_time, end_time = self.time_intervals[index]
        flow_times = actions.new_full(actions.shape[:2], start_time)
        step_sizes = (start_time - end_time) * self.head.range.active_channels
        return expert.apply_euler_step(actions, flow_times, conditioning, step_sizes)
