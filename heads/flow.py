"""OpenFlyV2's flow-matching head (sections 4.1, 4.4 and 4.7). Flow time is 1 at the source and 0 at the action."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from flyvla.errors import require, require_choice, require_fraction, require_positive
from flyvla.head import Chunk, Context, Head, HeadShape, Targets
from flyvla.heads.action_expert import ActionExpert
from flyvla.heads.action_normalizer import ActionNormalizer
from flyvla.heads.motion_prior import MotionPrediction, MotionPriorConfig, MotionStructuredPrior
from flyvla.waypoints import MotionPrototype


@dataclass
class FlowConfig:
    """The settings of `FlowHead`."""

    width: int = 256
    depth: int = 4
    heads: int = 4
    yaw: bool = False  # predict yaw as well, for data with turns in place or sideways motion
    steps: int = 1  # Euler steps at inference
    source_share: float = 0.5  # the fraction of training samples at flow time 1, where one-step inference runs
    prior: str = "gaussian"  # or motion
    motion: MotionPriorConfig = field(default_factory=MotionPriorConfig)
    max_committed: int = 0  # the maximum number of committed waypoints that a chunk can continue
    committed_share: float = 0.25  # the fraction of training samples with committed waypoints
    weight: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "width", "depth", "heads", "steps")
        require_fraction(self, "source_share", "committed_share")
        require_choice("prior", self.prior, ["gaussian", "motion"])
        require(self.width % self.heads == 0, f"width ({self.width}) must be a multiple of heads ({self.heads}).")


class FlowHead(Head):
    """Generates a chunk by integrating the action expert's velocity from a Gaussian or a motion prior."""

    Config = FlowConfig

    def __init__(self, config: FlowConfig, shape: HeadShape) -> None:
        super().__init__()
        require(
            0 <= config.max_committed < shape.horizon,
            f"A flow head's max_committed is {config.max_committed}, expected 0 to {shape.horizon - 1}.",
        )
        self.config = config
        axes = 4 if config.yaw else 3
        self.noise_shape: tuple[int, int] = (shape.horizon, axes + 1)
        self.max_committed = config.max_committed
        self.queries = nn.Parameter(0.02 * torch.randn(1, shape.width))  # the paper's motion token
        self.range = ActionNormalizer(axes)
        self.expert = ActionExpert(shape, channels=axes + 1, width=config.width, depth=config.depth, heads=config.heads)
        self.prior = MotionStructuredPrior(config.motion, shape, config.width) if config.prior == "motion" else None

    def fit(self, chunks: Iterable[Chunk]) -> None:
        """Fit the action range and the motion prior, if there is one, to `chunks`."""
        chunks = list(chunks)
        self.range.fit(chunks)
        if self.prior:
            self.prior.fit(chunks)

    @torch.no_grad()
    def widen(self, chunks: Iterable[Chunk]) -> None:
        """Extend the action range to `chunks`, without changing the predictions."""
        # The expert's input and output for a constant channel are untrained. Zero them to keep its old value.
        channels = self.range.widen(chunks).nonzero()[:, 0]
        self.expert.action_in.weight[:, channels] = 0
        self.expert.action_out.weight[channels] = 0
        self.expert.action_out.bias[channels] = 0

    def losses(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return the flow-matching loss of `context` against `targets` (equations 3 and 4), on uncommitted entries."""
        actions = self.range.normalize(targets.chunk)
        motion = self.prior(context) if self.prior else None
        source = self.build_source(motion, torch.randn_like(actions)).detach()
        tau = self.sample_time(actions)
        committed = self.sample_committed(actions)
        # Committed waypoints stay clean, so the expert learns to continue them.
        tau = tau.masked_fill(committed, 0.0)
        noisy = torch.lerp(actions, source, tau[..., None])
        error = self.expert(noisy, tau, self.expert.build_conditioning(context)) - (source - actions)
        loss_mask = self.range.active_channels * ~committed[..., None]
        losses = {"velocity": ((error.square() * loss_mask).sum((1, 2)) / loss_mask.sum((1, 2))).sum()}
        if self.prior and motion:
            losses |= self.prior.compute_losses(motion, targets.chunk)
        return losses

    def predict(self, context: Context, noise: Tensor) -> Chunk:
        """Integrate the flow from `noise` to a chunk, given `context` (equation 5)."""
        conditioning = self.expert.build_conditioning(context)
        steps = self.config.steps
        committed = context.committed
        actions = self.build_source(self.prior(context) if self.prior else None, noise)
        generated = torch.ones_like(noise[..., :1])
        if committed:
            generated = generated * ~committed.mask[..., None]
            committed_actions = self.range.normalize(Chunk(committed.waypoints, torch.zeros_like(noise[..., 0])))
            actions = torch.lerp(committed_actions * self.range.active_channels, actions, generated)
        for step in range(steps):
            tau = (1 - step / steps) * generated[..., 0]
            actions = self.expert.apply_euler_step(
                actions, tau, conditioning, self.range.active_channels * generated / steps
            )
        return self.range.denormalize(actions, committed)

    def build_source(self, motion: MotionPrediction | None, noise: Tensor) -> Float[Tensor, "batch horizon channels"]:
        """Return the paper's z for `motion` and `noise`. Stop and yaw are standard normal under either prior."""
        if self.prior and motion:
            steps = self.prior.sample(motion, noise[..., :3])
            noise = torch.cat([self.range.normalize_steps(steps), noise[..., 3:]], dim=-1)
        return noise * self.range.active_channels

    def sample_time(self, actions: Tensor) -> Float[Tensor, "batch horizon"]:
        """Sample a flow time for each row of `actions`: 1 with probability `source_share`, and otherwise uniform."""
        uniform = torch.rand_like(actions[:, :1, 0]).expand(actions.shape[:2])
        return (uniform / max(1 - self.config.source_share, 1e-9)).clamp(max=1.0)

    def sample_committed(self, actions: Tensor) -> Bool[Tensor, "batch horizon"]:
        """Sample the mask of `actions` that would be executed while this chunk is computed (section 4.7)."""
        delays = torch.zeros_like(actions[:, :1, 0])
        if self.max_committed:
            delayed = torch.rand_like(delays) < self.config.committed_share
            delays = torch.randint_like(delays, 1, self.max_committed + 1) * delayed
        return torch.arange(actions.shape[1], device=actions.device) < delays

    def prototypes(self) -> list[MotionPrototype]:
        """Return the motion prior's prototypes, if the head has that prior."""
        return self.prior.prototypes() if self.prior else []
