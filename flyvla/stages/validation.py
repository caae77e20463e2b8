"""A stage's `held_out` section, and closed-loop validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flyvla.config.limits import MAX_EPISODES
from flyvla.distributed import DistributedContext
from flyvla.episode import Episode
from flyvla.errors import require, require_at_most, require_choice, require_positive
from flyvla.evaluation.rollout import roll_out_pilot
from flyvla.policy.model import Policy
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.protocols import FAILURES, ScoringProtocol
from flyvla.stages.metric_means import MetricMeans
from flyvla.worlds import World

DEFAULT_SPLIT = "val"
MONITORED_METRICS = ("val/loss", "val/sr")


@dataclass
class ValidationConfig:
    """The keys that every stage's `held_out` section has."""

    samples: int = 256  # for the losses
    episodes: int = 32  # for the closed-loop metrics; 0 disables them
    times: int = 4  # validation runs at even intervals, the last at the end of the stage
    batch_size: int = 50  # episodes that are rolled out at once
    keep_best: str | None = None  # the metric whose best weights the stage ends with; by default it keeps the last

    def __post_init__(self) -> None:
        require_positive(self, "samples", "times", "batch_size")
        require_at_most(self, "samples", MAX_EPISODES)
        require_at_most(self, "episodes", MAX_EPISODES)
        require(self.episodes >= 0, f"episodes is {self.episodes}, expected 0 or more.")
        require_choice("keep_best", self.keep_best or MONITORED_METRICS[0], MONITORED_METRICS)
        require(self.episodes or self.keep_best != "val/sr", "keep_best=val/sr needs episodes of 1 or more.")

    def get_loss_split(self) -> str:
        """Return the split on which the losses are computed."""
        return DEFAULT_SPLIT


@dataclass
class SplitValidationConfig(ValidationConfig):
    """Validation on one split."""

    split: str = DEFAULT_SPLIT

    def get_loss_split(self) -> str:
        """Return `split`."""
        return self.split


@dataclass(frozen=True)
class RolloutValidator:
    """Rolls out whole episodes as evaluation does, with no exploration noise."""

    episodes: Sequence[Episode]
    worlds: Mapping[str, World]
    protocol: ScoringProtocol
    head_name: str | None
    batch_size: int
    # Training episodes that replace a missing validation split. The stage does not train on them.
    held_out_episodes: Sequence[Episode] = ()

    def compute_metrics(self, policy: Policy, distributed: DistributedContext) -> dict[str, float]:
        """Return the SR and NE of `policy` and the percentage of each failure, over all ranks of `distributed`."""
        rollouts = roll_out_pilot(
            create_torch_pilot(policy, self.head_name),
            self.episodes[distributed.rank_slice],
            self.worlds,
            batch_size=self.batch_size,
            seed=0,
            description="Validating",
            protocol=self.protocol,
        )
        scores = [self.protocol.score(rollout.episode, rollout.flight) for rollout in rollouts]
        outcome_by_metric = {"sr": "success"} | {failure.replace(" ", "_"): failure for failure in FAILURES}
        means = MetricMeans(distributed)
        means.update({"ne": [score.navigation_error for score in scores]})
        for name, outcome in outcome_by_metric.items():
            means.update({name: [100.0 * (score.outcome == outcome) for score in scores]})
        return means.compute()
