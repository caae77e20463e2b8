"""An on-disk cache of per-episode results, from which an interrupted evaluation resumes."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from flyvla.console import console
from flyvla.distributed import SINGLE_PROCESS, DistributedContext
from flyvla.episode import Episode
from flyvla.runtime.pilot import Pilot
from flyvla.storage.cache import compute_hash
from flyvla.storage.files import write_file_atomically

T = TypeVar("T")
CACHE_DIRECTORY_NAME = ".unfinished-evaluation"


@dataclass(frozen=True)
class EpisodeResultCache:
    """Stores one file per result under `output_directory`, which all ranks of `distributed` must be able to access."""

    output_directory: Path
    distributed: DistributedContext = SINGLE_PROCESS

    def load_or_compute(
        self,
        pilot: Pilot,
        episodes: Sequence[Episode],
        get_cache_key: Callable[[Episode], object],
        result_type: type[T],
        compute_results: Callable[[list[Episode]], Iterable[T]],
    ) -> list[T]:
        """Return one `result_type` for each of `episodes`, and compute only those that are not cached.

        `get_cache_key` returns everything besides `pilot` and the episode that a result depends on.
        `compute_results` yields the results of the episodes that it receives, in order. Each is saved immediately.
        Every rank computes one shard of `episodes`, and returns the results of all ranks.
        """
        # A pilot without a fingerprint gets a random one, so that its results are never reused.
        pilot_fingerprint = pilot.fingerprint or self.distributed.all_gather(uuid.uuid4())[0]
        key_prefix = (pilot_fingerprint, pilot.head, result_type.__name__)
        directory = self.output_directory / CACHE_DIRECTORY_NAME
        paths = [
            directory / compute_hash(key_prefix, episode.fingerprint, get_cache_key(episode)) for episode in episodes
        ]
        shard = list(zip(episodes, paths, strict=True))[self.distributed.rank_slice]
        pending = [(episode, path) for episode, path in shard if not path.exists()]
        if cached_count := len(episodes) - sum(self.distributed.all_gather(len(pending))):
            console.print(f"Resuming: {cached_count:,} of {len(episodes):,} episodes are cached.")
        results = compute_results([episode for episode, _ in pending])
        for result, (_, path) in zip(results, pending, strict=True):
            with write_file_atomically(path) as temp_path:
                temp_path.write_bytes(msgspec.msgpack.encode(result, enc_hook=_encode_array))
        # A barrier: every rank must have written its shard before any rank reads.
        self.distributed.all_gather("written")
        return [msgspec.msgpack.decode(path.read_bytes(), type=result_type, dec_hook=_decode_array) for path in paths]

    def clear(self) -> None:
        """Delete the cache. Call it after the result files are written, so that a rerun evaluates again."""
        shutil.rmtree(self.output_directory / CACHE_DIRECTORY_NAME, ignore_errors=True)


def _encode_array(value: Any) -> Any:
    return value.tolist()


def _decode_array(_: type, values: Any) -> Any:
    return np.array(values)
