"""Calibrated int8 quantization: symmetric Q/DQ pairs around each matmul, with SmoothQuant scaling of outliers."""

from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn

from flyvla.export.half_precision import ReducedPrecisionLayer
from flyvla.export.onnx import OPSET

INT8_MAX = 127
# The fraction of each channel's range that moves from the activations to the weights. Each layer uses the best value.
SMOOTHING_ALPHAS = (0.5, 0.7, 0.9)
# A layer whose relative output error exceeds this stays in fp16.
MAX_RELATIVE_ERROR = 0.03
SAMPLE_ROW_COUNT = 192


class ActivationObserver:
    """A forward pre-hook of `layer` that records each channel's maximum magnitude and a uniform sample of rows."""

    def __init__(self, layer: nn.Linear) -> None:
        self.max_magnitudes = torch.zeros(layer.in_features)
        self.rows = torch.empty(0, layer.in_features)
        self._priorities = torch.empty(0)
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2)
        self.max_magnitudes = torch.maximum(self.max_magnitudes, rows.abs().amax(0))
        # Reservoir sampling: keep the rows with the highest random priorities.
        priorities = torch.cat([self._priorities, torch.rand(len(rows), generator=self._generator)])
        self._priorities, indices = priorities.topk(min(SAMPLE_ROW_COUNT, len(priorities)))
        self.rows = torch.cat([self.rows, rows])[indices]


class Int8Linear(ReducedPrecisionLayer):
    """`layer` in int8, for inputs up to `max_magnitudes` per channel, smoothed with `smoothing_alpha`.

    Channels are scaled outside the Q/DQ pairs, because TensorRT allows only one scale for a matrix that is an input.
    """

    def __init__(self, layer: nn.Linear, max_magnitudes: Float[Tensor, " inputs"], smoothing_alpha: float) -> None:
        super().__init__(layer)
        weight = layer.weight.detach()
        max_magnitudes = max_magnitudes.clamp(min=1e-4 * float(max_magnitudes.max()) + 1e-12)
        smoothing = max_magnitudes**smoothing_alpha / weight.abs().amax(0).clamp(min=1e-6) ** (1 - smoothing_alpha)
        # Normalize, so that the activations and the weights both have the quantization scale 1 / INT8_MAX.
        smoothing = smoothing * (max_magnitudes / smoothing).max()
        smoothed_weight = (weight * smoothing).T
        self.input_scale = nn.Buffer(1 / smoothing)
        self.output_scale = nn.Buffer(smoothed_weight.abs().amax(0).clamp(min=1e-12))
        self.matrix = nn.Buffer((smoothed_weight / self.output_scale * INT8_MAX).round().to(torch.int8).contiguous())
        self.scale = nn.Buffer(torch.tensor(1 / INT8_MAX))
        self.zero_point = nn.Buffer(torch.zeros((), dtype=torch.int8))

    def forward(self, inputs: Tensor) -> Tensor:
        """Emit the ONNX operators for `inputs`. The result is symbolic, so this is only usable for tracing."""
        quantized = _emit_operator("QuantizeLinear", torch.int8, inputs * self.input_scale, self.scale, self.zero_point)
        activations = _emit_operator("DequantizeLinear", torch.float32, quantized, self.scale, self.zero_point)
        # ONNX Runtime fails on weights that share a zero point. An omitted one defaults to zero.
        weight = _emit_operator("DequantizeLinear", torch.float32, self.matrix, self.scale)
        return self.add_bias(activations @ weight * self.output_scale)

    def compute_error(self, rows: Float[Tensor, "rows inputs"]) -> float:
        """Return the mean relative error on `rows`. It is per row, so that a few huge tokens cannot hide the others."""
        quantized = (rows * self.input_scale * INT8_MAX).round().clamp(-INT8_MAX - 1, INT8_MAX)
        actual = quantized @ self.matrix.float() * self.output_scale / INT8_MAX**2
        expected = rows @ self.weight.detach().T
        return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)).mean())


def quantize_layers(layers: Mapping[str, nn.Linear], calibrate: Callable[[], None]) -> dict[str, Int8Linear]:
    """Observe the inputs of `layers` while `calibrate` runs, and quantize those within `MAX_RELATIVE_ERROR`."""
    observers = {name: ActivationObserver(layer) for name, layer in layers.items()}
    hooks = [layer.register_forward_pre_hook(observers[name]) for name, layer in layers.items()]
    calibrate()
    for hook in hooks:
        hook.remove()
    int8_layers = {}
    for name, observer in observers.items():
        if not len(observer.rows):
            continue
        candidates = (Int8Linear(layers[name], observer.max_magnitudes, alpha) for alpha in SMOOTHING_ALPHAS)
        scored_candidates = ((candidate.compute_error(observer.rows), candidate) for candidate in candidates)
        error, best_layer = min(scored_candidates, key=lambda pair: pair[0])
        if error <= MAX_RELATIVE_ERROR:
            int8_layers[name] = best_layer
    return int8_layers


def _emit_operator(name: str, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
    return torch.onnx.ops.symbolic(name, inputs, dtype=dtype, shape=inputs[0].shape, version=OPSET)
