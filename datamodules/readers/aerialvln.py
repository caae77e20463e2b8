"""The reader of AerialVLN's annotation files. They include no frames, so each scene needs a world."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from flyvla.datamodules.readers.annotated import (
    AnnotatedReader,
    AnnotatedReaderConfig,
    build_action_displacements,
    parse_finite_rows,
    validate_instruction,
)
from flyvla.datamodules.validation import ACTION_MISMATCH, PARSE_ERRORS, DatasetIssue
from flyvla.episode import Camera, Episode
from flyvla.errors import require
from flyvla.geometry import AIRSIM_SIGNS, compute_bearing, to_body, wrap_angle
from flyvla.storage.cache import load_or_compute
from flyvla.storage.files import read_json

ACTION_DISPLACEMENTS = build_action_displacements(horizontal_step=5.0, turn_angle=np.radians(15), vertical_step=2.0)
REPLAY_TOLERANCE = 0.5  # meters
CAMERA = Camera(fov=np.pi / 2, pitch=0.0, width=224, height=224)


@dataclass
class AerialVlnConfig(AnnotatedReaderConfig):
    """The `data` section of `source: aerialvln`."""

    annotations: dict[str, str | None] = field(
        default_factory=lambda: {"train": "train.json", "seen": "val_seen.json", "unseen": "val_unseen.json"}
    )


class AerialVlnReader(AnnotatedReader):
    """Reads the AerialVLN dataset."""

    Config = AerialVlnConfig
    protocol = "aerialvln"
    no_frames_cause = "AerialVLN has no frames"

    def find(self, split: str) -> list[Episode | DatasetIssue]:
        """Return the episodes and issues in the annotation file of `split`."""
        return read_annotations(self.get_annotation_path(split))


def read_annotations(path: Path) -> list[Episode | DatasetIssue]:
    """Return the episodes and issues in the annotation file `path`. The result is cached until the file changes."""
    return load_or_compute(
        ("aerialvln", path.absolute()), lambda track_dependency: list(_parse_annotations(track_dependency(path)))
    )


def _parse_annotations(path: Path) -> Iterator[Episode | DatasetIssue]:
    content = read_json(path)
    records = content.get("episodes") if isinstance(content, dict) else None
    require(
        isinstance(records, list) and all(isinstance(record, dict) and "episode_id" in record for record in records),
        f'{path} is not an AerialVLN file: expected "episodes", a list of records with an episode_id.',
    )
    for record in records or ():
        try:
            yield from _parse_record(record)
        except PARSE_ERRORS as error:
            yield DatasetIssue.from_parse_error(
                _format_id(record["episode_id"]), _format_id(record.get("scene_id")), error
            )


def _format_id(value: Any) -> str:
    """Format `value` so that 5.0 and 5, which JSON does not distinguish, name the same scene in `data.worlds`."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _parse_record(record: dict[str, Any]) -> Iterator[Episode | DatasetIssue]:
    episode_id = _format_id(record["episode_id"])
    scene = _format_id(record["scene_id"])
    actions = record["actions"]
    points = parse_finite_rows(record["reference_path"], 3, "reference_path") * AIRSIM_SIGNS[:3]
    if unknown_actions := set(actions) - ACTION_DISPLACEMENTS.keys():
        raise ValueError(f"action {unknown_actions.pop()!r} is unknown")
    if len(points) - len(actions) not in (0, 1):
        raise ValueError(f"actions has {len(actions)} entries, but reference_path has {len(points)} points")

    # Yaw is integrated from the start rotation and the turns, because the order of the path's angles is undocumented.
    quaternion = parse_finite_rows([record["start_rotation"]], 4, "start_rotation")[0]
    start_yaw = -compute_bearing(Rotation.from_quat(quaternion, scalar_first=True).apply([1, 0, 0]))
    displacements = np.array([ACTION_DISPLACEMENTS[action] for action in actions[: len(points) - 1]]).reshape(-1, 4)
    poses = np.column_stack([points, wrap_angle(np.cumsum([start_yaw, *displacements[:, 3]]))])
    episode = Episode(
        id=episode_id,
        scene=scene,
        goals=parse_finite_rows([record["goals"][0]["position"]], 3, "goals[0].position") * AIRSIM_SIGNS[:3],
        instruction=validate_instruction(record["instruction"]["instruction_text"], "instruction_text"),
        camera=CAMERA,
        poses=poses,
        arrivals=np.array([len(poses) - 1]),
    )
    if (np.abs(to_body(poses[1:], poses[:-1]) - displacements)[:, :3] > REPLAY_TOLERANCE).any():
        yield DatasetIssue.from_episode(episode, ACTION_MISMATCH, "replaying actions does not reproduce reference_path")
    yield episode
