import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from flyvla.config.schema import load_recipe
from flyvla.errors import UserError
from flyvla.export.bundle import ExportConfig, export_bundle
from flyvla.loading import open_pilot
from flyvla.policy.serialization import load_policy
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.replies import Reply
from flyvla.runtime.bundle import Bundle
from flyvla.training.runner import train
from flyvla.trunks.base import Trunk
from flyvla.vqa import DialogueTurn, Question

# TensorRT rejects these operators, or has computed them incorrectly.
UNSUPPORTED_OPERATORS = {
    "NonZero",
    "CumSum",
    "Attention",
    "SequenceAt",
    "SplitToSequence",
    "Loop",
    "If",
    "ScatterND",
    "RandomNormal",
    "RandomNormalLike",
}


HEADS = {
    "flow": [
        "observation.memory=events",
        "heads.flow={prior: motion, max_committed: 2, steps: 2, yaw: true, depth: 1}",
        "heads.language={}",
        "questions.source=city",
    ],
    "dual": ["observation={past_actions: 2, history: 1}", "heads.flow={type: dual, thinking: false}"],
    "waypoint": ["observation={order: image_first, history: 1}", "heads.flow.type=waypoint"],
}
FAMILIES = ["qwen3_vl", "qwen3_5", "small_smolvlm"]
# The other combinations are exported in fp32.
FP16_CASES = [("qwen3_5", "flow"), ("qwen3_vl", "dual"), ("small_smolvlm", "flow"), ("small_smolvlm", "waypoint")]


def run_mission(path, seed=3):
    pilot = open_pilot(path)
    rng = np.random.default_rng(1)
    mission = pilot.start("Fly to the red tower, then turn left.", seed)
    plans = []
    for step, frame in enumerate(rng.integers(256, size=(5, 45, 80, 3), dtype=np.uint8)):
        pose = step * np.array([30, 1, -1, 0.1])
        committed = [pose + np.array([3, 1, 0, 0])] * min(step, pilot.max_committed)
        plans.append(pilot.step(mission, frame, pose, committed))
    return np.array([np.column_stack([plan.waypoints, plan.stop]) for plan in plans])


def assert_portable(bundle):
    for onnx_path in bundle.glob("*.onnx"):
        model = onnx.load(onnx_path, load_external_data=False)
        assert [(opset.domain, opset.version <= 20) for opset in model.opset_import] == [("", True)]
        assert not UNSUPPORTED_OPERATORS & {node.op_type for node in model.graph.node}
        assert sys.prefix.encode() not in onnx_path.read_bytes()


def test_bundle_matches_policy(trained_policy, bundle):
    np.testing.assert_allclose(run_mission(bundle), run_mission(trained_policy), atol=1e-3)
    assert np.abs(run_mission(bundle, seed=4) - run_mission(trained_policy)).max() > 0.01
    assert_portable(bundle)


