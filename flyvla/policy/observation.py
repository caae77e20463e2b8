"""The batched inputs of the policy."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from flyvla.geometry import Array
from flyvla.head import ActionPrefix
from flyvla.runtime.history import STATE_SIZE
from flyvla.runtime.preprocessor import TokenizedPrompt

T = TypeVar("T")

# If more of a batch's prefixes are unique than this, a separate forward pass costs more than it saves.
MAX_UNIQUE_FRACTION = 0.75


@dataclass(frozen=True)
class EventBatch:
    """The events in the memory of every sample of a batch, ordered by sample and then from oldest to newest."""

    actions: Float[Tensor, "events steps 4"]
    lengths: Int[Tensor, " events"]
    anchors: Int[Tensor, "events 2"]  # indices into `Observation.images`
    ages: Int[Tensor, "batch slots"]  # -1 for an empty slot


@dataclass(frozen=True)
class SharedPrefixes:
    """The unique prompt prefixes of a batch in which many rows have the same prefix."""

    unique_rows: Int[Tensor, " prefixes"]  # one row for each unique prefix
    inverse_indices: Int[Tensor, " batch"]  # each row's index into `unique_rows`
    suffix_length: int  # the number of tokens after the prefix

    @staticmethod
    def from_keys(keys: Sequence[Hashable], suffix_length: int) -> "SharedPrefixes | None":
        """Group the rows with equal `keys`, which differ in their last `suffix_length` tokens. None if few repeat."""
        row_by_key = {key: row for row, key in enumerate(keys)}
        if len(row_by_key) > MAX_UNIQUE_FRACTION * len(keys):
            return None
        index_by_key = {key: index for index, key in enumerate(row_by_key)}
        return SharedPrefixes(
            unique_rows=torch.tensor(list(row_by_key.values())),
            inverse_indices=torch.tensor([index_by_key[key] for key in keys]),
            suffix_length=suffix_length,
        )


@dataclass(frozen=True)
class Observation:
    """A batch of prompts, with the images and the robot states that they refer to."""

    prompt: TokenizedPrompt[Tensor]
    images: UInt8[Tensor, "images height width 3"]  # each sample's current frame, then all past frames
    frames: Int[Tensor, "batch frames"]  # the indices of the images in each prompt, oldest first
    state: Float[Tensor, "batch state"]
    events: EventBatch | None = None
    past_actions: Int[Tensor, "batch actions"] | None = None
    instruction_prefixes: SharedPrefixes | None = None
    history_prefixes: SharedPrefixes | None = None  # all tokens before the current frame
    image_features: Float[Tensor, "images levels cells width"] | None = None  # cached outputs of the vision tower

    @staticmethod
    def from_questions(
        prompt: TokenizedPrompt[Array], images: Sequence[Array], image_indices: Sequence[int] | None = None
    ) -> "Observation":
        """Return a VQA batch. `image_indices` maps each row of `prompt` to one of `images`, if rows share images."""
        frames = torch.tensor(image_indices or range(len(images)))[:, None]
        return Observation(
            prompt=convert_prompt_to_tensors(prompt),
            images=torch.from_numpy(np.stack(images)),
            frames=frames,
            state=torch.zeros(len(frames), STATE_SIZE),
        )


@dataclass(frozen=True)
class EncodedObservation:
    """An observation after the vision tower and the event encoder, whose outputs a pilot caches."""

    frames: list[Float[Tensor, "batch levels cells width"]]
    state: Float[Tensor, "batch state"]
    events: Float[Tensor, "batch slots tokens width"] | None = None
    ages: Int[Tensor, "batch slots"] | None = None
    committed: ActionPrefix | None = None
    past_actions: Float[Tensor, "batch actions width"] | None = None


def convert_prompt_to_tensors(prompt: TokenizedPrompt[Array]) -> TokenizedPrompt[Tensor]:
    """Return `prompt` as tensors that share memory with its arrays."""
    return TokenizedPrompt(**{name: torch.from_numpy(array) for name, array in vars(prompt).items()})


def move_to_device(value: T, device: torch.device) -> T:
    """Return `value` with its tensors on `device`, including those in nested dataclasses and mappings."""
    if isinstance(value, Tensor):
        return cast(T, value.to(device))
    if isinstance(value, Mapping):
        return cast(T, {key: move_to_device(item, device) for key, item in value.items()})
    cls: Any = type(value)
    return cls(**move_to_device(vars(value), device)) if is_dataclass(value) else value
