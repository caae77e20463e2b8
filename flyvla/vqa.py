"""Types of visual question answering (OpenFlyV2 section 2.3), and bounding boxes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image, ImageColor, ImageDraw

from flyvla.errors import UserError, require
from flyvla.geometry import Array

TASKS = ("colour", "description", "distance", "spatial", "grounding", "other")
# No landmark has these colors, so "the cyan box" never describes a landmark.
BOX_COLORS = ("cyan", "pink", "black")
PERCENT_SCALE = 100


class DialogueTurn(NamedTuple):
    """A question and its answer."""

    question: str
    answer: str

    def __repr__(self) -> str:
        # The data fingerprint in run.json hashes this string. If it changes, existing runs cannot be resumed.
        return f"Turn(question={self.question!r}, answer={self.answer!r})"


@dataclass(frozen=True)
class Question:
    """The question `text` about `image`, asked after the turns in `history`."""

    image: Image.Image | Array
    text: str
    history: Sequence[DialogueTurn] = ()


class BoundingBox(NamedTuple):
    """An axis-aligned box in image coordinates, whose origin is the top left corner."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        """The area, which is 0 for an inverted box."""
        return max(self.right - self.left, 0) * max(self.bottom - self.top, 0)

    @property
    def center_x(self) -> float:
        """The horizontal coordinate of the center."""
        return (self.left + self.right) / 2

    def compute_intersection_area(self, other: "BoundingBox") -> float:
        """Return the area of the intersection with `other`."""
        return BoundingBox(
            left=max(self.left, other.left),
            top=max(self.top, other.top),
            right=min(self.right, other.right),
            bottom=min(self.bottom, other.bottom),
        ).area

    def compute_iou(self, other: "BoundingBox") -> float:
        """Return the intersection over union with `other`."""
        intersection = self.compute_intersection_area(other)
        return intersection and intersection / (self.area + other.area - intersection)


def format_box(box: BoundingBox, scale: int = PERCENT_SCALE) -> str:
    """Format `box`, which is in fractions of the image size, with coordinates from 0 to `scale`."""
    if scale == PERCENT_SCALE:
        # A fixed width gives each digit position one meaning, which helps a trunk that has no box pretraining.
        return "[" + ",".join(f"{min(round(scale * coordinate), 99):02}" for coordinate in box) + "]"
    return str([round(scale * coordinate) for coordinate in box])


def draw_box(image: Image.Image, box: BoundingBox, color: str) -> Image.Image:
    """Return a copy of `image` with an outline in `color` just outside `box`, which is in fractions of its size."""
    result = image.convert("RGB")
    line_width = max(1, max(image.size) // 128)
    left = max(round(box.left * image.width) - line_width, 0)
    top = max(round(box.top * image.height) - line_width, 0)
    right = min(round(box.right * image.width) + line_width, image.width)
    bottom = min(round(box.bottom * image.height) + line_width, image.height)
    ImageDraw.Draw(result).rectangle((left, top, right - 1, bottom - 1), outline=color, width=line_width)
    return result


def parse_box_option(text: str) -> tuple[BoundingBox, str]:
    """Parse `text` as COLOR=LEFT,TOP,RIGHT,BOTTOM in percent. Return the box in fractions, and the color."""
    color, _, coordinates = text.partition("=")
    color = color.strip().lower()
    box = parse_box(coordinates)
    require(color in ImageColor.colormap, f'The box "{text}" has the unknown color "{color}", expected a CSS name.')
    if not (box and box.area and max(box) <= 100 and "-" not in coordinates):
        raise UserError(f'The box "{text}" should be like cyan=40,20,55,70: left, top, right and bottom, in percent.')
    return BoundingBox(left=box.left / 100, top=box.top / 100, right=box.right / 100, bottom=box.bottom / 100), color


def parse_distance(text: str) -> float | None:
    """Return the first number in `text`, which may have commas as thousands separators, or None."""
    return next(iter(_find_numbers(re.sub(r"(?<=\d),(?=\d{3}\b)", "", text))), None)


def parse_box(text: str) -> BoundingBox | None:
    """Return the box in `text`, at any scale and with any brackets, or None unless it has exactly four numbers."""
    coordinates = _find_numbers(text)
    if len(coordinates) != 4:
        return None
    left, top, right, bottom = coordinates
    return BoundingBox(left=left, top=top, right=right, bottom=bottom)


def _find_numbers(text: str) -> list[float]:
    """Return the unsigned numbers in `text`. Digits inside an identifier, such as `bbox_2d`, are skipped."""
    return [float(match) for match in re.findall(r"(?<![\w.])(?:\d{1,15}(?:\.\d+)?|\.\d+)", text)]
