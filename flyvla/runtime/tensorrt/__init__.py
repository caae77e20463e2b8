"""The TensorRT backend and its engines. NVIDIA's libraries are imported only on use."""

from importlib.util import find_spec

from flyvla.runtime.backend import ONNX_RUNTIME, TENSORRT

# The Jetson's library, and the one for desktop GPUs, which has the same API and also builds without a GPU.
LIBRARIES = ("tensorrt", "tensorrt_rtx")


def find_installed_library() -> str | None:
    """Return the module name of the installed TensorRT, or None."""
    return next(filter(find_spec, LIBRARIES), None)


def select_backend() -> str:
    """Return "tensorrt" if TensorRT and a GPU are available, even with no engines built, or else "onnxruntime"."""
    if not find_installed_library():
        return ONNX_RUNTIME
    from flyvla.runtime.tensorrt.cuda import get_gpu_name

    return TENSORRT if get_gpu_name() else ONNX_RUNTIME
