"""Alignment of the images or the video in a flight's directory with the rows of its pose table."""

import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

import numpy as np

from flyvla.datamodules.frame_loaders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, FileImages, VideoImages
from flyvla.datamodules.readers.pose_table import TIME_UNITS, PoseFormat
from flyvla.datamodules.video import VideoIndex, index_video
from flyvla.episode import ImageSequence
from flyvla.errors import UserError, require
from flyvla.geometry import Array
from flyvla.storage.csv_reader import CsvTable
from flyvla.storage.images import ImageDecodeError

# A row is matched with the nearest video frame only if their times differ by at most this.
MAX_LAG_SECONDS = 0.25


def align_frames(
    directory: Path, table: CsvTable, pose_format: PoseFormat
) -> tuple[Array, Callable[[Array], ImageSequence]] | None:
    """Match the frames in `directory` with the rows of `table`, whose times `pose_format` describes.

    Return the rows that have a frame, and a function that maps indices into those rows to their images. Return None
    if the flight has no frames.
    """
    entries = list_entries(directory)
    image_directory = entries.get("images", directory)
    image_paths = [path for name, path in list_entries(image_directory).items() if name.endswith(IMAGE_SUFFIXES)]
    video_paths = [path for name, path in entries.items() if name.endswith(VIDEO_SUFFIXES)]
    if "image" in table:
        # A table that was written on Windows has backslashes.
        names_by_row = {row: cell.replace("\\", "/") for row, cell in enumerate(table.columns["image"]) if cell}
        require(names_by_row, f"{table.path}: the column `image` is empty.")
        rows = np.array(list(names_by_row))
        paths = [
            _resolve_image_path(name, directory, image_directory, source_location=table.format_location(row))
            for row, name in names_by_row.items()
        ]
    elif len(video_paths) + bool(image_paths) > 1:
        raise UserError(f"{directory} has several videos, or both a video and images. Keep only one source of frames.")
    elif video_paths:
        video = index_video(video_paths[0])
        rows, frame_indices = _align_video(video, table, pose_format)
        return rows, lambda indices: VideoImages(video, frame_indices[indices])
    elif image_paths:
        require(
            _matches_row_count(len(image_paths), table),
            f"{image_directory} has {len(image_paths)} images for {len(table)} rows. "
            "Add a column `image` with the file name for each row.",
        )
        rows = np.arange(len(table))
        paths = [path.relative_to(directory) for path in _sort_frame_files(image_paths)]
    else:
        return None
    return rows, lambda indices: FileImages(str(directory), [str(paths[index]) for index in indices])


def list_entries(directory: Path) -> dict[str, Path]:
    """Return the non-hidden entries of `directory` by lowercase name, in natural order (9 before 10)."""
    visible = (path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return {path.name.lower(): path for path in sorted(visible, key=lambda path: _compute_sort_key(path.name))}


def _matches_row_count(frame_count: int, table: CsvTable) -> bool:
    """Return whether `table` has one row per frame. A truncated last row may or may not have a frame."""
    return 0 <= frame_count - len(table) <= table.truncated_row_count


def _sort_frame_files(files: list[Path]) -> list[Path]:
    """Sort by the numbers in each stem. A dot is a decimal point unless that gives equal keys, as in 1.1 and 1.10."""
    for number_pattern in (r"(\d+(?:\.\d+)?)", r"(\d+)"):
        files_by_key = {_compute_sort_key(file.stem, number_pattern): file for file in files}
        if len(files_by_key) == len(files):
            return [files_by_key[key] for key in sorted(files_by_key)]
    duplicate = min(set(files) - set(files_by_key.values()))
    raise UserError(
        f"{duplicate} has the same number as another image. Add a column `image` with the file name for each row."
    )


def _compute_sort_key(name: str, number_pattern: str = r"(\d+)") -> tuple[str | Decimal, ...]:
    tokens = re.split(number_pattern, name.lower())
    return tuple(Decimal(token) if index % 2 else token for index, token in enumerate(tokens))


def _resolve_image_path(name: str, directory: Path, image_directory: Path, source_location: str) -> Path:
    """Return the path of the image `name` relative to `directory`, looking there and then in `image_directory`."""
    for path in (Path(name), image_directory.relative_to(directory) / name):
        if (directory / path).is_file():
            return path
    raise ImageDecodeError(f"{source_location}: {directory / name} does not exist.")


def _align_video(video: VideoIndex, table: CsvTable, pose_format: PoseFormat) -> tuple[Array, Array]:
    """Return the rows of `table` that `video` covers, and the frame index of each."""
    frame_times = video.seconds
    if "time" not in table:
        require(
            _matches_row_count(len(frame_times), table),
            f"{video.path} has {len(frame_times)} frames for {len(table)} rows. Add a column `time`.",
        )
        return np.arange(len(table)), np.arange(len(table))
    logged_times = pose_format.read_seconds(table)
    video_start = pose_format.video_start
    start_time = logged_times[0] if video_start is None else video_start * TIME_UNITS[str(pose_format.time)]
    row_times = logged_times - start_time + frame_times[0]
    video_duration = np.ptp(frame_times)
    table_duration = np.ptp(logged_times)
    require(
        video_start is not None or abs(video_duration - table_duration) <= 1.0,
        f"{video.path} lasts {video_duration:.1f} s and {table.path.name} {table_duration:.1f} s, so they may not "
        "start together. Check the `time` unit, and declare video_start in the flight's flights.yaml.",
    )
    nearest_frames = np.interp(row_times, frame_times, np.arange(len(frame_times))).round().astype(int)
    # If several rows have the same nearest frame, only the row with the smallest lag gets it.
    lags = np.abs(frame_times[nearest_frames] - row_times)
    order = np.lexsort((lags, nearest_frames))
    rows = order[np.unique(nearest_frames[order], return_index=True)[1]]
    rows = rows[lags[rows] <= MAX_LAG_SECONDS]
    require(len(rows), f"{video.path} has no frame at any time in {table.path.name}. Check video_start.")
    return rows, nearest_frames[rows]
