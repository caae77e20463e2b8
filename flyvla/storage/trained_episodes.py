"""Digests of a policy's training episodes, so that evaluation can exclude them from held-out splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flyvla.config.stored_recipe import read_stored_recipe
from flyvla.config.trees import flatten_tree
from flyvla.episode import Episode
from flyvla.storage.cache import compute_hash
from flyvla.storage.files import read_json, write_json
from flyvla.storage.manifest import BUNDLE, POLICY

TRAINED_EPISODES_FILE = "trained_episodes.json"
DIGEST_LENGTH = 16


@dataclass(frozen=True)
class TrainedEpisodes:
    """A set of episodes. An episode matches by its poses and id, or, if it was renamed, its poses and instruction."""

    digests: frozenset[str] = frozenset()
    # False if the policy was trained on automatic splits under format version 1, which did not record episodes.
    complete: bool = True

    @staticmethod
    def from_episodes(episodes: Sequence[Episode]) -> "TrainedEpisodes":
        """Return the set that contains `episodes`."""
        digest_pairs = [_compute_digests(episode) for episode in episodes]
        instruction_counts = Counter(instruction_digest for _, instruction_digest in digest_pairs)
        # If several episodes have the same scripted path and instruction, that digest does not identify one of them.
        unique_digests = {digest for digest, count in instruction_counts.items() if count == 1}
        return TrainedEpisodes(frozenset(unique_digests | {id_digest for id_digest, _ in digest_pairs}))

    @staticmethod
    def read(directory: Path) -> "TrainedEpisodes":
        """Read the training episodes of the policy or the bundle in `directory`."""
        directory_format = BUNDLE if BUNDLE.is_format_directory(directory) else POLICY
        with directory_format.open(directory, verify=[TRAINED_EPISODES_FILE]) as index:
            if TRAINED_EPISODES_FILE in index["sha256"]:
                stored = read_json(directory / TRAINED_EPISODES_FILE)
                return TrainedEpisodes(digests=frozenset(stored["digests"]), complete=stored["complete"])
        keys = {path[-1] for path in flatten_tree(read_stored_recipe(directory))}
        return TrainedEpisodes(complete="split_by" not in keys)

    def write(self, directory: Path) -> None:
        """Write the digests to `TRAINED_EPISODES_FILE` in `directory`."""
        write_json(directory / TRAINED_EPISODES_FILE, {"complete": self.complete, "digests": sorted(self.digests)})

    def __or__(self, other: "TrainedEpisodes") -> "TrainedEpisodes":
        return TrainedEpisodes(digests=self.digests | other.digests, complete=self.complete and other.complete)

    def __contains__(self, episode: Episode) -> bool:
        return not self.digests.isdisjoint(_compute_digests(episode))


def _compute_digests(episode: Episode) -> tuple[str, str]:
    """Return the digest of the poses with the id, and the digest of the poses with the instruction."""
    # The digests must not change on import, which may cast poses to float32, or when a mixture prefixes the id.
    poses = episode.poses.astype(np.float32).tobytes()
    id_digest = compute_hash("id", episode.id.rpartition("/")[2], poses)
    instruction_digest = compute_hash("instruction", episode.instruction, poses)
    return id_digest[:DIGEST_LENGTH], instruction_digest[:DIGEST_LENGTH]
