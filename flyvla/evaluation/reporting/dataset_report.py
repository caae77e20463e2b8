"""`flyvla data inspect`: find frames that cannot be decoded, and render a page of sample training targets."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flyvla.console import track_progress
from flyvla.datamodules.frame_loaders import RenderedImages
from flyvla.datamodules.source import sample_stratified
from flyvla.datamodules.validation import UNREADABLE_FRAMES, DatasetIssue, DatasetScanResult
from flyvla.episode import Episode
from flyvla.errors import require
from flyvla.evaluation.reporting.html import render_page
from flyvla.geometry import Array
from flyvla.storage.images import ImageDecodeError, resize_image
from flyvla.waypoints import WaypointConfig, expert_plans

PREVIEW_EPISODE_COUNT = 12
PREVIEW_FRAME_COUNT = 6
PREVIEW_WIDTH = 360
MAX_LISTED_ISSUES = 50  # per category
# The approximate number of frames that are decoded without --decode-all.
DECODE_SAMPLE_SIZE = 2000
# Waypoints are drawn this far below the path. At the camera's height, they would all project onto the horizon.
WAYPOINT_OFFSET_METERS = 2.0


@dataclass(frozen=True)
class FramePreview:
    """One frame and its target waypoints."""

    step: int
    size: tuple[int, int]  # width and height
    pixels: Array | None  # None if the frame is missing or cannot be decoded
    waypoints: Array  # [horizon, 4], in the body frame
    projected_waypoints: Array  # pixel coordinates of the waypoints in front of the camera
    has_stop: bool

    @property
    def half_extent(self) -> float:
        """Half the side length of the top-down view, in meters."""
        return round(max(1.15 * float(np.abs(self.waypoints[:, :2]).max()), 1.0), 1)

    @property
    def final_yaw_degrees(self) -> float:
        """The yaw of the last waypoint, relative to the frame."""
        return float(np.degrees(self.waypoints[-1, 3]))


def decode_frames(scan_result: DatasetScanResult, decode_all: bool) -> tuple[DatasetScanResult, int]:
    """Decode the recorded frames of `scan_result`: all if `decode_all` is set, and otherwise a sample.

    Return `scan_result` with an issue for each episode that fails to decode, and the number of frames checked.
    """
    episodes = [
        episode
        for episode in scan_result.episodes
        if episode.frames and not isinstance(episode.frames.images, RenderedImages)
    ]
    frame_count = _count_frames(episodes)
    if not decode_all and frame_count > DECODE_SAMPLE_SIZE:
        episodes = sample_stratified(episodes, max(len(episodes) * DECODE_SAMPLE_SIZE // frame_count, 1), seed=0)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = track_progress(pool.map(_find_decode_issue, episodes), "Decoding frames", total=len(episodes))
        issues = [issue for issue in results if issue]
    return replace(scan_result, issues=scan_result.issues + issues), _count_frames(episodes)


def require_replaceable_page(path: Path) -> None:
    """Raise a UserError if `path` exists and is not a page that `render_inspection` wrote."""
    if path.exists():
        with path.open("rb") as file:
            header = file.read(1 << 16)
        require(
            re.search(rb"(?s)<title>flyvla: .*</h1>\s*<p>[\d,]+ episodes, [\d,]+ steps and", header),
            f"{path} was not written by `flyvla data inspect`, and was left as it is. Pass a different --out.",
        )


def render_inspection(title: str, scan_result: DatasetScanResult, waypoint_config: WaypointConfig) -> str:
    """Return an HTML page, headed `title`, with the issues of `scan_result` and targets under `waypoint_config`."""
    episodes = sample_stratified(scan_result.valid_episodes or scan_result.episodes, PREVIEW_EPISODE_COUNT, seed=0)
    return render_page(
        "inspection.html",
        title=title,
        summary=scan_result.to_dict(),
        issues_by_category=scan_result.issues_by_category,
        reports=[report for report in scan_result.reports if report.notes],
        max_listed_issues=MAX_LISTED_ISSUES,
        waypoint_offset=WAYPOINT_OFFSET_METERS,
        episodes=[(episode, _build_previews(episode, waypoint_config)) for episode in episodes],
    )


def _count_frames(episodes: Sequence[Episode]) -> int:
    return sum(len(episode.frames or ()) for episode in episodes)


def _find_decode_issue(episode: Episode) -> DatasetIssue | None:
    try:
        for _ in episode.pictures():
            pass
    except ImageDecodeError as error:
        return DatasetIssue(episode.id, episode.scene, UNREADABLE_FRAMES, str(error.__cause__))
    return None


def _build_previews(episode: Episode, config: WaypointConfig) -> list[FramePreview]:
    frames = episode.frames
    camera = episode.camera
    steps = frames.steps if frames else np.arange(len(episode.poses))
    poses = frames.poses if frames else episode.poses
    frame_indices = np.unique(np.linspace(0, len(steps) - 1, PREVIEW_FRAME_COUNT).round().astype(int))
    plans = expert_plans(episode, steps[frame_indices], poses[frame_indices], config)
    size = (PREVIEW_WIDTH, max(round(PREVIEW_WIDTH * camera.height / camera.width), 1))
    previews = []
    for frame_index, waypoints, stop in zip(frame_indices.tolist(), plans.waypoints, plans.stop, strict=True):
        try:
            pixels = np.asarray(resize_image(episode.load_image(frame_index), size)) if frames else None
        except ImageDecodeError:
            pixels = None
        projected = camera.project(waypoints[:, :3] - (0, 0, WAYPOINT_OFFSET_METERS)) * size
        preview = FramePreview(
            step=int(steps[frame_index]),
            size=size,
            pixels=pixels,
            waypoints=waypoints,
            projected_waypoints=projected[np.isfinite(projected[:, 0])],
            has_stop=bool(stop[-1]),
        )
        previews.append(preview)
    return previews
