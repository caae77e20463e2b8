"""The interface between the pilot and an inference backend, such as torch or ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from flyvla.geometry import Array

# The inputs or outputs of a graph for one sample. A value is a NumPy array or a backend's handle to device memory.
NamedTensors = Mapping[str, Any]

ONNX_RUNTIME = "onnxruntime"
TENSORRT = "tensorrt"
BUNDLE_BACKENDS = (ONNX_RUNTIME, TENSORRT)
WEIGHTS_FILE = "weights.bin"  # shared by all graphs of a bundle
# A graph returns the named output NAME of the head HEAD as "outputs/HEAD/NAME".
HEAD_OUTPUT_PREFIX = "outputs/"


class Backend(Protocol):
    """Runs a policy's graphs by name."""

    def run(self, graph: str, rows: Sequence[NamedTensors]) -> list[NamedTensors]:
        """Run `graph`, and return one row of outputs for each of `rows`. Inputs that it does not name are ignored.

        An input is an array with a leading axis of size one, or an earlier output. Outputs stay on the device.
        """
        ...

    def fetch(self, value: Any) -> Array:
        """Return `value`, an output of `run`, as a NumPy array with a leading axis of size one."""
        ...


def select_head_outputs(outputs: NamedTensors) -> dict[str, Any]:
    """Return the heads' named outputs among a graph's `outputs`, by "HEAD/NAME"."""
    return {
        name.removeprefix(HEAD_OUTPUT_PREFIX): value
        for name, value in outputs.items()
        if name.startswith(HEAD_OUTPUT_PREFIX)
    }
