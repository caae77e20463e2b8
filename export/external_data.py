"""The ONNX external-data file that all graphs of a bundle share, with each weight stored once."""

import hashlib
from pathlib import Path

import numpy as np
import onnx_ir as ir

from flyvla.runtime.backend import WEIGHTS_FILE

# Smaller tensors stay in their graph, where shape inference can read them.
MIN_EXTERNAL_BYTES = 1024
ALIGNMENT = 256


class ExternalDataWriter:
    """Appends weights to the weights file in `directory`, deduplicated by content."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / WEIGHTS_FILE
        self.path.touch()
        self._offsets: dict[bytes, int] = {}

    def store_weights(self, model: ir.Model) -> None:
        """Move the weights of `model` to the file. A weight that is already there is referenced, not rewritten."""
        with self.path.open("ab") as file:
            for name, value in model.graph.initializers.items():
                tensor = value.const_value
                if tensor is None or tensor.nbytes < MIN_EXTERNAL_BYTES:
                    continue
                content = np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data
                content_hash = hashlib.sha256(content).digest()
                if content_hash not in self._offsets:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    self._offsets[content_hash] = file.tell()
                    file.write(content)
                value.const_value = ir.ExternalTensor(
                    location=WEIGHTS_FILE,
                    offset=self._offsets[content_hash],
                    length=tensor.nbytes,
                    dtype=tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=name,
                )
