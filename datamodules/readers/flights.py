"""The reader of user flight logs: one directory per flight, with a pose table, an instruction and frames."""

import unicodedata
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from omegaconf import MISSING

from flyvla.config.loader import read_tree
from flyvla.config.registry import parse_config
from flyvla.console import console, track_progress
from flyvla.datamodules.readers.frame_alignment import align_frames, list_entries
from flyvla.datamodules.readers.gimbal import stabilize_pitch
from flyvla.datamodules.readers.plausibility import compute_yaw_error
from flyvla.datamodules.readers.pose_table import PoseFormat
from flyvla.datamodules.readers.splits import AutoSplitReader, SplitConfig
from flyvla.datamodules.validation import UNREADABLE_FRAMES, DatasetIssue, DatasetScanResult, TableReport
from flyvla.episode import Camera, Episode, Frames
from flyvla.errors import UserError, require, require_positive
from flyvla.geometry import Array, find_moving_steps
from flyvla.storage.csv_reader import CsvTable
from flyvla.storage.files import read_text
from flyvla.storage.images import ImageDecodeError, require_image_size

CONFIG_FILE = "flights.yaml"
INSTRUCTION_FILE = "instruction.txt"
POSE_FILES = ("poses.csv", "poses.tsv", "poses.txt")
# A row that has neither turned this much nor moved `least_move` is dropped as stationary.
MIN_TURN = np.radians(5)


@dataclass
class FlightLogConfig(PoseFormat):
    """The contents of `flights.yaml`. A file in a flight's directory overrides the one in `data.root`."""

    fov: float = MISSING  # horizontal, in degrees
    pitch: float = 0.0  # in degrees, positive up; a gimbal_pitch column overrides it
    size: list[int] | None = None  # the camera's width and height in pixels, for a flight without frames
    scene: str = "site"
    least_move: float = 0.25  # the minimum distance between retained rows, in meters

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "least_move")
        require(10 <= self.fov < 180, f"fov is {self.fov}, expected 10 to 179 degrees.")
        require(abs(self.pitch) <= 90, f"pitch is {self.pitch}, expected -90 to 90 degrees.")
        if self.size is not None:
            require_image_size(self.size)


class FlightLogReader(AutoSplitReader):
    """Reads a user's flight logs. An invalid flight is an error, unless `data.exclude` lists it."""

    Config = SplitConfig
    lenient = False
    no_frames_cause = "the flight has neither images nor a video"

    def __init__(self, config: SplitConfig) -> None:
        super().__init__(config)
        self._reports: dict[str, TableReport] = {}

    def scan_split(self, split: str) -> DatasetScanResult:
        """Return the episodes and issues of `split`, with a report on each pose table."""
        result = super().scan_split(split)
        return replace(result, reports=[self._reports[episode.id] for episode in result.episodes])

    def find_all(self) -> list[Episode | DatasetIssue]:
        """Return an episode or an issue for each subdirectory of `data.root`."""
        root = self._config.root_directory
        require(
            (root / CONFIG_FILE).is_file(),
            f"{root} has no {CONFIG_FILE}, which declares the coordinate frame, the units and the camera. "
            "For example:\n  {frame: enu, length: m, angle: degrees, fov: 84}",
        )
        shared_settings = read_tree(root / CONFIG_FILE)
        directories = [path for path in list_entries(root).values() if path.is_dir()]
        require(directories, f"{root} has no flights: expected one subdirectory per flight.")
        results = [
            _read_flight(directory, shared_settings, scenes_with_world=self._config.worlds)
            for directory in track_progress(directories, "Reading flights")
        ]
        self._reports = {report.id: report for _, report in results if report}
        return [item for item, _ in results]

    def _get_valid_episodes(self, split: str) -> list[Episode]:
        episodes = super()._get_valid_episodes(split)
        if split not in self._reported_splits:
            self._reported_splits.add(split)
            if notes := self.scan_split(split).format_reports():
                console.print(notes)
        return episodes


