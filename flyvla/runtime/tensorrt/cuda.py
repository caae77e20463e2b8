"""A minimal wrapper of the CUDA runtime: one stream, a caching allocator, and CUDA graphs."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flyvla.errors import UserError
from flyvla.geometry import Array

try:
    from cuda.bindings import runtime
except ImportError as error:
    raise UserError("TensorRT needs the cuda-python package, of the same major version as CUDA.") from error


def check_status(result: tuple[Any, ...]) -> Any:
    """Return the value in `result`, the (status, *values) tuple of a CUDA call. Raise a UserError if it failed."""
    status, *values = result
    if status != runtime.cudaError_t.cudaSuccess:
        raise UserError(f"CUDA failed with {status.name}.")
    return values[0] if values else None


def get_gpu_name() -> str | None:
    """Return the name and the compute capability of the current GPU, or None if there is none."""
    try:
        properties = check_status(runtime.cudaGetDeviceProperties(check_status(runtime.cudaGetDevice())))
    except (UserError, RuntimeError):
        return None
    return f"{properties.name.decode()}, sm{properties.major}{properties.minor}"


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A contiguous array in GPU memory."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class CudaDevice:
    """Queues all work on one stream, so a buffer can be reused as soon as its `DeviceArray` is garbage-collected."""

    def __init__(self) -> None:
        self.stream = check_status(runtime.cudaStreamCreate())
        self._free_addresses: dict[int, list[int]] = defaultdict(list)  # by size in bytes
        self._graphs: list[Any] = []
        self._addresses: list[int] = []
        weakref.finalize(self, _release_resources, self.stream, self._graphs, self._addresses)

    def allocate(self, shape: tuple[int, ...], dtype: Any, persistent: bool = False) -> DeviceArray:
        """Return an uninitialized array of `shape` and `dtype`.

        Unless it is `persistent`, its size is rounded up to a power of two, so that a KV cache that has grown by a
        token fits in the previous buffer.
        """
        byte_count = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
        size = byte_count if persistent else 1 << (byte_count - 1).bit_length()
        free_addresses = self._free_addresses[size]
        if not free_addresses:
            self._addresses.append(int(check_status(runtime.cudaMalloc(size))))
            free_addresses.append(self._addresses[-1])
        array = DeviceArray(free_addresses.pop(), shape, np.dtype(dtype))
        weakref.finalize(array, free_addresses.append, array.address)
        return array

    def copy_into(self, target: DeviceArray, value: DeviceArray | Array) -> DeviceArray:
        """Enqueue a copy of `value` into `target`, and return `target`."""
        if tuple(value.shape) != target.shape:
            raise ValueError(f"value has shape {value.shape}, expected {target.shape}.")
        if isinstance(value, DeviceArray):
            self._copy_bytes(target.address, value.address, target.nbytes)
        else:
            # CUDA stages a copy from pageable memory before the call returns, so `host_array` may then be freed.
            host_array = np.ascontiguousarray(value, target.dtype)
            self._copy_bytes(target.address, host_array.ctypes.data, target.nbytes)
        return target

    def fetch(self, array: DeviceArray) -> Array:
        """Copy `array` to the host, and synchronize the stream."""
        host_array = np.empty(array.shape, array.dtype)
        self._copy_bytes(host_array.ctypes.data, array.address, array.nbytes)
        check_status(runtime.cudaStreamSynchronize(self.stream))
        return host_array

    def capture_graph(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Capture the work that `enqueue` queues, without running it, and return a function that replays it."""
        stream = self.stream
        mode = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        check_status(runtime.cudaStreamBeginCapture(stream, mode))
        enqueue()
        graph = check_status(runtime.cudaStreamEndCapture(stream))
        executable = check_status(runtime.cudaGraphInstantiate(graph, 0))
        check_status(runtime.cudaGraphDestroy(graph))
        self._graphs.append(executable)
        return lambda: check_status(runtime.cudaGraphLaunch(executable, stream))

    def _copy_bytes(self, target_address: int, source_address: int, size: int) -> None:
        if size:
            direction = runtime.cudaMemcpyKind.cudaMemcpyDefault
            check_status(runtime.cudaMemcpyAsync(target_address, source_address, size, direction, self.stream))


def _release_resources(stream: Any, graphs: list[Any], addresses: list[int]) -> None:
    runtime.cudaStreamSynchronize(stream)
    for graph in graphs:
        runtime.cudaGraphExecDestroy(graph)
    for address in addresses:
        runtime.cudaFree(address)
    runtime.cudaStreamDestroy(stream)
