"""Selecting the episodes and the protocol of each evaluated split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flyvla.config.evaluation import DEFAULT_EPISODE_COUNT, EvalConfig
from flyvla.console import console
from flyvla.datamodules.source import Source
from flyvla.datamodules.validation import DatasetIssue, DatasetScanResult
from flyvla.episode import Episode
from flyvla.errors import UserError, require, require_choice
from flyvla.protocols import ScoringProtocol, select_protocol
from flyvla.runtime.preprocessor import Preprocessor
from flyvla.storage.trained_episodes import TrainedEpisodes

INSTRUCTION_TOO_LONG = "instruction_too_long"
NOT_SAMPLED = "not_sampled"
TRAINED_ON = "trained_on"


@dataclass(frozen=True)
class EvalSplit:
    """The episodes of the split `name` that are evaluated, and the reasons for excluding the others."""

    name: str
    protocol: ScoringProtocol
    episodes: list[Episode]
    sample_count: int  # as passed to `Source.sample`
    issues: list[DatasetIssue]  # of the excluded episodes
    unsampled_count: int  # valid episodes beyond eval.episodes

    def summarize_omissions(self) -> dict[str, Any]:
        """Return the number of excluded episodes by category, and the cause for each invalid episode."""
        summary = DatasetScanResult(episodes=[], issues=self.issues).to_dict()
        unsampled = {NOT_SAMPLED: self.unsampled_count} if self.unsampled_count else {}
        return {"left_out": summary["problems"] | unsampled, "faulty": summary["faulty"]}


def select_splits(
    source: Source, config: EvalConfig, preprocessors: Sequence[Preprocessor], trained_episodes: TrainedEpisodes
) -> list[EvalSplit]:
    """Sample each of `config.splits` from `source`, and return those with a valid episode in `config.scenes`.

    An episode is excluded if its instruction is too long for one of `preprocessors`, or if it is in
    `trained_episodes` and the split is not a training split.
    """
    if not trained_episodes.complete:
        console.print(
            "The policy was trained, at least in part, before flyvla recorded training episodes. If episodes were "
            "added since, or data.split_method differs, a held-out split may contain training episodes."
        )
    splits = [
        _select_split(source, name, config=config, preprocessors=preprocessors, trained_episodes=trained_episodes)
        for name in dict.fromkeys(config.splits)
    ]
    split_names = " or ".join(config.splits)
    sampled_scenes = {episode.scene for split in splits for episode in split.episodes}
    if missing_scenes := [scene for scene in config.scenes if scene not in sampled_scenes]:
        sample_count = config.episodes or DEFAULT_EPISODE_COUNT
        known_scenes = {
            episode.scene for split in splits for episode in source.sample(split.name, sample_count, config.seed)
        }
        require_choice(f"scene of {split_names}:", missing_scenes[0], known_scenes)
        raise UserError(f"No episode of scene {missing_scenes[0]} was sampled. Increase eval.episodes.")
    require(sampled_scenes, f"The dataset has no usable episode in {split_names}.")
    for split in splits:
        if not split.episodes:
            console.print(
                f"{split.name} is not evaluated: it has no usable episode in the selected or downloaded scenes."
            )
    return [split for split in splits if split.episodes]


def _select_split(
    source: Source,
    name: str,
    config: EvalConfig,
    preprocessors: Sequence[Preprocessor],
    trained_episodes: TrainedEpisodes,
) -> EvalSplit:
    info = source.get_split_info(name, config.scenes)
    sample_count = config.episodes or info.episode_count or DEFAULT_EPISODE_COUNT
    sampled_episodes = source.sample(name, sample_count, config.seed, config.scenes)
    issues = []
    for episode in sampled_episodes:
        try:
            for preprocessor in preprocessors:
                preprocessor.tokenize_episode_instruction(episode)
        except UserError as error:
            if not source.lenient:
                raise
            issues.append(DatasetIssue(episode.id, episode.scene, INSTRUCTION_TOO_LONG, str(error.__cause__ or error)))
    issues += _find_trained_episodes(name, sampled_episodes, trained_episodes)
    scan_result = DatasetScanResult(episodes=sampled_episodes, issues=issues)
    if issues:
        console.print(f"Excluded from {name}: {scan_result.format_issues(1)}")
    return EvalSplit(
        name=name,
        protocol=select_protocol(config.protocol, info.protocol),
        episodes=scan_result.valid_episodes,
        sample_count=sample_count,
        issues=[*info.issues, *issues],
        unsampled_count=info.episode_count - len(sampled_episodes) if info.episode_count else 0,
    )


def _find_trained_episodes(
    split: str, episodes: Sequence[Episode], trained_episodes: TrainedEpisodes
) -> list[DatasetIssue]:
    # In a mixture, the training split of each source is named SOURCE/train.
    if split.rpartition("/")[2] == "train":
        return []
    cause = "the policy or the baseline was trained on it"
    issues = [
        DatasetIssue(episode.id, episode.scene, TRAINED_ON, cause)
        for episode in episodes
        if episode in trained_episodes
    ]
    require(
        not issues or len(issues) < len(episodes),
        f"The policy or the baseline was trained on all {len(episodes):,} episodes sampled from {split}. "
        "Hold out other episodes, or score the training split with eval.splits=[train].",
    )
    return issues
