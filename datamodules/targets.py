"""Builders of the targets that heads request through `Head.target_names`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from flyvla.config.registry import import_object
from flyvla.datamodules.batch import to_float_tensor
from flyvla.datamodules.grounding_labels import GroundingLabel, GroundingLabeler, stack_grounding_labels
from flyvla.datamodules.source import Source
from flyvla.episode import Episode
from flyvla.errors import UserError, require, require_choice
from flyvla.geometry import Array
from flyvla.head import DEPTH, GROUNDING, GroundingTargets
from flyvla.runtime.preprocessor import Preprocessor
from flyvla.worlds import require_one_process_per_simulator
from flyvla.worlds.splat import SplatWorld


class MissingTargetError(UserError):
    """The data cannot supply a target that a head requests."""


class TargetBuilder(ABC):
    """Computes one named target for the frames of `episodes`, which come from `source`.

    `preprocessor` has the policy's image size and token grid. A subclass checks the data in its constructor,
    and raises MissingTargetError there, so that the error precedes training.
    """

    is_cacheable = False  # values are a few kB at most, so the dataset may keep them in memory

    def __init__(self, episodes: Sequence[Episode], preprocessor: Preprocessor, source: Source | None) -> None:
        self.preprocessor = preprocessor

    @abstractmethod
    def build(self, episode: Episode, frame_index: int) -> Any:
        """Return the target for frame `frame_index` of `episode`."""

    @abstractmethod
    def mirror(self, value: Any) -> Any:
        """Return the target of the left-right mirror image of a frame whose target is `value`."""

    def collate(self, values: Sequence[Any]) -> Any:
        """Stack the `values` of several samples into the batch that the head receives."""
        return to_float_tensor(values)


class GroundingTargetBuilder(TargetBuilder):
    """Landmark attributes, goal masks and goal positions, from the landmark ids that are stored with each frame."""

    is_cacheable = True

    def __init__(self, episodes: Sequence[Episode], preprocessor: Preprocessor, source: Source | None) -> None:
        super().__init__(episodes, preprocessor, source)
        for episode in episodes:
            if not episode.frames or episode.frames.landmark_ids is None:
                raise MissingTargetError(
                    f'Episode {episode.id} has no landmark ids, which the "{GROUNDING}" target needs. '
                    "Remove the head that requests it, for example with heads.grounding=null."
                )
        self._labeler = GroundingLabeler(episodes, preprocessor.template.rows, preprocessor.template.columns)

    def build(self, episode: Episode, frame_index: int) -> GroundingLabel:
        """Return the landmarks that are visible in frame `frame_index` of `episode`."""
        return self._labeler.build_label(episode, frame_index)

    def mirror(self, value: GroundingLabel) -> GroundingLabel:
        """Return the label `value` for the mirrored frame."""
        return value.mirror()

    def collate(self, values: Sequence[GroundingLabel]) -> GroundingTargets | None:
        """Stack the labels `values` into tensors."""
        return stack_grounding_labels(values)


class DepthTargetBuilder(TargetBuilder):
    """The distance along each pixel's ray in meters, as [height, width] at the policy's image size. Sky is infinite.

    Depth is rendered on demand and never stored, so it cannot be stale, and it works with frames stored earlier.
    """

    def __init__(self, episodes: Sequence[Episode], preprocessor: Preprocessor, source: Source | None) -> None:
        super().__init__(episodes, preprocessor, source)
        self._worlds = source.get_worlds(episodes) if source else {}
        for episode in episodes:
            world = self._worlds.get(episode.scene)
            if world is None or not world.supports_depth:
                cause = f"has a {type(world).__name__}, which renders no depth" if world else "has no world"
                raise MissingTargetError(
                    f'A head requests the "{DEPTH}" target, but scene {episode.scene} of episode {episode.id} {cause}. '
                    "Give the scene a mesh or splat world (data.worlds), or remove that head with heads.NAME=null."
                )

    def build(self, episode: Episode, frame_index: int) -> Array:
        """Render the depth of frame `frame_index` of `episode`, in the policy's view."""
        assert episode.frames
        world = self._worlds[episode.scene]
        # A simulator has one camera for all its clients, and a forked worker cannot use the CUDA context of a splat.
        require(
            get_worker_info() is None or not (world.address or isinstance(world, SplatWorld)),
            f"The {type(world).__name__} of scene {episode.scene} cannot render depth in a DataLoader worker. "
            "Set machine.workers=0.",
        )
        if torch.distributed.is_initialized():
            require_one_process_per_simulator([world], torch.distributed.get_world_size())
        width, height = self.preprocessor.config.image_size
        # Reprojection only rotates and crops, so rendering the view itself gives the depth of the reprojected image.
        view = episode.frame_camera
        # Pixels of a camera are square, so render the view's aspect ratio, and then resample like the image.
        scale = max(width / view.width, height / view.height)
        camera = replace(view, width=round(view.width * scale), height=round(view.height * scale))
        depth = world.render(episode.frames.poses[[frame_index]], camera).depth
        assert depth is not None
        # Nearest-neighbor sampling: interpolation would invent distances between an object and its background.
        rows = _compute_nearest_indices(camera.height, height)
        columns = _compute_nearest_indices(camera.width, width)
        return depth[0][np.ix_(rows, columns)]

    def mirror(self, value: Array) -> Array:
        """Flip the depth map `value` horizontally."""
        return value[:, ::-1]


BUILT_IN: dict[str, type[TargetBuilder]] = {DEPTH: DepthTargetBuilder, GROUNDING: GroundingTargetBuilder}


def find_target_builder(name: str) -> type[TargetBuilder]:
    """Return the builder class of `name`, which is a built-in target or an import path."""
    if ":" not in name:
        require_choice("entry of target_names", name, BUILT_IN)
        return BUILT_IN[name]
    cls = import_object(name, "target_names")
    require(
        isinstance(cls, type) and issubclass(cls, TargetBuilder),
        f"target_names: {name} is not a subclass of flyvla.datamodules.targets.TargetBuilder.",
    )
    return cls


def _compute_nearest_indices(input_size: int, output_size: int) -> Array:
    return ((np.arange(output_size) + 0.5) * input_size / output_size).astype(int)
