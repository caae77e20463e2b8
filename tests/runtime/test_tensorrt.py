"""The TensorRT backend's memory reuse and CUDA graphs, on a mock that uses host memory and ONNX Runtime."""

import ctypes
import json
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from flyvla.errors import UserError
from flyvla.export.bundle import export_bundle
from flyvla.runtime.bundle import Bundle

trt = pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx has no wheel for this platform")

from flyvla.runtime.tensorrt import cuda, engines  # noqa: E402
from flyvla.runtime.tensorrt.backend import TensorRtBackend  # noqa: E402


class MockCudaRuntime:
    """Takes its enums from `real_runtime`, and implements its functions on the host."""

    def __init__(self, real_runtime):
        self.real_runtime = real_runtime
        self.allocations = []
        self.captured_work = None
        self.launch_count = 0

    def __getattr__(self, name):
        attribute = getattr(self.real_runtime, name)
        if isinstance(attribute, type):
            return attribute
        return lambda *args: (self.real_runtime.cudaError_t.cudaSuccess, self.call_function(name, *args))

    def call_function(self, name, *args):
        if name == "cudaMalloc":
            self.allocations.append(np.full(args[0], 255, np.uint8))
            return self.allocations[-1].ctypes.data
        if name == "cudaMemcpyAsync":
            ctypes.memmove(*args[:3])
        elif name == "cudaStreamBeginCapture":
            self.captured_work = []
        elif name == "cudaStreamEndCapture":
            graph = self.captured_work
            self.captured_work = None
            return graph
        elif name == "cudaGraphInstantiate":
            return args[0]
        elif name == "cudaGraphLaunch":
            self.launch_count += 1
            args[0][0]()
        return 0


class MockEngine:
    """Acts as both a TensorRT engine and its execution context."""

    def __init__(self, model, directory, runtime):
        onnx.load_external_data_for_model(model, str(directory))
        self.session = onnxruntime.InferenceSession(model.SerializeToString())
        self.runtime = runtime
        self.tensor_types = {value.name: value.type.tensor_type for value in [*model.graph.input, *model.graph.output]}
        self.input_names = [value.name for value in model.graph.input]
        self.num_io_tensors = len(self.tensor_types)
        self.addresses = {}
        # Until `set_input_shape` is called, this makes the dynamic axes of both inputs and outputs -1.
        self.cache_length = -2

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return list(self.tensor_types)[index]

    def get_tensor_dtype(self, name):
        return {1: trt.float32, 2: trt.uint8, 7: trt.int64, 9: trt.bool}[self.tensor_types[name].elem_type]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if name in self.input_names else trt.TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        length = max(self.cache_length + (name not in self.input_names), -1)
        return [length if axis.dim_param else axis.dim_value for axis in self.tensor_types[name].shape.dim]

    def set_input_shape(self, name, shape):
        if name == "mask":
            self.cache_length = shape[1]
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        arrays = {name: self.get_array_view(name) for name in self.tensor_types}

        def run_session():
            output_names = [name for name in arrays if name not in self.input_names]
            results = self.session.run(output_names, {name: arrays[name] for name in self.input_names})
            for name, result in zip(output_names, results, strict=True):
                arrays[name][...] = result

        if self.runtime.captured_work is None:
            run_session()
        else:
            self.runtime.captured_work.append(run_session)
        return True

    def get_array_view(self, name):
        shape = self.get_tensor_shape(name)
        dtype = np.dtype(trt.nptype(self.get_tensor_dtype(name)))
        memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(self.addresses[name])
        return np.frombuffer(memory, dtype).reshape(shape)


@pytest.fixture(autouse=True)
def isolate_engine_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_backend_passes_parity_check_and_reuses_memory(freefly_bundle, monkeypatch):
    runtime = MockCudaRuntime(cuda.runtime)
    bundle = Bundle.from_directory(freefly_bundle)
    monkeypatch.setattr(cuda, "runtime", runtime)
    monkeypatch.setattr(cuda, "_release_resources", lambda *_: None)
    monkeypatch.setattr(engines, "get_gpu_name", lambda: "host")
    monkeypatch.setattr(engines, "MIN_SHARED_BYTES", 1024)
    cache = engines.EngineCache(bundle)
    cache.trt = SimpleNamespace(Runtime=lambda _: None, nptype=trt.nptype, TensorIOMode=trt.TensorIOMode)
    cache.load_engine = lambda _, graph: MockEngine(cache.load_onnx_model(graph), bundle.directory, runtime)
    monkeypatch.setattr(Bundle, "_create_backend", lambda *_: TensorRtBackend(cache))
    pilot = bundle.create_pilot()
    assert set(cache.shared_weights["token"].values()) & set(cache.shared_weights["step"].values())

    allocation_counts = []
    for _ in range(3):
        assert bundle.verify(pilot, "Verification failed").error < 1e-3
        allocation_counts.append(len(runtime.allocations))
    assert allocation_counts[1] == allocation_counts[2] and runtime.launch_count > 20


def test_engines_are_cached_by_graph_version_and_gpu(bundle, freefly_bundle, run_cli, monkeypatch):
    assert run_cli("engine", bundle).count("built in") == 3
    second_output = run_cli("engine", bundle)
    assert second_output.count(".engine: ") == 3 and "built in" not in second_output
    cache = engines.EngineCache(Bundle.from_directory(bundle))
    other_cache = engines.EngineCache(Bundle.from_directory(freefly_bundle))
    assert cache.get_engine_path("step").exists() and not other_cache.get_engine_path("step").exists()
    for attribute in ("version", "gpu"):
        with monkeypatch.context() as patch, pytest.raises(UserError, match=r"no step engine.*flyvla engine"):
            patch.setattr(cache, attribute, "another")
            cache.load_engine(None, "step")


@pytest.mark.cuda
def test_engines_pass_parity_check_on_gpu(v2_policy, freefly_bundle, run_cli, tmp_path):
    export_bundle(v2_policy, tmp_path / "v2")
    for directory in (tmp_path / "v2", freefly_bundle):
        run_cli("engine", directory)
        assert json.loads(run_cli("verify", directory, "--json"))["backend"] == "tensorrt"
