"""Caches the output of a frozen vision tower, so that each training image is encoded once."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from flyvla.datamodules.batch import MicroBatch
from flyvla.trunks.base import Trunk


class VisionFeatureCache:
    """CPU cache of vision features, limited to `max_gib`. It never evicts, because access is uniformly random."""

    def __init__(self, trunk: Trunk, max_gib: float) -> None:
        self.trunk = trunk
        self.free_bytes = max_gib * 2**30
        self.features_by_key: dict[Hashable, Tensor] = {}

    @torch.no_grad()
    def add_features(self, micro_batch: MicroBatch) -> MicroBatch:
        """Return `micro_batch` with the features of its images, encoding those that are not cached."""
        images = micro_batch.observation.images
        missing_rows = {key: row for row, key in enumerate(micro_batch.image_keys) if key not in self.features_by_key}
        # On the CPU, rounding must not depend on the other images of a batch, or a resumed run would differ.
        batch_size = len(images) if images.is_cuda else 1
        batches = images[list(missing_rows.values())].split(batch_size) if missing_rows else ()
        encoded = (features for batch in batches for features in self.trunk.encode_images(batch))
        new_features = dict(zip(missing_rows, encoded, strict=True))
        for key, features in new_features.items():
            if features.nbytes <= self.free_bytes:
                self.features_by_key[key] = features.cpu()
                self.free_bytes -= features.nbytes
        image_features = [
            new_features[key] if key in new_features else self.features_by_key[key].to(images.device)
            for key in micro_batch.image_keys
        ]
        observation = replace(micro_batch.observation, image_features=torch.stack(image_features))
        return replace(micro_batch, observation=observation)
