import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from flyvla.errors import UserError
from flyvla.export.bundle import ExportConfig, export_bundle
from flyvla.export.quantization import SMOOTHING_ALPHAS, Int8Linear, quantize_layers
from flyvla.policy.serialization import load_policy, save_policy
from flyvla.runtime.parity import ParityReference


def get_weight_bytes(directory):
    return (directory / "weights.bin").stat().st_size


def test_channel_outliers_are_smoothed_and_token_outliers_prevent_quantization():
    layers = {name: nn.Linear(64, 64) for name in ("channel", "token", "unused")}
    channel_outliers, token_outliers = torch.randn(2, 500, 64)
    channel_outliers[:, 3] *= 200
    layers["channel"].weight.data[:, 3] /= 200
    token_outliers[0] *= 1000
    int8_layers = quantize_layers(
        layers, lambda: [layers["channel"](channel_outliers), layers["token"](token_outliers)]
    )
    assert list(int8_layers) == ["channel"] and int8_layers["channel"].compute_error(channel_outliers) < 0.02
    per_tensor_magnitudes = channel_outliers.abs().max().expand(64)
    unsmoothed = Int8Linear(layers["channel"], per_tensor_magnitudes, SMOOTHING_ALPHAS[-1])
    assert unsmoothed.compute_error(channel_outliers) > 0.1


def test_int8_bundle_is_symmetric_calibrated_and_small(trained_policy, bundle, run_cli, build_engines, tmp_path):
    run_cli("export", trained_policy, "--out", tmp_path, "--precision", "int8", "--own-frames")
    result = json.loads(run_cli("verify", tmp_path, "--json", "--backend", "onnxruntime"))
    assert 1e-4 < result["error"] < 0.5 and get_weight_bytes(tmp_path) < 0.5 * get_weight_bytes(bundle)
    graph = onnx.load(tmp_path / "step.onnx").graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [constants[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert len(zero_points) > 10 and all(value == 0 and value.dtype == np.int8 for value in zero_points)
    assert not np.array_equal(ParityReference.load(tmp_path).inputs.poses, ParityReference.load(bundle).inputs.poses)
    build_engines(tmp_path)


def test_policy_that_overflows_fp16_is_rejected_and_exports_in_bf16(trained_policy, build_engines, tmp_path):
    policy = load_policy(trained_policy)
    mlp = policy.trunk.decoder.layers[0].mlp
    mlp.up_proj.weight.data *= 2.0**17
    mlp.down_proj.weight.data /= 2.0**17
    save_policy(policy, tmp_path / "policy", "{}")
    with pytest.raises(UserError, match="No bundle was written"):
        export_bundle(tmp_path / "policy", tmp_path / "bundle", config=ExportConfig("fp16"))
    assert not (tmp_path / "bundle").exists()
    assert export_bundle(tmp_path / "policy", tmp_path / "bundle", config=ExportConfig("bf16")).error > 1e-4
    build_engines(tmp_path / "bundle")
