"""The reader of UAV-Flow's Parquet files. Each row has one frame, and repeats the log of the whole flight."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow
from omegaconf import MISSING
from pyarrow import parquet

from flyvla.console import track_progress
from flyvla.datamodules.frame_loaders import ParquetImages
from flyvla.datamodules.readers.annotated import parse_finite_rows, validate_instruction
from flyvla.datamodules.readers.pose_table import LENGTH_UNITS
from flyvla.datamodules.readers.splits import AutoSplitReader, SplitConfig
from flyvla.datamodules.validation import PARSE_ERRORS, UNREADABLE_FRAMES, DatasetIssue
from flyvla.episode import Camera, Episode, Frames
from flyvla.errors import UserError, require, require_choice
from flyvla.geometry import to_body, wrap_angle
from flyvla.storage.cache import DependencyTracker, load_or_compute
from flyvla.storage.images import ImageDecodeError
from flyvla.uav_flow_metrics import UAV_FLOW

SCENE = "uav-flow"
METADATA_COLUMNS = ["id", "frame_idx", "log"]


@dataclass
class UavFlowConfig(SplitConfig):
    """The `data` section of `source: uav_flow`."""

    length: str = MISSING  # m in the real dataset and cm in the simulated one; the files do not state the unit
    y: str = "right"  # the side of x that y points to: right in both datasets, or left. Yaw turns from x toward y.
    # Or preprocessed_logs, which are rotated by the first frame's roll and pitch, so that horizontal flight descends.
    poses: str = "raw_logs"
    instruction: str = "instruction"  # or instruction_unified
    fov: float = 90.0  # horizontal, in degrees

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("length", self.length, LENGTH_UNITS)
        require_choice("side for y", self.y, ["right", "left"])
        require_choice("poses", self.poses, ["raw_logs", "preprocessed_logs"])
        require_choice("instruction", self.instruction, ["instruction", "instruction_unified"])
        require(0 < self.fov < 180, f"fov is {self.fov}, expected above 0 and below 180 degrees.")


class UavFlowReader(AutoSplitReader):
    """Reads the real or the simulated UAV-Flow dataset."""

    Config = UavFlowConfig
    protocol = UAV_FLOW

    def __init__(self, config: UavFlowConfig) -> None:
        super().__init__(config)
        self.config = config

    def find_all(self) -> list[Episode | DatasetIssue]:
        """Return the episodes and issues of all Parquet files under `data.root`, cached until a file changes."""
        config = self.config
        paths = sorted(config.root_directory.absolute().rglob("*.parquet"))
        require(paths, f"data.root: {config.root_directory} has no .parquet file.")
        cache_key = ("uav_flow", paths, config.length, config.y, config.poses, config.instruction, config.fov)
        return load_or_compute(cache_key, lambda track_dependency: list(self._parse_files(paths, track_dependency)))

    def _parse_files(self, paths: list[Path], track_dependency: DependencyTracker) -> Iterator[Episode | DatasetIssue]:
        logs: dict[str, str] = {}
        # A flight may continue in the next file.
        frames_by_id = defaultdict(list)
        for file_index, path in enumerate(track_progress(paths, "Reading UAV-Flow")):
            for row, (episode_id, frame_index, log) in enumerate(_read_rows(track_dependency(path))):
                frames_by_id[episode_id].append((frame_index, file_index, row))
                if episode_id not in logs:
                    logs[episode_id] = log.as_py()
        camera = None
        file_names = list(map(str, paths))
        for episode_id, log in logs.items():
            try:
                frame_table = np.array(sorted(frames_by_id[episode_id]), dtype=int)
                images = ParquetImages(file_names, locations=frame_table[:, 1:])
                if camera is None:
                    width, height = images[0].size
                    camera = Camera(fov=np.radians(self.config.fov), pitch=0.0, width=width, height=height)
                episode = self._parse_log(episode_id, json.loads(log), camera)
            except ImageDecodeError as error:
                yield DatasetIssue(id=episode_id, scene=SCENE, kind=UNREADABLE_FRAMES, cause=str(error))
            except PARSE_ERRORS as error:
                yield DatasetIssue.from_parse_error(episode_id, SCENE, error)
            else:
                steps = np.arange(len(episode.poses))
                if np.array_equal(frame_table[:, 0] - frame_table[0, 0], steps):
                    yield replace(episode, frames=Frames(steps, episode.poses, images))
                else:
                    cause = f"{len(frame_table)} frames do not match {len(steps)} poses"
                    yield DatasetIssue.from_episode(episode, UNREADABLE_FRAMES, cause)

    def _parse_log(self, episode_id: str, log: dict, camera: Camera) -> Episode:
        config = self.config
        y_sign = 1 if config.y == "left" else -1
        x, y, z, _, yaw = parse_finite_rows(log[config.poses], 5, config.poses).T
        points = np.column_stack([x, y_sign * y, z]) * LENGTH_UNITS[config.length]
        poses = np.column_stack([points, wrap_angle(y_sign * np.radians(yaw))])
        if config.poses == "raw_logs":
            poses = to_body(poses, poses[0])
            poses[:, 3] = wrap_angle(poses[:, 3])
        return Episode(
            id=episode_id,
            scene=SCENE,
            instruction=validate_instruction(log[config.instruction], config.instruction),
            camera=camera,
            poses=poses,
            goals=poses[-1:, :3],
            arrivals=np.array([len(poses) - 1]),
        )


def _read_rows(path: Path) -> Iterator[tuple[str, int, pyarrow.Scalar]]:
    """Yield the episode id, the frame index and the undecoded log of each row of `path`."""
    try:
        with parquet.ParquetFile(path) as file:
            missing_columns = {*METADATA_COLUMNS, "image"} - set(file.schema_arrow.names)
            require(
                not missing_columns,
                f"{path} is not a UAV-Flow file: it has no column {', '.join(sorted(missing_columns))}.",
            )
            for batch in file.iter_batches(1024, columns=METADATA_COLUMNS):
                episode_ids = map(str, batch["id"].to_pylist())
                yield from zip(episode_ids, batch["frame_idx"].to_pylist(), batch["log"], strict=True)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read: {error}. Download it again.") from error
