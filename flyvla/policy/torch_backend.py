"""The eager PyTorch inference backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flyvla.geometry import Array
from flyvla.policy.graphs import build_inference_graphs
from flyvla.policy.model import Policy
from flyvla.runtime.backend import NamedTensors, select_head_outputs
from flyvla.runtime.pilot import Pilot


class BatchRow(NamedTuple):
    """A reference to one row of a batched output."""

    batch: Tensor
    row_index: int


class TorchBackend:
    """Runs all rows as one batch on the device of `policy`. `head` names the head that predicts waypoints."""

    def __init__(self, policy: Policy, head: str) -> None:
        self.graphs = build_inference_graphs(policy, head)
        self.device = next(policy.parameters()).device

    @torch.no_grad()
    def run(self, graph: str, rows: Sequence[NamedTensors]) -> list[NamedTensors]:
        """Run `graph` on `rows`, and return references to the rows of its outputs."""
        module = self.graphs[graph]
        inputs = [self._collate([row[name] for row in rows]) for name in module.input_names]
        outputs = dict(zip(module.output_names, self.compute(graph, inputs), strict=True))
        return [{name: BatchRow(output, index) for name, output in outputs.items()} for index in range(len(rows))]

    def compute(self, graph: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run `graph` on the batched `inputs`."""
        return self.graphs[graph](*inputs)

    def fetch(self, value: Any) -> Array:
        """Return `value`, an output of `run`, as a NumPy array."""
        return self._collate([value]).cpu().numpy()

    def upload(self, array: Array) -> Tensor:
        """Copy `array` to the device."""
        return torch.from_numpy(array).to(self.device)

    def _collate(self, values: Sequence[Any]) -> Tensor:
        first_value = values[0]
        if all(isinstance(value, BatchRow) and value.batch is first_value.batch for value in values):
            # Avoid copying a KV cache that is fed straight back, as it is for each token.
            indices = [value.row_index for value in values]
            if indices == list(range(len(first_value.batch))):
                return first_value.batch
            start = indices[0]
            is_contiguous = indices == list(range(start, start + len(values)))
            return first_value.batch[slice(start, start + len(values)) if is_contiguous else indices]
        if not any(isinstance(value, BatchRow) for value in values):
            return self.upload(np.concatenate(values))
        return torch.cat([self._collate([value]) for value in values])


def create_torch_pilot(policy: Policy, head: str | None = None, backend: type[TorchBackend] = TorchBackend) -> Pilot:
    """Create a pilot that runs `policy` on an instance of `backend`.

    `head` names the head that predicts waypoints, by default the first. For a reasoning head it may also be
    "waypoint" or "language".
    """
    head_name = policy.resolve_action_head(head)
    action_head = policy.heads[head_name]
    torch_backend = backend(policy, head_name)
    graph_outputs = dict.fromkeys(name for graph in torch_backend.graphs.values() for name in graph.output_names)
    pilot = Pilot(
        backend=torch_backend,
        preprocessor=policy.preprocessor,
        waypoints=policy.config.waypoints,
        noise_shape=action_head.noise_shape or (),
        max_committed=action_head.max_committed,
        prototypes=action_head.prototypes(),
        supports_vqa=policy.writes_text,
        reasoning=action_head.reasoning,
        cameras=policy.cameras,
        output_names=tuple(select_head_outputs(graph_outputs)),
    )
    return pilot.flown_by(head) if head in pilot.heads else pilot
