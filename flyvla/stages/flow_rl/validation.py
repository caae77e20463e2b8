"""Selects the validation episodes of flow RL, which may need simulators and may come from the training split."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flyvla.datamodules.source import Source, sample_stratified
from flyvla.episode import Episode
from flyvla.errors import require, require_positive
from flyvla.protocols import ScoringProtocol
from flyvla.stages.flow_rl.scenes import get_simulator_key, select_episodes_with_worlds
from flyvla.stages.validation import DEFAULT_SPLIT, RolloutValidator, ValidationConfig

# The largest fraction of the training episodes that is held out when the data have no validation split.
MAX_HELD_OUT_FRACTION = 0.1


@dataclass
class RolloutValidationConfig(ValidationConfig):
    """Flow RL's `held_out` section."""

    splits: list[str] = field(default_factory=lambda: [DEFAULT_SPLIT])
    episodes: int = 100  # of each split
    keep_best: str | None = "val/sr"

    def __post_init__(self) -> None:
        require_positive(self, "episodes")
        require(self.splits, "splits is empty. To keep the last weights without validation, set held_out to null.")
        super().__post_init__()

    def get_loss_split(self) -> str:
        """Return the first of `splits`."""
        return self.splits[0]


def create_rollout_validator(
    config: RolloutValidationConfig,
    source: Source,
    training_episodes: Sequence[Episode],
    protocol: ScoringProtocol,
    head_name: str,
) -> RolloutValidator:
    """Return a validator of `head_name` on `config.splits` of `source`, scored by `protocol`.

    If `source` has no `val` split, some of `training_episodes` are held out instead.
    """
    episodes: list[Episode] = []
    held_out_episodes: list[Episode] = []
    for split in config.splits:
        if split == DEFAULT_SPLIT and split not in source.splits:
            held_out_episodes = _hold_out_episodes(training_episodes, config.episodes)
            episodes += held_out_episodes
        else:
            source.require_split(split)
            episodes += source.sample(split, config.episodes, 0)
    require(episodes, f"There are no episodes in {' or '.join(config.splits)} to validate the policy on.")
    episodes, worlds = select_episodes_with_worlds(source, episodes, "validation")
    return RolloutValidator(
        episodes=sorted(episodes, key=lambda episode: get_simulator_key(episode, worlds)),
        worlds=worlds,
        protocol=protocol,
        head_name=head_name,
        batch_size=config.batch_size,
        held_out_episodes=held_out_episodes,
    )


def _hold_out_episodes(episodes: Sequence[Episode], max_count: int) -> list[Episode]:
    require(
        len(episodes) > 1,
        f'The data have no "{DEFAULT_SPLIT}" split and only one training episode with a world, so none can be '
        "held out. Add episodes, or set the stage's held_out to null.",
    )
    return sample_stratified(episodes, min(max_count, max(1, int(MAX_HELD_OUT_FRACTION * len(episodes)))), 0)
