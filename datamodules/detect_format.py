"""Detection of a dataset's format from its path."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from flyvla.config.evaluation import EvalConfig
from flyvla.config.loader import list_builtin_recipes
from flyvla.config.schema import load_data_recipe
from flyvla.datamodules.readers import aerialvln, openfly
from flyvla.datamodules.readers.flights import CONFIG_FILE, POSE_FILES
from flyvla.datamodules.source import Source, SplitInfo
from flyvla.datamodules.validation import DatasetScanResult
from flyvla.episode import Episode
from flyvla.errors import UserError, require
from flyvla.storage.manifest import DATASET
from flyvla.waypoints import WaypointConfig


class AnnotationFile(Source):
    """One OpenFly or AerialVLN annotation file as a single split. It has no root, so missing frames are no issue."""

    def __init__(self, path: Path) -> None:
        reader = _detect_reader(path)
        self.splits = [path.stem]
        self._protocol = _get_format_name(reader)
        self._scan_result = DatasetScanResult.from_items(reader.read_annotations(path))

    def read(self, split: str) -> list[Episode]:
        """Return the valid episodes of the file, for any `split`."""
        return self._scan_result.valid_episodes

    def scan_split(self, split: str) -> DatasetScanResult:
        """Return the episodes and issues of the file, for any `split`."""
        return self._scan_result

    def get_split_info(self, split: str, scenes: Sequence[str] = ()) -> SplitInfo:
        """Return the metadata of the whole file, for any `split` and `scenes`."""
        result = self._scan_result
        return SplitInfo(protocol=self._protocol, episode_count=len(result.valid_episodes), issues=result.issues)


def open_source(path: Path, overrides: Sequence[str] = ()) -> tuple[Source, WaypointConfig, EvalConfig]:
    """Open the recipe, annotation file or dataset directory at `path`, with the recipe `overrides` applied."""
    if _is_recipe(path):
        recipe = load_data_recipe(str(path), overrides)
    else:
        require(path.exists(), f"{path} does not exist.")
        if path.is_file() and not overrides and path.absolute().parent.name != "Annotation":
            return AnnotationFile(path), WaypointConfig(), EvalConfig()
        recipe = load_data_recipe({"data": _infer_data_section(path.absolute())}, overrides)
    return recipe.data.build(), recipe.waypoints, recipe.eval


def open_episodes(
    path: Path, overrides: Sequence[str] = (), split: str | None = None
) -> tuple[DatasetScanResult, WaypointConfig]:
    """Scan `split` of `open_source(path, overrides)`, and return the result with the waypoint config.

    The default is the training split of a recipe, and all splits of a file or directory.
    """
    source, waypoints, _ = open_source(path, overrides)
    default_splits = ["train"] if _is_recipe(path) else source.splits
    return DatasetScanResult.join(map(source.scan_split, [split] if split else default_splits)), waypoints


def _is_recipe(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") or (not path.exists() and str(path) in list_builtin_recipes())


def _get_format_name(reader: ModuleType) -> str:
    """Return the `data.source` name of `reader`, which is also the name of its protocol."""
    return reader.__name__.rpartition(".")[2]


def _infer_data_section(path: Path) -> dict[str, object]:
    if path.is_file():
        root = path.parent.parent if path.parent.name == "Annotation" else path.parent
        annotations = {"train": None, "seen": None, "unseen": None, path.stem: str(path)}
        return {"source": _get_format_name(_detect_reader(path)), "root": str(root), "annotations": annotations}
    if DATASET.is_format_directory(path):
        return {"source": "stored", "splits": {path.name: str(path)}}
    nested_files = [file for directory in path.glob("[!.]*/") for file in directory.glob("*.*")]
    single_split = {"root": str(path), "held_out": {"val": None, "unseen": None}}
    if (path / CONFIG_FILE).exists() or any(file.name.lower() in POSE_FILES for file in nested_files):
        return {"source": "flights", **single_split}
    if any(file.name == DATASET.index_file for file in nested_files):
        return {"source": "stored", "root": str(path)}
    for source, marker in {"openfly": "Annotation", "aerialvln": "val_seen.json"}.items():
        if (path / marker).exists():
            return {"source": source, "root": str(path)}
    if any(path.rglob("*.parquet")):
        return {"source": "uav_flow", **single_split}
    raise UserError(
        f"{path} has an unknown format: expected a stored dataset, flight logs, OpenFly, AerialVLN or UAV-Flow."
    )


def _detect_reader(path: Path) -> ModuleType:
    require(path.suffix.lower() == ".json", f"{path} is neither an annotation file (.json) nor a recipe (.yaml).")
    with path.open("rb") as file:
        return aerialvln if b'"episodes"' in file.read(1 << 16) else openfly
