"""Episode storage: memory-mapped `datasets` shards with one row per episode."""

import io
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import datasets
import numpy as np
import pyarrow
from filelock import FileLock
from PIL.Image import Image
from pyarrow import compute

from flyvla.console import track_progress
from flyvla.datamodules.validation import UNREADABLE_FRAMES, DatasetIssue, DatasetScanResult
from flyvla.episode import Camera, Episode, Frames, Landmark
from flyvla.geometry import Array
from flyvla.storage.cache import compute_hash
from flyvla.storage.files import read_json, write_directory_atomically, write_json
from flyvla.storage.images import ImageDecodeError, open_image, resize_image
from flyvla.storage.manifest import DATASET

T = TypeVar("T")

# These bound the writer's memory, and the work that an interruption loses.
MAX_EPISODES_PER_SHARD = 500
MAX_PIXELS_PER_SHARD = 10_000 * 256 * 256
ISSUES_FILE = "left-out.json"

_STRING = datasets.Value("string")
_INT = datasets.Value("int64")
_FLOAT = datasets.Value("float64")
_IMAGE_COLUMNS = ("images", "landmark_ids")
_ARRAY_SHAPES = {"poses": (-1, 4), "goals": (-1, 3), "arrivals": (-1,), "frame_steps": (-1,), "frame_poses": (-1, 4)}
FEATURES = datasets.Features(
    {
        "id": _STRING,
        "scene": _STRING,
        "instruction": _STRING,
        "camera": {"fov": _FLOAT, "pitch": _FLOAT, "width": _INT, "height": _INT},
        "poses": datasets.List(datasets.List(_FLOAT)),
        "goals": datasets.List(datasets.List(_FLOAT)),
        "arrivals": datasets.List(_INT),
        "start": _INT,
        "landmarks": datasets.List(
            {
                "colour": _STRING,
                "shape": _STRING,
                "size": _STRING,
                "x": _FLOAT,
                "y": _FLOAT,
                "top": _FLOAT,
                "name": _STRING,
                "radius": _FLOAT,
            }
        ),
        "route": datasets.List(_INT),
        "decoys": _STRING,
        "frame_steps": datasets.List(_INT),
        "frame_poses": datasets.List(datasets.List(_FLOAT)),
        **{column: datasets.List(datasets.Value("large_binary")) for column in _IMAGE_COLUMNS},
    }
)


@dataclass(frozen=True)
class StoredImages:
    """The encoded images in one cell of a shard."""

    shard: datasets.Dataset
    column: str
    row: int

    @property
    def identity(self) -> object:
        """The shard's files, whose directory name is a content hash, and the row."""
        return self.shard.cache_files, self.row

    def __getitem__(self, index: int) -> Image:
        # Indexing the Arrow column reads one image. Indexing the dataset would copy all images of the episode.
        encoded = self.shard.data.column(self.column)[self.row][index].as_py()
        return open_image(io.BytesIO(encoded), f"Stored frame {index}")


def write_episodes(
    directory: Path,
    episodes: Iterable[Episode],
    episode_count: int | None = None,
    image_size: Sequence[int] | None = None,
    worker_count: int | None = None,
    lenient: bool = False,
) -> None:
    """Write `episodes` to `directory` as a dataset, reusing the shards that an interrupted call completed.

    Args:
        episode_count: The total for the progress bar.
        image_size: The (width, height) that frames are resized to. By default they keep their size.
        worker_count: The number of encoding threads. By default, one per core.
        lenient: Skip an episode with an unreadable image and store its issue, instead of raising an error.
    """
    datasets.disable_progress_bars()
    encode_episode = partial(_encode_episode, image_size=image_size, lenient=lenient)
    # Decoding, resizing, encoding and ray casting all release the GIL, so threads suffice.
    with (
        _lock_directory(directory),
        DATASET.write_atomically(directory, resumable=True) as temp_directory,
        ThreadPoolExecutor(worker_count or os.cpu_count()) as pool,
    ):
        shard_names = []
        shards = _group_into_shards(track_progress(episodes, f"Writing {directory}", episode_count), image_size)
        for shard_name, shard_episodes in _prefetch_items(shards):
            shard_names.append(shard_name)
            if not (temp_directory / shard_name).exists():
                _write_shard(temp_directory / shard_name, list(pool.map(encode_episode, shard_episodes)))
        for stale_path in {path for path in temp_directory.iterdir() if path.name not in shard_names}:
            if stale_path.is_dir():
                shutil.rmtree(stale_path)
            else:
                stale_path.unlink()
        DATASET.write_manifest(temp_directory, {"shards": shard_names})


def read_episodes(directory: Path) -> DatasetScanResult:
    """Return the episodes of the dataset in `directory`, and the issues of those that were skipped on writing."""
    result = DatasetScanResult([])
    with DATASET.open(directory) as manifest:
        for shard_name in manifest["shards"]:
            shard_directory = directory / shard_name
            if (shard_directory / ISSUES_FILE).exists():
                result.issues.extend(DatasetIssue(**fields) for fields in read_json(shard_directory / ISSUES_FILE))
            if (shard_directory / datasets.config.DATASET_STATE_JSON_FILENAME).exists():
                result.episodes.extend(_decode_shard(datasets.Dataset.load_from_disk(shard_directory)))
    return result


def is_up_to_date(directory: Path, episodes: Iterable[Episode], image_size: Sequence[int] | None) -> bool:
    """Return whether `directory` is a dataset of exactly `episodes` at `image_size`."""
    if not DATASET.is_format_directory(directory):
        return False
    with DATASET.open(directory) as manifest:
        return manifest["shards"] == [shard_name for shard_name, _ in _group_into_shards(episodes, image_size)]