def test_bundle_supports_memory_prior_and_committed_waypoints(v2_policy, tmp_path):
    export_bundle(v2_policy, tmp_path, flow_steps=1)
    np.testing.assert_allclose(run_mission(tmp_path), run_mission(v2_policy), atol=1e-3)
    assert_portable(tmp_path)
    pilot = open_pilot(tmp_path)
    assert len(pilot.prototypes) == 4 and pilot.prototypes == open_pilot(v2_policy).prototypes
    frame = np.zeros((9, 16, 3), "uint8")
    questions = [Question(frame, "What is this?"), Question(frame, "And then?", [DialogueTurn("Where to?", "left")])]
    assert pilot.answer_questions(questions) == open_pilot(v2_policy).answer_questions(questions)


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_head_trains_exports_and_builds_on_every_family(
    family, heads, request, small_overrides, build_engines, tmp_path, monkeypatch
):
    """`nano` belongs to the Qwen3-VL family. Each family and opset head is exported in both precisions."""
    precision = "fp16" if (family, heads) in FP16_CASES else "fp32"
    trunk = f"trunk={{name: {request.getfixturevalue(family)}, lora: {{rank: 2}}, random_weights: {'smol' in family}}}"
    observation = "observation={image_size: [64, 64], max_answer_tokens: 24, max_instruction_tokens: 80}"
    recipe = load_recipe(
        "demo", [*small_overrides, trunk, observation, "stages.sft={steps: 2, batch_size: 4}", *HEADS[heads]]
    )
    directory = train(recipe, tmp_path / "run")
    header = (tmp_path / "run/logs/sft/version_0/metrics.csv").read_text().splitlines()[0]
    assert all(f"{name}/" in header for name in recipe.heads)

    export_bundle(directory, tmp_path / "bundle", config=ExportConfig(precision))
    assert_portable(tmp_path / "bundle")
    step_onnx = (tmp_path / "bundle" / "step.onnx").read_bytes()
    assert b"lora_" not in step_onnx and (heads == "dual" or b"embed_tokens" not in step_onnx)
    if precision == "fp32":
        # Random weights generate no parseable completion, so the pilot would only hold position.
        monkeypatch.setattr("flyvla.runtime.pilot.parse_completion", lambda text, *_: Reply(text, None, "straight"))
        plans = run_mission(tmp_path / "bundle")
        np.testing.assert_allclose(plans, run_mission(directory), atol=1e-3)
        assert plans.any()
    build_engines(tmp_path / "bundle")


def test_verify_fails_when_tokens_differ(freefly_policy, freefly_bundle):
    policy = load_policy(freefly_policy)
    policy.trunk.compute_logits = lambda hidden: policy.trunk.model.lm_head(hidden).roll(1, -1)
    with pytest.raises(UserError, match="tokens differ from the policy's"):
        Bundle.from_directory(freefly_bundle).verify(create_torch_pilot(policy), "Verification failed")


def test_weights_shared_by_five_graphs_are_stored_once(freefly_policy, freefly_bundle):
    weight_bytes = (freefly_bundle / "weights.bin").stat().st_size
    assert 0.8 < weight_bytes / (freefly_policy / "model.safetensors").stat().st_size < 1.1


def test_failed_export_keeps_previous_bundle(trained_policy, bundle, copy_directory, monkeypatch):
    output_directory = copy_directory(bundle)
    monkeypatch.setattr(Trunk, "merge_lora", lambda trunk: trunk.decoder.norm.weight.data.neg_())
    with pytest.raises(UserError, match="differ from the policy's"):
        export_bundle(trained_policy, output_directory)
    np.testing.assert_array_equal(run_mission(output_directory), run_mission(bundle))
    assert list(output_directory.parent.iterdir()) == [output_directory]


def test_open_pilot_rejects_settings_fixed_at_export(bundle, copy_directory):
    with pytest.raises(UserError, match="exported with flow_steps=1"):
        open_pilot(bundle, flow_steps=2)


@pytest.mark.parametrize("subcommand", ["verify", "engine", "serve"])
def test_corrupt_mismatched_or_newer_bundle_is_rejected(subcommand, bundle, freefly_bundle, copy_directory, run_cli):
    directory = copy_directory(bundle)
    (directory / "weights.bin").write_bytes(b"")
    assert "weights.bin is corrupt" in run_cli(subcommand, directory, status=2)
    shutil.copy(freefly_bundle / "step.onnx", directory)
    assert "step.onnx is corrupt: its checksum differs" in run_cli(subcommand, directory, status=2)
    (directory / "check.npz").unlink()
    assert "check.npz is missing" in run_cli(subcommand, directory, status=2)
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    assert "format version 99" in run_cli(subcommand, directory, status=2)


def test_runtime_and_cli_do_not_import_torch(bundle):
    script = f"""
import json, sys, numpy, flyvla.cli
from flyvla.runtime import open_bundle
pilot = open_bundle({str(bundle)!r})
pilot.step(pilot.start("Fly."), numpy.zeros((9, 16, 3), "uint8"))
print(json.dumps(list(sys.modules)))
"""
    modules = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert "onnxruntime" in modules and not {"torch", "lightning", "transformers", "warp", "omegaconf"} & set(modules)
