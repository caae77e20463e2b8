"""The low-latency CUDA backend: bf16, CUDA graphs, and no host synchronization until the waypoints are fetched."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flyvla.geometry import Array
from flyvla.policy.model import Policy
from flyvla.policy.torch_backend import TorchBackend

# These run throughout a mission, with static shapes.
CAPTURED_GRAPHS = ("vision", "event", "step")
WARMUP_RUN_COUNT = 3


class CudaGraphBackend(TorchBackend):
    """Replays CUDA graphs for a batch of one. It modifies `policy` in place, which is then for inference only."""

    def __init__(self, policy: Policy, head: str) -> None:
        policy.trunk.merge_lora()
        # Autocast would convert the weights at every step, which takes longer than reading them.
        for layer in policy.modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(layer.weight.detach().bfloat16())
        super().__init__(policy, head)
        self._captured_graphs: dict[str, CapturedGraph] = {}

    def compute(self, graph: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run `graph` on `inputs` under autocast, capturing it on first use if its shapes are static."""
        # A replay would keep reading a cached conversion after autocast had freed it.
        with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False):
            if graph not in CAPTURED_GRAPHS or len(inputs[0]) > 1:
                return super().compute(graph, inputs)
            if graph not in self._captured_graphs:
                self._captured_graphs[graph] = CapturedGraph(self.graphs[graph], inputs)
            return self._captured_graphs[graph](inputs)

    def upload(self, array: Array) -> Tensor:
        """Copy `array` to the device asynchronously. A blocking copy would wait for the previous graph."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def fetch(self, value: Any) -> Array:
        """Return `value` as a NumPy array, in fp32 if it is floating-point, because NumPy has no bf16."""
        tensor = self._collate([value]).cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


class CapturedGraph:
    """`module` captured as a CUDA graph, with static input and output buffers in the shapes that `inputs` give."""

    def __init__(self, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        self._previous_inputs = list(inputs)
        self._static_inputs = [tensor.clone() for tensor in inputs]
        self._replay, self._static_outputs = capture_cuda_graph(lambda: module(*self._static_inputs))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for buffer, previous, tensor in zip(self._static_inputs, self._previous_inputs, inputs, strict=True):
            # The instruction's KV cache is constant during a mission, so it is copied once.
            if tensor is not previous:
                buffer.copy_(tensor)
        self._previous_inputs = list(inputs)
        self._replay()
        # The pilot retains past frames and events, which the next replay would overwrite.
        return [tensor.clone() for tensor in self._static_outputs]


def capture_cuda_graph(run: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Capture `run`, and return the replay function and the static outputs.

    Kernels are selected and compiled on first use, which cannot be captured, so `run` is warmed up first. Torch
    requires a side stream for the warm-up.
    """
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARMUP_RUN_COUNT):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()
    return graph.replay, outputs
