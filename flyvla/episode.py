"""`Episode`, the record that every data source produces, and its component types."""

import math
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

import numpy as np
from PIL.Image import Image

from flyvla.geometry import Array, compute_heading_vector
from flyvla.storage.cache import compute_hash
from flyvla.storage.images import ImageDecodeError

# The order enters the names of stored shards, so it must not change.
_get_landmark_values = attrgetter("colour", "shape", "size", "x", "y", "top", "name", "radius")


@dataclass(frozen=True)
class Camera:
    """A pinhole camera that points along the drone's yaw."""

    fov: float  # horizontal, in radians
    pitch: float  # in radians; positive is up
    width: int
    height: int

    @property
    def focal_length(self) -> float:
        """The focal length in pixels."""
        return self.width / 2 / math.tan(self.fov / 2)

    def compute_axes(self, yaw: float = 0.0) -> Array:
        """Return the camera's right, down and forward axes at `yaw`, as the rows of a matrix."""
        heading = compute_heading_vector(yaw)
        up = np.array([0.0, 0.0, 1.0])
        forward = math.cos(self.pitch) * heading + math.sin(self.pitch) * up
        right = np.cross(heading, up)
        return np.array([right, np.cross(forward, right), forward])

    def compute_rays(self) -> Array:
        """Return the [height, width, 3] rays through the pixel centers, in camera axes and at unit depth."""
        columns = (np.arange(self.width) + 0.5 - self.width / 2) / self.focal_length
        rows = (np.arange(self.height) + 0.5 - self.height / 2) / self.focal_length
        return np.stack(np.broadcast_arrays(columns, rows[:, None], 1.0), axis=-1)

    def project(self, points: Array) -> Array:
        """Project body-frame `points` to normalized image coordinates, whose origin is the top left corner.

        Points behind the camera give NaN.
        """
        camera_points = points @ self.compute_axes().T
        depths = np.where(camera_points[..., 2:] > 0, camera_points[..., 2:], np.nan)
        return 0.5 + self.focal_length * camera_points[..., :2] / depths / (self.width, self.height)


@dataclass(frozen=True)
class Landmark:
    """An object that instructions refer to: by color and shape in the city, and by `name` at a user's site."""

    colour: str  # the field names are stored in Arrow shards
    shape: str
    size: str
    x: float
    y: float
    top: float
    name: str = ""
    radius: float = 0.0  # in meters; set only together with `name`

    @property
    def label(self) -> str:
        """The noun phrase for the landmark, without the article "the"."""
        return re.sub("(?i)^the ", "", self.name) or f"{self.colour} {self.shape}"

    @property
    def attributes(self) -> tuple[str, str, str]:
        """The color, shape and size."""
        return self.colour, self.shape, self.size


class ImageSequence(Protocol):
    """Images that may be decoded lazily, on indexing. A list of images also satisfies this protocol."""

    def __getitem__(self, index: int, /) -> Image: ...


def iterate_images(images: ImageSequence, image_count: int) -> Iterable[Image]:
    """Return all `image_count` of `images` in order, through their iterator if they have one, which is faster."""
    return images if isinstance(images, Iterable) else map(images.__getitem__, range(image_count))


def get_image_identity(images: ImageSequence) -> object:
    """Return a value whose repr changes when `images` change, or None if their origin is unknown."""
    # A user's source may supply any indexable container, such as a list, so the attribute is optional.
    return getattr(images, "identity", None)


@dataclass(frozen=True)
class Frames:
    """The camera frames of an episode, in order."""

    steps: Array  # [frames], the index of each frame in `Episode.poses`
    poses: Array  # [frames, 4]; a pose that is off the path supervises the recovery
    images: ImageSequence
    landmark_ids: ImageSequence | None = None  # per pixel, 1 + an index into `Episode.landmarks`, or 0
    camera: Camera | None = None  # the view that `images` were reprojected to, if any

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def fingerprint(self) -> str:
        """A hash of the frames. It is random for images without an identity, so that those never hit a cache."""
        return compute_hash(self.steps.tobytes(), self.poses.tobytes(), get_image_identity(self.images) or uuid.uuid4())


@dataclass(frozen=True)
class Episode:
    """An instruction, the expert trajectory that follows it, and optionally its camera frames."""

    id: str
    scene: str
    instruction: str
    camera: Camera
    poses: Array  # [steps, 4], the expert's dense path
    goals: Array  # [goals, 3], to be reached in order
    arrivals: Array  # [goals], the step at which each goal is reached; the expert stops at the last
    start: int = 0  # the step at which an evaluation rollout starts
    frames: Frames | None = None
    landmarks: tuple[Landmark, ...] = ()  # all landmarks of the scene
    route: tuple[int, ...] = ()  # for each goal, an index into `landmarks`
    decoys: Mapping[str, str] = field(default_factory=dict)  # counterfactual instructions, by control condition
    weight: float = 1.0  # the number of times that each frame is sampled per epoch
    has_generated_text: bool = False  # the instruction and the rationales come entirely from flyvla's templates

    @property
    def fingerprint(self) -> str:
        """A hash of the episode's annotations and trajectory. It does not cover `frames`."""
        annotations = self.id, self.scene, self.instruction, self.camera, self.start, self.route, self.decoys
        landmarks = list(map(_get_landmark_values, self.landmarks))
        return compute_hash(annotations, landmarks, self.poses.tobytes(), self.goals.tobytes(), self.arrivals.tobytes())

    @property
    def frame_camera(self) -> Camera:
        """The camera that describes `frames`. A world still renders for `camera`."""
        return (self.frames and self.frames.camera) or self.camera

    @property
    def stop(self) -> int:
        """The step at which the expert stops. Later poses are examples of overshooting."""
        return int(self.arrivals[-1])

    @property
    def reference_path(self) -> Array:
        """The expert's poses from `start` to `stop`, inclusive."""
        return self.poses[self.start : self.stop + 1]

    def load_image(self, frame_index: int) -> Image:
        """Decode and return the image of frame `frame_index`."""
        assert self.frames
        with self._add_id_to_errors():
            return self.frames.images[frame_index]

    def pictures(self) -> Iterator[Image]:
        """Yield all images in order. For a video or a Parquet file, this is much faster than `load_image`."""
        with self._add_id_to_errors():
            if frames := self.frames:
                yield from iterate_images(frames.images, len(frames))

    @contextmanager
    def _add_id_to_errors(self) -> Iterator[None]:
        try:
            yield
        except ImageDecodeError as error:
            raise ImageDecodeError(f"Episode {self.id}: {error}") from error