def compute_content_hash(episodes: Iterable[Episode]) -> str:
    """Return a hash of `episodes` and their frames."""
    return compute_hash(*((episode.fingerprint, episode.frames and episode.frames.fingerprint) for episode in episodes))


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serialize the writers of `directory`, which would otherwise share one temporary directory."""
    lock_path = directory.resolve().with_name(f".{directory.resolve().name}.lock")
    with FileLock(lock_path):
        yield
    lock_path.unlink(missing_ok=True)


def _group_into_shards(
    episodes: Iterable[Episode], image_size: Sequence[int] | None
) -> Iterator[tuple[str, list[Episode]]]:
    """Yield the name and the episodes of each shard. The name is a hash of the contents."""
    shard: list[Episode] = []
    pixel_count = 0
    for episode in episodes:
        shard.append(episode)
        frame_size = image_size or (episode.camera.width, episode.camera.height)
        pixel_count += len(episode.frames or ()) * math.prod(frame_size)
        if len(shard) == MAX_EPISODES_PER_SHARD or pixel_count >= MAX_PIXELS_PER_SHARD:
            yield _compute_shard_name(shard, image_size), shard
            shard = []
            pixel_count = 0
    if shard:
        yield _compute_shard_name(shard, image_size), shard


def _compute_shard_name(episodes: list[Episode], image_size: Sequence[int] | None) -> str:
    return compute_hash(compute_content_hash(episodes), image_size and tuple(image_size))[:16]


def _prefetch_items(items: Iterator[T]) -> Iterator[T]:
    """Yield `items` while a thread produces the next one. Route sampling uses one core, and would stall the pool."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def _write_shard(directory: Path, results: list[dict[str, Any] | DatasetIssue]) -> None:
    with write_directory_atomically(directory) as temp_directory:
        if rows := [result for result in results if not isinstance(result, DatasetIssue)]:
            table = pyarrow.Table.from_pylist(rows, FEATURES.arrow_schema)
            datasets.Dataset(table, fingerprint=directory.name).save_to_disk(temp_directory)
        if issues := [asdict(result) for result in results if isinstance(result, DatasetIssue)]:
            write_json(temp_directory / ISSUES_FILE, issues)


def _encode_episode(episode: Episode, image_size: Sequence[int] | None, lenient: bool) -> dict[str, Any] | DatasetIssue:
    frames = episode.frames or Frames(steps=np.empty(0, int), poses=np.empty((0, 4)), images=[])
    images = []
    landmark_ids = []
    try:
        for index, image in enumerate(episode.pictures()):
            resized = resize_image(image, image_size or image.size)
            # Without chroma subsampling, a landmark that is a few pixels wide keeps its color.
            images.append(_encode_image(resized, format="JPEG", quality=95, subsampling=0))
            if frames.landmark_ids is not None:
                id_image = frames.landmark_ids[index].convert("L")
                landmark_ids.append(_encode_image(id_image, format="PNG", compress_level=1))
    except ImageDecodeError as error:
        if not lenient:
            raise
        return DatasetIssue.from_episode(episode, UNREADABLE_FRAMES, str(error.__cause__))
    return {
        "id": episode.id,
        "scene": episode.scene,
        "instruction": episode.instruction,
        "camera": asdict(episode.frame_camera),
        "poses": episode.poses.tolist(),
        "goals": episode.goals.tolist(),
        "arrivals": episode.arrivals.tolist(),
        "start": episode.start,
        "landmarks": [vars(landmark) for landmark in episode.landmarks],
        "route": list(episode.route),
        "decoys": json.dumps(dict(episode.decoys)),
        "frame_steps": frames.steps.tolist(),
        "frame_poses": frames.poses.tolist(),
        "images": images,
        "landmark_ids": landmark_ids,
    }


def _encode_image(image: Image, **save_options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, **save_options)
    return buffer.getvalue()


def _decode_shard(shard: datasets.Dataset) -> Iterator[Episode]:
    table = shard.data
    arrays = {name: _split_column(table.column(name), shape) for name, shape in _ARRAY_SHAPES.items()}
    image_counts = {name: compute.list_value_length(table.column(name)).to_pylist() for name in _IMAGE_COLUMNS}
    for row, values in enumerate(table.drop([*_IMAGE_COLUMNS, *_ARRAY_SHAPES]).to_pylist()):
        frames = None
        if image_counts["images"][row]:
            frames = Frames(
                steps=arrays["frame_steps"][row],
                poses=arrays["frame_poses"][row],
                images=StoredImages(shard, "images", row),
                landmark_ids=StoredImages(shard, "landmark_ids", row) if image_counts["landmark_ids"][row] else None,
            )
        landmarks = tuple(Landmark(**fields) for fields in values["landmarks"])
        decoys = json.loads(values["decoys"])
        yield Episode(
            id=values["id"],
            scene=values["scene"],
            instruction=values["instruction"],
            camera=Camera(**values["camera"]),
            poses=arrays["poses"][row],
            goals=arrays["goals"][row],
            arrivals=arrays["arrivals"][row],
            start=values["start"],
            frames=frames,
            landmarks=landmarks,
            route=tuple(values["route"]),
            decoys=decoys,
            # Only generated sources write `decoys`, and the landmark names of a site are user text.
            has_generated_text=bool(decoys and landmarks) and not any(landmark.name for landmark in landmarks),
        )


def _split_column(column: pyarrow.ChunkedArray, shape: tuple[int, ...]) -> list[Array]:
    """Return one array of `shape` per row of `column`, without converting its values to Python objects."""
    values = np.array(compute.list_flatten(column, recursive=True)).reshape(shape)
    ends = np.cumsum(compute.list_value_length(column)).tolist()
    return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]
