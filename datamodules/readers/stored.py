"""The reader of datasets written by `flyvla data import`, `flyvla data generate` or `write_episodes`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from flyvla.datamodules.arrow_store import read_episodes
from flyvla.datamodules.readers.recorded import Recorded, RecordedConfig
from flyvla.datamodules.validation import DatasetIssue
from flyvla.episode import Episode
from flyvla.errors import require
from flyvla.storage.manifest import DATASET


@dataclass
class ArrowStoreConfig(RecordedConfig):
    """The `data` section of `source: stored`."""

    root: str = ""  # contains one dataset directory per split
    splits: dict[str, str] = field(default_factory=dict)  # the dataset directory of each additional split


class ArrowStoreReader(Recorded):
    """Reads one stored dataset per split."""

    Config = ArrowStoreConfig

    def __init__(self, config: ArrowStoreConfig) -> None:
        super().__init__(config)
        entries = sorted(config.root_directory.glob("[!.]*")) if config.root else []
        self._directories = {entry.name: entry for entry in entries if DATASET.is_format_directory(entry)}
        self._directories |= {split: Path(directory).expanduser() for split, directory in config.splits.items()}
        self.splits = list(self._directories)
        require(
            self.splits,
            "No stored dataset was found. Set data.root to a directory with one dataset per split, "
            "or data.splits.NAME to a dataset directory.",
        )

    def find(self, split: str) -> Iterator[Episode | DatasetIssue]:
        """Yield the stored episodes and issues of `split`."""
        result = read_episodes(self._directories[split])
        yield from result.episodes
        yield from result.issues
