"""The reader of OpenFly: annotation files, joined to the Hub's Parquet files or to directories of frames."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import parquet

from flyvla.actions import STEP_LENGTH, TURN_ANGLE
from flyvla.console import track_progress
from flyvla.datamodules.frame_loaders import IMAGE_SUFFIXES, FileImages, ParquetImages
from flyvla.datamodules.readers.annotated import (
    FORWARD,
    AnnotatedReader,
    AnnotatedReaderConfig,
    build_action_displacements,
    parse_finite_rows,
    validate_instruction,
)
from flyvla.datamodules.validation import ACTION_MISMATCH, PARSE_ERRORS, UNREADABLE_FRAMES, DatasetIssue
from flyvla.episode import Camera, Episode, Frames
from flyvla.errors import require
from flyvla.geometry import Array, compute_heading_vector, to_body, wrap_angle
from flyvla.storage.cache import DependencyTracker, load_or_compute
from flyvla.storage.files import read_json_array

TAKE_OFF = -1
LAND = -2
# An action is stored with the pose before its displacement, except LAND, which is stored with the pose after it.
ACTION_DISPLACEMENTS = {
    **build_action_displacements(horizontal_step=STEP_LENGTH, turn_angle=TURN_ANGLE, vertical_step=STEP_LENGTH),
    TAKE_OFF: (0, 0, STEP_LENGTH, 0),
    LAND: (0, 0, -STEP_LENGTH, 0),
}
# These action ids merge several forward steps, and are stored with the pose and frame of the last step.
MERGED_STEP_COUNTS = {8: 2, 9: 3}
REPLAY_TOLERANCE = 0.05  # meters and radians
HORIZONTAL_CAMERA = Camera(fov=np.pi / 2, pitch=0.0, width=1920, height=1080)
# OpenFly's evaluator tilts the camera for episodes whose path contains "high".
TILTED_CAMERA = replace(HORIZONTAL_CAMERA, pitch=-np.pi / 4)


@dataclass
class OpenFlyConfig(AnnotatedReaderConfig):
    """The `data` section of `source: openfly`."""

    annotations: dict[str, str | None] = field(
        default_factory=lambda: {split: f"Annotation/{split}.json" for split in ("train", "seen", "unseen")}
    )


class OpenFlyReader(AnnotatedReader):
    """Reads the OpenFly dataset in the layout of its download."""

    Config = OpenFlyConfig
    protocol = "openfly"
    no_frames_cause = "the episode has neither a Parquet file in traj/ nor a directory of frames"

    def find(self, split: str) -> list[Episode | DatasetIssue]:
        """Return the episodes and issues in the annotation file of `split`."""
        return read_annotations(self.get_annotation_path(split), self.config.root_directory)


def read_annotations(path: Path, root: Path | None = None) -> list[Episode | DatasetIssue]:
    """Return the episodes and issues in the annotation file `path`, with any frames that are under `root`.

    The result is cached until one of the files changes.
    """
    path = path.absolute()
    root = root and root.absolute()
    return load_or_compute(
        ("openfly", path, root), lambda track_dependency: list(_parse_annotations(path, root, track_dependency))
    )


def _parse_annotations(
    path: Path, root: Path | None, track_dependency: DependencyTracker
) -> Iterator[Episode | DatasetIssue]:
    format_error = f"{path} is not an OpenFly annotation file: expected a JSON array of records with an image_path."
    record = None
    for record in track_progress(read_json_array(track_dependency(path), format_error), f"Reading {path.name}"):
        require(isinstance(record, dict) and isinstance(record.get("image_path"), str), format_error)
        try:
            episode, frame_steps, actions_match = _parse_record(record)
        except PARSE_ERRORS as error:
            yield DatasetIssue.from_parse_error(record["image_path"], _get_scene(record), error)
            continue
        if not actions_match:
            yield DatasetIssue.from_episode(episode, ACTION_MISMATCH, "replaying action does not reproduce pos and yaw")
        try:
            if root:
                episode = _add_frames(
                    episode,
                    root=root,
                    file_stems=record["index_list"],
                    frame_steps=frame_steps,
                    track_dependency=track_dependency,
                )
        except (OSError, *PARSE_ERRORS, pyarrow.ArrowException) as error:
            yield DatasetIssue.from_episode(episode, UNREADABLE_FRAMES, str(error))
        yield episode
    require(record, format_error)


def _get_scene(record: dict[str, Any]) -> str:
    return record["image_path"].partition("/")[0]


def _parse_record(record: dict[str, Any]) -> tuple[Episode, Array, bool]:
    """Return the episode, the step of each annotated frame, and whether the actions reproduce the poses."""
    actions = record["action"]
    instruction = validate_instruction(record["gpt_instruction"], "gpt_instruction")
    if not actions or len({len(record[key]) for key in ("action", "index_list", "pos", "yaw")}) > 1:
        raise ValueError("action, index_list, pos and yaw are empty or differ in length")
    if unknown_actions := set(actions) - {*ACTION_DISPLACEMENTS, *MERGED_STEP_COUNTS}:
        raise ValueError(f"action {unknown_actions.pop()!r} is unknown")
    annotated_poses = _parse_poses(record["pos"], record["yaw"])

    step_counts = np.array([MERGED_STEP_COUNTS.get(action, 1) for action in actions])
    frame_steps = step_counts.cumsum() - 1
    poses = np.repeat(annotated_poses, step_counts, axis=0)
    steps_to_annotation = np.repeat(frame_steps, step_counts) - np.arange(len(poses))
    poses[:, :3] -= STEP_LENGTH * steps_to_annotation[:, None] * compute_heading_vector(poses[:, 3])

    unmerged = np.repeat([FORWARD if action in MERGED_STEP_COUNTS else action for action in actions], step_counts)
    transition_actions = np.where(unmerged[1:] == LAND, LAND, unmerged[:-1])
    displacements = np.array([ACTION_DISPLACEMENTS[action] for action in transition_actions]).reshape(-1, 4)
    errors = to_body(poses[1:], poses[:-1]) - displacements
    errors[:, 3] = wrap_angle(errors[:, 3])

    episode = Episode(
        id=record["image_path"],
        scene=_get_scene(record),
        instruction=instruction,
        camera=TILTED_CAMERA if "high" in record["image_path"] else HORIZONTAL_CAMERA,
        poses=poses,
        goals=annotated_poses[-1:, :3],
        arrivals=frame_steps[-1:],
        start=int(frame_steps[0]),
    )
    return episode, frame_steps, bool((np.abs(errors) < REPLAY_TOLERANCE).all())


def _parse_poses(positions: list[list[float]], yaws: list[float]) -> Array:
    # Some positions have the yaw as a fourth value, which is ignored.
    return np.hstack([parse_finite_rows(positions, 3, "pos"), wrap_angle(parse_finite_rows(zip(yaws), 1, "yaw"))])


def _add_frames(
    episode: Episode, root: Path, file_stems: list[str], frame_steps: Array, track_dependency: DependencyTracker
) -> Episode:
    if (parquet_path := track_dependency(root / "traj" / f"{episode.id}.parquet")).is_file():
        return _add_parquet_frames(episode, parquet_path)
    if not (directory := track_dependency(root / episode.id)).is_dir():
        return episode
    file_names = os.listdir(directory)  # noqa: PTH208 (there are millions of files, and creating a Path is slow)
    names_by_stem = {name.rpartition(".")[0]: name for name in file_names if name.lower().endswith(IMAGE_SUFFIXES)}
    if missing_stems := [stem for stem in file_stems if str(stem) not in names_by_stem]:
        raise FileNotFoundError(f"{directory} is missing {len(missing_stems)} frames, such as {missing_stems[0]}.png")
    images = FileImages(str(directory), [names_by_stem[str(stem)] for stem in file_stems])
    return replace(episode, frames=Frames(frame_steps, episode.poses[frame_steps], images))


def _add_parquet_frames(episode: Episode, path: Path) -> Episode:
    """The file `path` has a frame and a pose for every unmerged step, so its poses override the annotation's."""
    with parquet.ParquetFile(path) as file:
        if missing_columns := {"frame_index", "pos", "yaw", "image"} - set(file.schema_arrow.names):
            raise ValueError(f"{path} has no column {missing_columns.pop()}")
        columns = file.read(["frame_index", "pos", "yaw"], use_threads=False).to_pydict()
    rows = np.argsort(columns["frame_index"], kind="stable")
    poses = _parse_poses(columns["pos"], columns["yaw"])[rows]
    start_distances = np.linalg.norm(poses[:, :3] - episode.poses[episode.start, :3], axis=1)
    if max(start_distances.min(), np.linalg.norm(poses[-1, :3] - episode.goals[-1])) > 2 * STEP_LENGTH:
        raise ValueError(f"the poses in {path} do not connect the annotation's start and goal")
    steps, arrivals, locations = _get_index_arrays(tuple(rows.tolist()))
    frames = Frames(steps, poses, ParquetImages([str(path)], locations))
    return replace(episode, poses=poses, arrivals=arrivals, start=int(start_distances.argmin()), frames=frames)


@lru_cache(maxsize=1024)
def _get_index_arrays(rows: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Return the frame steps, the arrivals and the image locations of a file whose frames are in `rows`.

    Files of equal length share these arrays, which more than halves the number that a later run loads from the cache.
    """
    return np.arange(len(rows)), np.array([len(rows) - 1]), np.array([(0, row) for row in rows])
