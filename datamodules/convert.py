"""Conversion of recorded data to the Arrow store, at the policy's input size."""

import sys
from collections.abc import Sequence
from pathlib import Path

from flyvla.console import console
from flyvla.datamodules.arrow_store import is_up_to_date, read_episodes, write_episodes
from flyvla.datamodules.generation.base import GeneratedSource
from flyvla.datamodules.mixture import MixtureSource
from flyvla.datamodules.source import Source
from flyvla.datamodules.validation import DatasetScanResult
from flyvla.datamodules.views import choose_views, reproject_episodes
from flyvla.episode import Camera, Episode
from flyvla.errors import UserError, require
from flyvla.storage.manifest import DATASET


def import_episodes(
    source: Source,
    output_directory: Path,
    image_size: Sequence[int],
    splits: Sequence[str] = (),
    worker_count: int | None = None,
    replace: bool = False,
    inherited_views: Sequence[Camera] = (),
) -> dict[str, DatasetScanResult]:
    """Write one dataset per split of `source` under `output_directory`, and return the contents by split.

    Args:
        image_size: The (width, height) of the stored frames.
        splits: The splits to import. By default, all.
        worker_count: The number of encoding threads. By default, one per core.
        replace: Overwrite an existing dataset that has different contents.
        inherited_views: The views of the policy that training starts from.
    """
    require(
        not isinstance(source, GeneratedSource),
        "data.source is a generated source, expected a recorded one. Use `flyvla data generate` instead.",
    )
    require(
        not isinstance(source, MixtureSource),
        "data.source=mix cannot be imported. Import each source separately, and mix the stored datasets.",
    )
    episodes_by_split = _read_splits(source, splits)

    # As in training, frames are reprojected before they are downscaled, and the training split sets the first view.
    training_cameras = (episode.camera for episode in episodes_by_split.get("train", ()))
    all_cameras = (episode.camera for episodes in episodes_by_split.values() for episode in episodes)
    views = choose_views(training_cameras, inherited_views, image_size) or inherited_views
    views = choose_views(all_cameras, views, image_size)
    reprojected = {
        split: reproject_episodes(episodes, views, image_size) for split, episodes in episodes_by_split.items()
    }

    pending_splits = [
        split
        for split, episodes in reprojected.items()
        if not is_up_to_date(output_directory / split, episodes, image_size)
    ]
    for split in pending_splits:
        require(
            replace or not DATASET.is_format_directory(output_directory / split),
            f"{output_directory / split} contains different episodes or a different image size. "
            "Pass a different --out, or add --replace.",
        )
    for split in pending_splits:
        write_episodes(
            output_directory / split,
            reprojected[split],
            image_size=image_size,
            worker_count=worker_count,
            lenient=source.lenient,
        )
    return {split: read_episodes(output_directory / split) for split in reprojected}


def _read_splits(source: Source, requested_splits: Sequence[str]) -> dict[str, list[Episode]]:
    episodes_by_split = {}
    for split in requested_splits or source.splits:
        try:
            episodes = list(source.filmed(split, sys.maxsize, 0))
            require(episodes, f"Split {split} has no valid episode.")
            episodes_by_split[split] = episodes
        except UserError as error:
            # Users often download only some scenes and files of a public dataset.
            if requested_splits or not source.lenient or split == "train":
                raise
            console.print(f"Skipping split {split}. {error}")
    return episodes_by_split