def _read_flight(
    directory: Path, shared_settings: dict, scenes_with_world: Container[str]
) -> tuple[Episode | DatasetIssue, TableReport | None]:
    entries = list_entries(directory)
    config_path = entries.get(CONFIG_FILE)
    try:
        settings = shared_settings | (read_tree(config_path) if config_path else {})
        config = parse_config(FlightLogConfig, settings, config_key="", file_name=CONFIG_FILE)
    except UserError as error:
        raise UserError(f"{config_path or directory.parent / CONFIG_FILE}: {error}") from error
    try:
        require(
            config.frame != "gps" or config.origin or config.scene not in scenes_with_world,
            f"Scene {config.scene} has a world and `frame: gps`, so declare the `origin` in {CONFIG_FILE}.",
        )
        return _build_episode(directory, entries, config)
    except ImageDecodeError as error:
        return DatasetIssue(id=directory.name, scene=config.scene, kind=UNREADABLE_FRAMES, cause=str(error)), None
    except UserError as error:
        return DatasetIssue.from_parse_error(directory.name, config.scene, error), None


def _build_episode(directory: Path, entries: dict[str, Path], config: FlightLogConfig) -> tuple[Episode, TableReport]:
    table_paths = [entries[name] for name in POSE_FILES if name in entries]
    require(len(table_paths) == 1, f"{directory} has {len(table_paths)} of {', '.join(POSE_FILES)}, expected one.")
    text = read_text(entries.get(INSTRUCTION_FILE, directory / INSTRUCTION_FILE))
    instruction = " ".join(unicodedata.normalize("NFC", text).split())
    require(instruction, f"{directory / INSTRUCTION_FILE} is empty.")
    table = config.read_table(table_paths[0])
    valid_rows = config.find_rows_with_fix(table)
    valid_table = table.select_rows(valid_rows)
    logged_poses = config.read_poses(valid_table)
    pitches = config.read_gimbal_pitches(valid_table)
    # The position estimate of a hovering aircraft jitters, which would add to the path length.
    moving_rows = find_moving_steps(logged_poses, config.least_move, MIN_TURN)

    frames = None
    # Frames are aligned with all rows, because rows without a GPS fix have frames too.
    if alignment := align_frames(directory, table, config):
        frame_rows, select_images = alignment
        valid_frames = np.flatnonzero(np.isin(frame_rows, valid_rows))
        require(len(valid_frames), f"{table.path}: no row that has a frame has a GPS fix.")
        pose_indices = np.searchsorted(valid_rows, frame_rows[valid_frames])
        steps, first_frames = np.unique(np.searchsorted(moving_rows, pose_indices, "right") - 1, return_index=True)
        frames = Frames(steps, logged_poses[pose_indices[first_frames]], select_images(valid_frames[first_frames]))
        pitches = None if pitches is None else pitches[pose_indices[first_frames]]
    camera = _create_camera(directory, config, frames)
    if pitches is not None and frames:
        images, camera = stabilize_pitch(frames.images, camera, pitches, table.path)
        frames = replace(frames, images=images)
    elif pitches is not None:
        camera = replace(camera, pitch=float(np.median(pitches)))
    poses = logged_poses[moving_rows]
    episode = Episode(
        id=directory.name,
        scene=config.scene,
        instruction=instruction,
        camera=camera,
        poses=poses,
        goals=poses[-1:, :3],
        arrivals=np.array([len(poses) - 1]),
        frames=frames,
    )
    return episode, _build_report(episode, table, logged_poses)


def _create_camera(directory: Path, config: FlightLogConfig, frames: Frames | None) -> Camera:
    size = frames.images[0].size if frames else config.size
    if not size:
        raise UserError(f"{directory} has no images or video. To render frames, declare `size: [width, height]`.")
    width, height = size
    return Camera(fov=float(np.radians(config.fov)), pitch=float(np.radians(config.pitch)), width=width, height=height)


def _build_report(episode: Episode, table: CsvTable, logged_poses: Array) -> TableReport:
    """Count the rows of `table` that `episode` lacks. `logged_poses` has one pose per row with a GPS fix."""
    dropped_rows = {
        "no_fix": len(table) - len(logged_poses),
        "truncated": table.truncated_row_count,
        "footer": table.footer_row_count,
        "stationary": len(logged_poses) - len(episode.poses),
    }
    yaw_error = compute_yaw_error(logged_poses[:, :3], logged_poses[:, 3])
    return TableReport(
        id=episode.id,
        row_count=len(episode.poses) + sum(dropped_rows.values()),
        dropped_rows={cause: row_count for cause, row_count in dropped_rows.items() if row_count},
        yaw_error=None if yaw_error is None else round(float(np.degrees(yaw_error)), 1),
    )
