"""Building a bundle's TensorRT engines, and caching them by graph, TensorRT version and GPU."""

import importlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from flyvla import __version__
from flyvla.config.environment import is_writable
from flyvla.errors import UserError, require
from flyvla.runtime.backend import WEIGHTS_FILE
from flyvla.runtime.bundle import Bundle
from flyvla.runtime.tensorrt import find_installed_library
from flyvla.runtime.tensorrt.cuda import get_gpu_name
from flyvla.storage.cache import compute_hash, get_cache_directory
from flyvla.storage.files import write_file_atomically

MIN_VERSION = (10, 3)
MAX_MAJOR_VERSION = 11
# A smaller weight is not worth sharing, and may be a scale or a shape, which TensorRT needs as a constant.
MIN_SHARED_BYTES = 1 << 16


@dataclass(frozen=True)
class WeightLocation:
    """The byte range of a weight in an external-data file."""

    path: Path
    offset: int
    length: int


class EngineCache:
    """The engines of `bundle`.

    An engine holds a copy of its constants, so weights that several graphs use become inputs, and are loaded once.
    """

    def __init__(self, bundle: Bundle) -> None:
        if not (library := find_installed_library()):
            raise UserError("TensorRT is not installed. JetPack has it: create the venv with --system-site-packages.")
        self.bundle = bundle
        self.trt = importlib.import_module(library)
        self.gpu = get_gpu_name()
        self.version = f"{library} {self.trt.__version__}"
        if library == "tensorrt":
            version = tuple(map(int, self.trt.__version__.split(".")[:2]))
            require(
                version >= MIN_VERSION and version[0] <= MAX_MAJOR_VERSION,
                f"{self.version} is not supported, expected a version from 10.3 to 11.",
            )
            require(self.gpu, "TensorRT builds for the local GPU, and CUDA finds none. Build on the target computer.")
        self.logger = self.trt.Logger(self.trt.Logger.ERROR)
        weights_by_graph = {graph: _find_shareable_weights(path) for graph, path in bundle.graphs.items()}
        use_counts = Counter(location for weights in weights_by_graph.values() for location in set(weights.values()))
        self.shared_weights = {
            graph: {name: location for name, location in weights.items() if use_counts[location] > 1}
            for graph, weights in weights_by_graph.items()
        }

    def get_engine_path(self, graph: str) -> Path:
        """Return the cache path of the engine for `graph`, whether or not it has been built."""
        checksums = self.bundle.manifest["sha256"]
        cache_key = [
            checksums[self.bundle.graphs[graph].name],
            checksums[WEIGHTS_FILE],
            sorted(self.shared_weights[graph]),
            self.version,
            self.gpu,
            __version__,
        ]
        return get_cache_directory() / "engines" / f"{graph}-{compute_hash(cache_key)[:24]}.engine"

    def build_engine(self, graph: str) -> None:
        """Build and cache the engine for `graph`.

        The network is strongly typed: the graph sets every precision, so the same calls work in TensorRT 10 and 11.
        """
        trt = self.trt
        onnx_path = self.bundle.graphs[graph]
        directory = self.get_engine_path(graph).parent
        require(is_writable(directory), f"{directory} is read-only. Set XDG_CACHE_HOME to a writable directory.")
        builder = trt.Builder(self.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self.logger)
        if not parser.parse(self.load_onnx_model(graph).SerializeToString(), str(onnx_path)):
            raise UserError(f"{self.version} cannot parse {onnx_path}: {parser.get_error(0)}")
        config = builder.create_builder_config()
        # The graph keeps an operation in fp32 only where it needs the full precision.
        config.clear_flag(trt.BuilderFlag.TF32)
        inputs = map(network.get_input, range(network.num_inputs))
        if dynamic_inputs := [tensor for tensor in inputs if -1 in tuple(tensor.shape)]:
            profile = builder.create_optimization_profile()
            # The minimum, optimal and maximum lengths of the KV cache.
            lengths = (2, self.bundle.preprocessor.navigation_length, self.bundle.max_cache_length)
            for tensor in dynamic_inputs:
                shapes = ([size if size >= 0 else length for size in tensor.shape] for length in lengths)
                profile.set_shape(tensor.name, *shapes)
            config.add_optimization_profile(profile)
        engine = builder.build_serialized_network(network, config)
        require(engine is not None, f"{self.version} cannot build {onnx_path}. See its log above.")
        with write_file_atomically(self.get_engine_path(graph)) as temp_path:
            temp_path.write_bytes(engine)

    def load_engine(self, runtime: Any, graph: str) -> Any:
        """Deserialize the cached engine for `graph` with the TensorRT `runtime`."""
        path = self.get_engine_path(graph)
        remedy = f"Run: flyvla engine {self.bundle.directory}"
        require(path.is_file(), f"There is no {graph} engine for {self.version} on {self.gpu}. {remedy}")
        engine = runtime.deserialize_cuda_engine(path.read_bytes())
        require(engine is not None, f"{path} is corrupt. {remedy} --rebuild")
        return engine

    def load_onnx_model(self, graph: str) -> onnx.ModelProto:
        """Return the ONNX model of `graph`, with its shared weights converted to inputs."""
        model = onnx.load(self.bundle.graphs[graph], load_external_data=False)
        for tensor in [tensor for tensor in model.graph.initializer if tensor.name in self.shared_weights[graph]]:
            model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            model.graph.initializer.remove(tensor)
        return model


def _find_shareable_weights(onnx_path: Path) -> dict[str, WeightLocation]:
    tensors = onnx.load(onnx_path, load_external_data=False).graph.initializer
    external_data = {
        tensor.name: ExternalDataInfo(tensor)
        for tensor in tensors
        if uses_external_data(tensor) and len(tensor.dims) > 1
    }
    return {
        name: WeightLocation(path=onnx_path.parent / info.location, offset=info.offset or 0, length=length)
        for name, info in external_data.items()
        if (length := info.length or 0) >= MIN_SHARED_BYTES
    }
