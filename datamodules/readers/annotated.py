"""The base class and record parsers of datasets with JSON annotations, such as OpenFly and AerialVLN."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import MISSING

from flyvla.datamodules.readers.recorded import Recorded, RecordedConfig
from flyvla.geometry import Array

# Action ids.
STOP = 0
FORWARD = 1


@dataclass
class AnnotatedReaderConfig(RecordedConfig):
    """The `data` section of a dataset with one annotation file per split."""

    annotations: dict[str, str | None] = MISSING  # the file of each split, relative to `root`


class AnnotatedReader(Recorded):
    """The base class of readers whose splits are defined by annotation files."""

    def __init__(self, config: AnnotatedReaderConfig) -> None:
        super().__init__(config)
        self.config = config
        self.splits = [split for split, file_name in config.annotations.items() if file_name]

    def get_annotation_path(self, split: str) -> Path:
        """Return the path of the annotation file of `split`."""
        return self.config.root_directory / str(self.config.annotations[split])


def build_action_displacements(
    horizontal_step: float, turn_angle: float, vertical_step: float
) -> dict[int, tuple[float, ...]]:
    """Return the body-frame (x, y, z, yaw) displacement of each action id.

    `horizontal_step` and `vertical_step` are in meters, and `turn_angle` is in radians.
    """
    return {
        STOP: (0, 0, 0, 0),
        FORWARD: (horizontal_step, 0, 0, 0),
        2: (0, 0, 0, turn_angle),
        3: (0, 0, 0, -turn_angle),
        4: (0, 0, vertical_step, 0),
        5: (0, 0, -vertical_step, 0),
        6: (0, horizontal_step, 0, 0),
        7: (0, -horizontal_step, 0, 0),
    }


def parse_finite_rows(rows: Any, column_count: int, key: str) -> Array:
    """Return the first `column_count` values of each of `rows`, or raise a ValueError that names `key`."""
    values = np.array([row[:column_count] for row in rows], dtype=float)
    if values.shape[1:] != (column_count,):
        raise ValueError(f"{key} does not have {column_count} numbers in each row")
    if not np.isfinite(values).all():
        raise ValueError(f"{key} is not a finite number at step {np.isfinite(values).all(axis=1).argmin()}")
    return values


def validate_instruction(instruction: Any, key: str) -> str:
    """Return `instruction` if it is a nonblank string, or raise a ValueError that names `key`."""
    if not (isinstance(instruction, str) and instruction.strip()):
        raise ValueError(f"{key} is empty or is not a string")
    return instruction
