"""`flyvla score`: match each record of a trajectory file to its split, episode and protocol, and score it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from flyvla.config.evaluation import DEFAULT_EPISODE_COUNT, MAX_EPISODE_COUNT, EvalConfig
from flyvla.datamodules.source import Source
from flyvla.episode import Episode
from flyvla.errors import UserError, require
from flyvla.evaluation.metrics import summarize_scores
from flyvla.evaluation.trajectory_files import TrajectoryRecord, compute_episode_scores, summarize_scored_episodes
from flyvla.protocols import DEFAULT_PROTOCOL, PROTOCOLS, EpisodeScore, Trajectory

GENERATED_ID_PATTERN = re.compile(r"(?P<split>.+)-(?P<seed>[0-9]{1,20})-(?P<index>[0-9]{5,20})")


@dataclass(frozen=True)
class MatchedSplit:
    """The trajectories that belong to the split `name`."""

    name: str
    episodes: list[Episode]  # includes the episode of every trajectory
    trajectories: list[Trajectory]
    episode_count: int  # includes episodes without a trajectory


def score_records(
    source: Source, config: EvalConfig, records: Sequence[TrajectoryRecord], protocol: str | None = None
) -> dict[str, Any]:
    """Score `records` on the episodes of `source`, and return the metrics overall and by split.

    `protocol` defaults to the one in `records`, then to `config.protocol`, then to the dataset's.
    `missing` counts only the episodes of splits that have at least one trajectory.
    """
    splits = list(_match_splits(source, config, records))
    if protocol is None:
        protocols = {record.protocol for record in records if record.protocol} or {
            config.protocol or source.get_split_info(split.name).protocol or DEFAULT_PROTOCOL for split in splits
        }
        require(
            len(protocols) == 1,
            f"The trajectories have the protocols {sorted(protocols)}, expected one. Select it with --protocol.",
        )
        (protocol,) = protocols
    scored_by_split: dict[str, list[tuple[Episode, EpisodeScore]]] = {split.name: [] for split in splits}
    episode_counts = dict.fromkeys(scored_by_split, 0)
    for split in splits:
        scored_by_split[split.name] += compute_episode_scores(split.episodes, split.trajectories, protocol)
        episode_counts[split.name] += split.episode_count
    scored_episodes = [pair for pairs in scored_by_split.values() for pair in pairs]
    stationary_scores = [
        PROTOCOLS[protocol].score(episode, Trajectory(episode.id, episode.reference_path[:1], stopped=True))
        for episode, _ in scored_episodes
    ]
    return {
        "protocol": protocol,
        **summarize_scored_episodes(scored_episodes, sum(episode_counts.values())),
        "controls": {"stationary": summarize_scores(stationary_scores)},
        "by_split": {
            name: summarize_scored_episodes(pairs, episode_counts[name]) for name, pairs in scored_by_split.items()
        },
    }


def _match_splits(source: Source, config: EvalConfig, records: Sequence[TrajectoryRecord]) -> Iterator[MatchedSplit]:
    # A generated episode's id encodes its split, seed and index, so `records` need not match the recipe's `eval`.
    generated: dict[tuple[str, int], list[Trajectory]] = {}
    unmatched = []
    is_unbounded = cache(lambda name: name in source.splits and source.get_split_info(name).episode_count is None)
    for record in records:
        match = GENERATED_ID_PATTERN.fullmatch(record.trajectory.id)
        if match and is_unbounded(match["split"]):
            generated.setdefault((match["split"], int(match["seed"])), []).append(record.trajectory)
        else:
            unmatched.append(record)
    for (name, seed), trajectories in generated.items():
        max_index = max(int(trajectory.id.rpartition("-")[2]) for trajectory in trajectories)
        require(
            max_index < MAX_EPISODE_COUNT,
            f"A trajectory id has the episode index {max_index:,}, expected under {MAX_EPISODE_COUNT:,}.",
        )
        yield MatchedSplit(
            name=name,
            episodes=source.sample(name, max_index + 1, seed),
            trajectories=trajectories,
            episode_count=max(max_index + 1, config.episodes or DEFAULT_EPISODE_COUNT),
        )

    scan_errors = []
    # The training split is searched last, because it is the slowest to read.
    for name in sorted(source.splits, key=lambda name: (name not in config.splits, name == "train")):
        candidates = [record for record in unmatched if record.split == name or record.split not in source.splits]
        if not candidates:
            continue
        try:
            episodes = source.scan_split(name).episodes
        except UserError as error:
            # Users may download only some splits, so an unreadable split matters only if a record stays unmatched.
            scan_errors.append(f" Split {name} was not searched: {error}")
            continue
        episode_ids = {episode.id for episode in episodes}
        if matched := dict.fromkeys(record for record in candidates if record.trajectory.id in episode_ids):
            yield MatchedSplit(
                name=name,
                episodes=episodes,
                trajectories=[record.trajectory for record in matched],
                episode_count=len(episodes),
            )
            unmatched = [record for record in unmatched if record not in matched]
    if unmatched:
        raise UserError(f'Trajectory id "{unmatched[0].trajectory.id}" matches no episode.{"".join(scan_errors)}')
