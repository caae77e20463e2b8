"""Reading, writing and scoring trajectories in the JSON Lines format of flights.jsonl."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flyvla.episode import Episode
from flyvla.errors import UserError, require, require_choice
from flyvla.evaluation.metrics import summarize_by_scene, summarize_scores
from flyvla.protocols import PROTOCOLS, EpisodeScore, Trajectory
from flyvla.storage.files import read_text

START_TOLERANCE_METERS = 2.0


@dataclass(frozen=True, eq=False)
class TrajectoryRecord:
    """One line of a trajectory file. `flyvla eval` writes `split` and `protocol`, and other systems may omit them."""

    trajectory: Trajectory
    split: str | None
    protocol: str | None


def format_trajectory_line(trajectory: Trajectory, **extra_fields: Any) -> str:
    """Return the JSON line for `trajectory`, with `extra_fields` after its id."""
    record = {"id": trajectory.id, **extra_fields, "stopped": trajectory.stopped, "collided": trajectory.collided}
    if trajectory.unparseable:
        record["unparseable"] = True
    return json.dumps({**record, "poses": trajectory.poses.round(4).tolist()}) + "\n"


def read_trajectories(path: Path) -> list[Trajectory]:
    """Return the trajectories in the file `path`, without their split and protocol."""
    return [record.trajectory for record in read_trajectory_records(path)]


def read_trajectory_records(path: Path) -> list[TrajectoryRecord]:
    """Parse the file `path`. Raise a UserError with the line number if a record is invalid or a duplicate."""
    records: dict[tuple[str | None, str], TrajectoryRecord] = {}
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        try:
            record = _parse_record(json.loads(line))
            key = (record.split, record.trajectory.id)
            require(key not in records, f'duplicate id "{record.trajectory.id}", which an earlier line also has.')
        except json.JSONDecodeError as error:
            raise UserError(f"{location}: expected one JSON object per line ({error.msg}).") from error
        except (UserError, ValueError, RecursionError) as error:
            raise UserError(f"{location}: {error}") from error
        records[key] = record
    require(records, f"{path} contains no trajectories, expected one JSON object per line.")
    return list(records.values())


def score_trajectories(
    episodes: Sequence[Episode], trajectories: Sequence[Trajectory], protocol: str
) -> dict[str, Any]:
    """Return the aggregate metrics of `trajectories` on `episodes`, under the protocol named `protocol`."""
    return summarize_scored_episodes(compute_episode_scores(episodes, trajectories, protocol), len(episodes))


def summarize_scored_episodes(
    scored_episodes: Sequence[tuple[Episode, EpisodeScore]], episode_count: int
) -> dict[str, Any]:
    """Aggregate `scored_episodes`. The rest of `episode_count` is reported as `missing`, and affects no rate."""
    return {
        "episodes": len(scored_episodes),
        "missing": episode_count - len(scored_episodes),
        **summarize_scores([score for _, score in scored_episodes]),
        "by_scene": summarize_by_scene(scored_episodes, summarize_scores),
    }


def compute_episode_scores(
    episodes: Sequence[Episode], trajectories: Sequence[Trajectory], protocol: str
) -> list[tuple[Episode, EpisodeScore]]:
    """Match `trajectories` to `episodes` by id, and score each under the protocol named `protocol`."""
    require_choice("protocol", protocol, PROTOCOLS)
    episodes_by_id = {episode.id: episode for episode in episodes}
    for episode_id, trajectory_count in Counter(trajectory.id for trajectory in trajectories).items():
        require(trajectory_count == 1, f'Episode "{episode_id}" has {trajectory_count} trajectories, expected one.')
    for trajectory in trajectories:
        require(trajectory.id in episodes_by_id, f'Trajectory id "{trajectory.id}" matches no episode.')
        start_error = np.linalg.norm((trajectory.poses[0] - episodes_by_id[trajectory.id].reference_path[0])[:3])
        require(
            start_error <= START_TOLERANCE_METERS,
            f'Trajectory "{trajectory.id}" begins {start_error:.1f} m from its episode\'s start, expected at most '
            f"{START_TOLERANCE_METERS:g} m. List the start pose first, in meters, with z up and y to the left of x.",
        )
    return [
        (episodes_by_id[trajectory.id], PROTOCOLS[protocol].score(episodes_by_id[trajectory.id], trajectory))
        for trajectory in trajectories
    ]


def _parse_record(record: Any) -> TrajectoryRecord:
    trajectory = _parse_trajectory(record)
    split = record.get("split")
    protocol = record.get("protocol")
    # Other systems may use these keys for unrelated values, so unrecognized values are ignored.
    return TrajectoryRecord(
        trajectory=trajectory,
        split=split if isinstance(split, str) else None,
        protocol=protocol if protocol in list(PROTOCOLS) else None,
    )


def _parse_trajectory(record: Any) -> Trajectory:
    require(isinstance(record, dict) and isinstance(record.get("id"), str), 'expected an object with a string "id".')
    flags = {"stopped": record.get("stopped"), **{key: record.get(key, False) for key in ("collided", "unparseable")}}
    for key, value in flags.items():
        require(isinstance(value, bool), f'"{key}" must be true or false.')
    poses_message = '"poses" must be a list of [x, y, z, yaw], all finite numbers.'
    try:
        poses = np.array(record.get("poses"), dtype=float)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(poses_message) from error
    require(poses.shape[1:] == (4,) and np.isfinite(poses).all(), poses_message)
    return Trajectory(id=record["id"], poses=poses, **flags)
