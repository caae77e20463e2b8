"""The ONNX Runtime backend, which runs a bundle on the CPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from onnx import TensorProto, helper

from flyvla.geometry import Array
from flyvla.runtime.backend import WEIGHTS_FILE, NamedTensors

# Prepacking is faster, but copies the weights. These graphs run rarely, so they share the memory-mapped file.
UNPACKED_GRAPHS = ("instruction", "question", "waypoints")
HALF_PRECISION_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class OnnxBackend:
    """Runs the ONNX files in `graphs`. They have a batch size of one, as on an aircraft, so rows run sequentially."""

    def __init__(self, graphs: Mapping[str, Path]) -> None:
        self._sessions = {
            name: _create_session(path, prepack=name not in UNPACKED_GRAPHS) for name, path in graphs.items()
        }

    def run(self, graph: str, rows: Sequence[NamedTensors]) -> list[NamedTensors]:
        """Run `graph` on each of `rows`."""
        session = self._sessions[graph]
        input_names = [value.name for value in session.get_inputs()]
        output_names = [value.name for value in session.get_outputs()]
        return [
            dict(zip(output_names, session.run(output_names, {name: row[name] for name in input_names}), strict=True))
            for row in rows
        ]

    def fetch(self, value: Array) -> Array:
        """Return `value`, which is already a NumPy array."""
        return value


def _create_session(path: Path, prepack: bool) -> Any:
    model = onnx.load(path, load_external_data=False)
    _upcast_matmuls(model.graph)
    # ONNX Runtime follows no symlink out of a directory, and the Hub's cache consists of such links.
    weights_path = path.with_name(WEIGHTS_FILE).resolve()
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = weights_path.name
    options = onnxruntime.SessionOptions()
    # Log only errors. It would warn about each large embedding table that it leaves in 16 bits.
    options.log_severity_level = 3
    for key, value in {
        # Each InferenceSession has a thread pool, and an idle one would spin on cores that the next graph needs.
        "force_spinning_stop": "1",
        "disable_prepacking": "0" if prepack else "1",
        "model_external_initializers_file_folder_path": str(weights_path.parent),
        # Without this, int8 matmuls overflow on x86 processors that lack VNNI.
        "x64quantprecision": "1",
    }.items():
        options.add_session_config_entry(f"session.{key}", value)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _upcast_matmuls(graph: onnx.GraphProto) -> None:
    """Emulate the 16-bit matmuls that the CPU lacks. As on a GPU, each accumulates in fp32 and rounds its result."""
    element_types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    nodes = []
    for node in graph.node:
        output_name = node.output[0]
        if node.op_type in ("MatMul", "Gemm") and element_types.get(output_name) in HALF_PRECISION_TYPES:
            for index, name in enumerate(node.input):
                node.input[index] = f"{output_name}_factor_{index}"
                nodes.append(helper.make_node("Cast", [name], [node.input[index]], to=TensorProto.FLOAT))
            node.output[0] = f"{output_name}_sum"
            nodes += [node, helper.make_node("Cast", node.output, [output_name], to=element_types[output_name])]
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
