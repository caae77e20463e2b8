"""Reads rationales and instructions from JSON Lines files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flyvla.actions import ACTIONS
from flyvla.console import console
from flyvla.datamodules.reasoning.labels import Rationales, ReasoningLabel
from flyvla.episode import Episode
from flyvla.errors import UserError, require, require_choice
from flyvla.replies import TAGS
from flyvla.storage.files import read_json_records

TYPE_DESCRIPTIONS = {str: "a non-empty string", int: "an integer"}


def read_rationales(path: Path) -> Rationales:
    """Return the labels in the file `path`, by episode id and frame index."""
    rationales = {}
    for location, record in _read_records(path, episode=str, frame=int, action=str, rationale=str):
        episode_id = record["episode"]
        frame_index = record["frame"]
        action = " ".join(record["action"].lower().split())
        rationale = " ".join(record["rationale"].split())
        try:
            require_choice("action", action, ACTIONS)
            require(not any(tag in rationale for tag in TAGS), f"the rationale must not contain {', '.join(TAGS)}.")
            require(
                (episode_id, frame_index) not in rationales,
                f"duplicate rationale for frame {frame_index} of episode {episode_id}. Remove one.",
            )
        except UserError as error:
            raise UserError(f"{location}: {error}") from error
        rationales[episode_id, frame_index] = ReasoningLabel(action=action, rationale=rationale)
    return rationales


def read_instructions(path: Path) -> dict[str, str]:
    """Return the instructions in the file `path`, by episode id."""
    instructions = {}
    for location, record in _read_records(path, episode=str, instruction=str):
        episode_id = record["episode"]
        require(episode_id not in instructions, f"{location}: duplicate instruction for {episode_id}. Remove one.")
        instructions[episode_id] = record["instruction"]
    return instructions


def apply_instructions(episodes: Sequence[Episode], instructions: dict[str, str]) -> list[Episode]:
    """Return `episodes`, with the instruction replaced for each id in `instructions`. At least one id must match."""
    match_count = sum(episode.id in instructions for episode in episodes)
    require(match_count, "annotations.instructions names none of the training episodes. Check its episode ids.")
    console.print(
        f"{match_count:,} of {len(episodes):,} episodes take their instruction from annotations.instructions."
    )
    return [replace(episode, instruction=instructions.get(episode.id, episode.instruction)) for episode in episodes]


def _read_records(path: Path, **field_types: type) -> list[tuple[str, dict[str, Any]]]:
    """Return the location and content of each record in `path`, after checking it against `field_types`."""
    records = []
    for record_location, record in read_json_records(path):
        location = f"{path}, {record_location}"
        require(isinstance(record, dict), f"{location}: expected a JSON object.")
        record = {key.strip().lower(): value for key, value in record.items()}
        for key, field_type in field_types.items():
            value = record.get(key)
            # pandas writes an integer column as floats once it has held a missing value.
            if field_type is int and isinstance(value, float) and value.is_integer():
                record[key] = int(value)
            elif type(value) is not field_type or not str(value).strip():
                raise UserError(f'{location}: "{key}" must be {TYPE_DESCRIPTIONS[field_type]}, got {value!r:.60}.')
        records.append((location, record))
    require(records, f"{path} contains no annotations, expected at least one record.")
    return records
