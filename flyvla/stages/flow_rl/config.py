"""The keys of a stage with `objective: flow_rl`."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from flyvla.config.limits import MAX_BATCH_SIZE, MAX_EPOCHS, MAX_STEPS
from flyvla.errors import require, require_at_most, require_choice, require_positive
from flyvla.protocols import PROTOCOLS
from flyvla.stages.flow_rl.task_sampler import START_TYPES, StartStateConfig
from flyvla.stages.flow_rl.terms import DEFAULT_WEIGHTS
from flyvla.stages.flow_rl.transitions import CHANNELS, TransitionConfig
from flyvla.stages.flow_rl.validation import RolloutValidationConfig
from flyvla.stages.optimizer import OptimizerConfig


@dataclass
class FlowRlConfig(TransitionConfig):
    """A round collects `group_size` rollouts of each of `batch_size` tasks, then takes `updates * epochs` steps."""

    tasks: int = 4000
    group_size: int = 4
    batch_size: int = 16
    updates: int = 2  # minibatches into which a round's decisions are split
    epochs: int = 2  # over a round's decisions
    micro_batch_size: int = 64  # decisions per forward pass of the expert
    clip: float = 0.2
    beta: float = 0.001
    head: str | None = None  # by default the first that predicts waypoints
    protocol: str = "openflyv2"
    scene_cycles: int = 4  # passes over the scenes that need a simulator
    starts: StartStateConfig = field(default_factory=StartStateConfig)
    # Sets of channels for each start type. A task samples one set, and only its channels get noise.
    explores: dict[str, list[list[str]]] = field(
        default_factory=lambda: {start_type: [list(CHANNELS)] for start_type in START_TYPES}
    )
    rewards: dict[str, Any] = field(
        default_factory=lambda: {name: {"weight": weight} for name, weight in DEFAULT_WEIGHTS.items()}
    )
    held_out: RolloutValidationConfig | None = field(default_factory=RolloutValidationConfig)
    optimiser: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(lr=1e-5, weight_decay=0.0))

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "tasks", "batch_size", "updates", "epochs", "micro_batch_size", "clip", "scene_cycles")
        require_at_most(self, "tasks", MAX_STEPS)
        require_at_most(self, "batch_size", MAX_BATCH_SIZE)
        require_at_most(self, "updates", MAX_STEPS)
        require_at_most(self, "epochs", MAX_EPOCHS)
        require(self.group_size >= 2, f"group_size is {self.group_size}, expected at least 2 rollouts to compare.")
        require(0 <= self.beta < math.inf, f"beta is {self.beta}, expected 0 or more.")
        require_choice("protocol", self.protocol, PROTOCOLS)
        for start_type, channel_sets in self.explores.items():
            require_choice("start type", start_type, START_TYPES)
            require(
                channel_sets and all(channel_sets),
                f"explores.{start_type} has no channel, so its rollouts would be identical.",
            )
            for channel in itertools.chain(*channel_sets):
                require_choice("channel", channel, CHANNELS)
        rollout_count = self.batch_size * self.group_size
        require(
            self.updates <= rollout_count,
            f"updates is {self.updates}, more than the {rollout_count} rollouts of a round.",
        )
