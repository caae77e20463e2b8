"""The tests of the CUDA graph backend that need no GPU. `test_cuda.py` has the others."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from flyvla.errors import UserError
from flyvla.loading import open_pilot
from flyvla.policy.cuda_graph_backend import CAPTURED_GRAPHS, CudaGraphBackend
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.runtime.parity import TOLERANCES, ParityInputs, RecordingBackend

PARITY_INPUTS = ParityInputs(
    instruction="Fly to the red tower.",
    frames=np.random.default_rng(0).integers(256, size=(6, 64, 64, 3), dtype=np.uint8),
    poses=np.arange(6)[:, None] * np.array([30.0, 0, 0, 0.1]),
)


@pytest.fixture
def policy(qwen3_5, make_policy):
    observation = "observation={image_size: [64, 64], memory: events}"
    return make_policy(f"trunk.name={qwen3_5}", observation, "heads.flow={prior: motion, max_committed: 2}")


def test_replayed_graphs_match_eager_execution(policy, monkeypatch):
    def capture_cuda_graph(run):
        """Like a CUDA graph, read and write the same tensors on every replay."""
        outputs = run()
        return lambda: [buffer.copy_(value) for buffer, value in zip(outputs, run(), strict=True)], outputs

    fp32_chunks = RecordingBackend(create_torch_pilot(policy), PARITY_INPUTS).chunks
    monkeypatch.setattr("flyvla.trunks.gated_delta.should_use_fused_kernel", lambda _: True)
    monkeypatch.setattr("flyvla.policy.cuda_graph_backend.capture_cuda_graph", capture_cuda_graph)
    pilot = create_torch_pilot(policy, backend=CudaGraphBackend)
    replayed_chunks = RecordingBackend(pilot, PARITY_INPUTS).chunks
    assert set(pilot.backend._captured_graphs) == set(CAPTURED_GRAPHS)
    np.testing.assert_allclose(replayed_chunks, fp32_chunks, atol=TOLERANCES["bf16"].metres)

    monkeypatch.setattr("flyvla.policy.cuda_graph_backend.CAPTURED_GRAPHS", ())
    np.testing.assert_array_equal(replayed_chunks, RecordingBackend(pilot, PARITY_INPUTS).chunks)


@pytest.mark.parametrize("use_kernels", [False, True])
def test_captured_graphs_neither_read_values_nor_use_host_tensors(policy, use_kernels, monkeypatch):
    pilot = create_torch_pilot(policy)
    recording = RecordingBackend(pilot, PARITY_INPUTS)
    monkeypatch.setattr("flyvla.trunks.gated_delta.should_use_fused_kernel", lambda _: use_kernels)
    # Meta tensors have no values, and cannot be combined with CPU tensors.
    policy.to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    for name in CAPTURED_GRAPHS:
        graph = pilot.backend.graphs[name]
        arrays = [recording.fetch(recording.last_inputs[name][key]) for key in graph.input_names]
        assert all(output.is_meta for output in graph(*(torch.from_numpy(array).to("meta") for array in arrays)))


def test_realtime_is_rejected_without_gpu_and_for_bundles(trained_policy, bundle, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for directory, message in ((trained_policy, "needs a CUDA GPU"), (bundle, "is a bundle")):
        with pytest.raises(UserError, match=message):
            open_pilot(directory, realtime=True)
