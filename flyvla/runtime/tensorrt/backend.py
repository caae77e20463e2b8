"""The TensorRT backend. Outputs stay on the device, and an engine with static shapes is replayed as a CUDA graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flyvla.errors import require
from flyvla.geometry import Array
from flyvla.runtime.backend import NamedTensors
from flyvla.runtime.tensorrt.cuda import CudaDevice, DeviceArray
from flyvla.runtime.tensorrt.engines import EngineCache, WeightLocation


class TensorRtBackend:
    """Loads and runs the engines of `engines`, with one device copy of the weights that they share."""

    def __init__(self, engines: EngineCache) -> None:
        require(engines.gpu, "CUDA finds no GPU to run the engines on.")
        self._engines = engines
        self._device = CudaDevice()
        self._runtime = engines.trt.Runtime(engines.logger)
        locations = {location for weights in engines.shared_weights.values() for location in weights.values()}
        self._weights = {location: self._upload_weight(location) for location in locations}
        self._runners = {
            graph: EngineRunner(
                trt=engines.trt,
                engine=engines.load_engine(self._runtime, graph),
                device=self._device,
                weights={name: self._weights[location] for name, location in weights.items()},
            )
            for graph, weights in engines.shared_weights.items()
        }

    def run(self, graph: str, rows: Sequence[NamedTensors]) -> list[NamedTensors]:
        """Enqueue `graph` for each of `rows`."""
        return list(map(self._runners[graph], rows))

    def fetch(self, value: DeviceArray | Array) -> Array:
        """Return `value` as a NumPy array."""
        return self._device.fetch(value) if isinstance(value, DeviceArray) else value

    def _upload_weight(self, location: WeightLocation) -> DeviceArray:
        content = np.memmap(location.path, dtype=np.uint8, mode="r", offset=location.offset, shape=(location.length,))
        return self._device.copy_into(self._device.allocate(content.shape, np.uint8, persistent=True), content)


class EngineRunner:
    """Runs `engine` on `device`. `trt` is the TensorRT module, and `weights` are the engine's shared-weight inputs."""

    def __init__(self, trt: Any, engine: Any, device: CudaDevice, weights: Mapping[str, DeviceArray]) -> None:
        self._engine = engine
        self._device = device
        self._context = engine.create_execution_context()
        require(self._context is not None, "The GPU has too little free memory to run the engines.")
        names = [name for name in map(engine.get_tensor_name, range(engine.num_io_tensors)) if name not in weights]
        self._dtypes = {name: trt.nptype(engine.get_tensor_dtype(name)) for name in names}
        self._input_names = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._output_names = [name for name in names if name not in self._input_names]
        self._bind_arrays(weights)
        shapes = {name: tuple(engine.get_tensor_shape(name)) for name in names}
        self._static_buffers = {}
        if not any(-1 in shapes[name] for name in self._input_names):
            self._static_buffers = {
                name: device.allocate(shapes[name], self._dtypes[name], persistent=True) for name in names
            }
            self._bind_arrays(self._static_buffers)
        self._previous_inputs: dict[str, Any] = {}
        self._replay: Callable[[], None] | None = None

    def __call__(self, row: NamedTensors) -> NamedTensors:
        return self._run_static(row) if self._static_buffers else self._run_dynamic(row)

    def _run_static(self, row: NamedTensors) -> NamedTensors:
        """Replay the CUDA graph. It uses fixed addresses, so values are copied to and from the static buffers."""
        for name in self._input_names:
            # Outputs are immutable, so the instruction's KV cache is copied once per mission.
            if not (isinstance(row[name], DeviceArray) and row[name] is self._previous_inputs.get(name)):
                self._device.copy_into(self._static_buffers[name], row[name])
                self._previous_inputs[name] = row[name]
        if self._replay:
            self._replay()
        else:
            # TensorRT completes its initialization on the first run, which must not be captured.
            self._enqueue()
            self._replay = self._device.capture_graph(self._enqueue)
        return {name: self._clone_to_device(name, self._static_buffers[name]) for name in self._output_names}

    def _run_dynamic(self, row: NamedTensors) -> NamedTensors:
        """Enqueue the engine directly. A growing KV cache changes shape on every run, which a CUDA graph cannot."""
        inputs = {
            name: row[name] if isinstance(row[name], DeviceArray) else self._clone_to_device(name, row[name])
            for name in self._input_names
        }
        for name, array in inputs.items():
            require(
                self._context.set_input_shape(name, array.shape),
                f"The engine does not accept the shape {array.shape} for its input {name}.",
            )
        outputs = {
            name: self._device.allocate(tuple(self._context.get_tensor_shape(name)), self._dtypes[name])
            for name in self._output_names
        }
        self._bind_arrays(inputs | outputs)
        self._enqueue()
        return outputs

    def _clone_to_device(self, name: str, value: DeviceArray | Array) -> DeviceArray:
        return self._device.copy_into(self._device.allocate(tuple(value.shape), self._dtypes[name]), value)

    def _bind_arrays(self, arrays: Mapping[str, DeviceArray]) -> None:
        for name, array in arrays.items():
            require(self._context.set_tensor_address(name, array.address), f"The engine has no tensor {name}.")

    def _enqueue(self) -> None:
        require(self._context.execute_async_v3(int(self._device.stream)), "TensorRT could not run an engine.")
