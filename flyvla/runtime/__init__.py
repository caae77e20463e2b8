"""Inference. Nothing here imports torch, so a bundle runs with only NumPy and ONNX Runtime."""

from flyvla.runtime.bundle import open_bundle
from flyvla.runtime.pilot import Pilot

__all__ = ["Pilot", "open_bundle"]
