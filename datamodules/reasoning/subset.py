"""Selects the GRPO subset: the frames that best match their text, with "straight" actions undersampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer

from flyvla.console import console, track_progress
from flyvla.datamodules.dataset import FrameReference, NavigationDataset
from flyvla.distributed import SINGLE_PROCESS, DistributedContext
from flyvla.errors import require, require_fraction, require_positive
from flyvla.geometry import Array
from flyvla.trunks.loading import has_vocabulary, load_pretrained

BATCH_SIZE = 32


@dataclass
class SubsetConfig:
    """The `subset` section of a GRPO stage."""

    size: int = 10_000
    straight_share: float = 0.4  # fraction of samples whose action is "straight"
    model: str | None = "google/siglip-base-patch16-224"  # a CLIP-style model; None selects at random
    candidates: int | None = None  # size of the random sample to score; by default all samples

    def __post_init__(self) -> None:
        require_positive(self, "size", "candidates")
        require_fraction(self, "straight_share")


def select_subset(
    dataset: NavigationDataset,
    config: SubsetConfig,
    seed: int,
    device: str,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> NavigationDataset:
    """Return the highest-scoring samples of `dataset`, in the size and action ratio of `config`.

    `seed` shuffles the candidates. Each rank of `distributed` scores its shard of them on `device`.
    """
    candidates = sample_candidates(dataset, config, seed)
    # Without a model, equal scores keep the random order of the candidates.
    scores = np.zeros(len(candidates))
    if config.model:
        local_indices = range(len(candidates))[distributed.rank_slice]
        frame_references = [candidates.get_frame_reference(index) for index in local_indices]
        scores[distributed.rank_slice] = ImageTextScorer(config.model, device)(frame_references)
        scores = np.sum(distributed.all_gather(scores), axis=0)
    ranking = np.argsort(-scores, kind="stable")
    is_straight = _compute_straight_mask(candidates)[ranking]
    straight_count, maneuver_count = compute_subset_counts(candidates, config)
    if (size := straight_count + maneuver_count) < config.size:
        console.print(f"The data have only {size:,} samples at subset.straight_share={config.straight_share}.")
    return candidates.select_subset([*ranking[is_straight][:straight_count], *ranking[~is_straight][:maneuver_count]])


def sample_candidates(dataset: NavigationDataset, config: SubsetConfig, seed: int) -> NavigationDataset:
    """Return `config.candidates` samples of `dataset`, shuffled by `seed`."""
    return dataset.select_subset(np.random.default_rng(seed).permutation(len(dataset))[: config.candidates].tolist())


def compute_subset_counts(candidates: NavigationDataset, config: SubsetConfig) -> tuple[int, int]:
    """Return how many straight samples and how many other samples to select from `candidates`.

    If either class is too small for `config.size`, the total is reduced and `config.straight_share` is preserved.
    """
    is_straight = _compute_straight_mask(candidates)
    class_sizes = [(is_straight.sum(), config.straight_share), ((~is_straight).sum(), 1 - config.straight_share)]
    size = min(
        config.size, *(int(sample_count / fraction + 1e-6) for sample_count, fraction in class_sizes if fraction)
    )
    require(
        size,
        f"The GRPO subset is empty: {is_straight.sum():,} of {len(is_straight):,} candidates are straight, which "
        f"cannot give subset.straight_share={config.straight_share}. Change that value.",
    )
    straight_count = round(size * config.straight_share)
    return straight_count, size - straight_count


class ImageTextScorer:
    """Scores image-text similarity on `device`, with the CLIP-style model `name` (a Hub id or a directory)."""

    def __init__(self, name: str, device: str) -> None:
        self.require_usable(name)
        self.model = _load_component(AutoModel, name).to(device).eval()
        self.tokenizer = _load_component(AutoTokenizer, name)
        self.image_processor = _load_component(AutoImageProcessor, name)

    @staticmethod
    def require_usable(name: str) -> None:
        """Raise a UserError unless `name` is a CLIP-style model with a tokenizer. The weights are not loaded."""
        model_class = AutoModel._model_mapping.get(type(_load_component(AutoConfig, name)), None)
        # CLIP-style models have no common base class in transformers, so this method identifies them.
        require(hasattr(model_class, "get_text_features"), f"subset.model: {name} is not a CLIP-style model.")
        require(
            has_vocabulary(_load_component(AutoTokenizer, name)),
            f"subset.model: {name} has no tokenizer. Add the model's tokenizer files to it.",
        )

    @torch.no_grad()
    def __call__(self, frame_references: Sequence[FrameReference]) -> Array:
        """Return the cosine similarity of each of `frame_references` to its rationale, or else to its instruction."""
        scores = []
        max_length = self.model.config.text_config.max_position_embeddings
        for start in track_progress(range(0, len(frame_references), BATCH_SIZE), "Matching frames with their text"):
            batch = frame_references[start : start + BATCH_SIZE]
            texts = [(frame.label and frame.label.rationale) or frame.episode.instruction for frame in batch]
            # SigLIP was trained on text padded to its full length, and pools the last position.
            text_inputs = self.tokenizer(
                texts, padding="max_length", truncation=True, max_length=max_length, return_tensors="pt"
            )
            images = [frame.load_image().convert("RGB") for frame in batch]
            image_inputs = self.image_processor(images, return_tensors="pt")
            output = self.model(**text_inputs.to(self.model.device), **image_inputs.to(self.model.device))
            scores += torch.cosine_similarity(output.image_embeds, output.text_embeds).tolist()
        return np.array(scores)


def _compute_straight_mask(dataset: NavigationDataset) -> Array:
    labels = (dataset.get_frame_reference(index).label for index in range(len(dataset)))
    return np.array([bool(label and label.action == "straight") for label in labels])


def _load_component(auto_class: Any, name: str) -> Any:
    return load_pretrained(auto_class.from_pretrained, name, "subset.model")
