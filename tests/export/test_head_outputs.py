"""Named outputs of user-defined heads, through the torch pilot, the bundle and its parity check."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from flyvla.config.schema import load_recipe
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.errors import UserError
from flyvla.export.bundle import ExportConfig, export_bundle
from flyvla.head import Chunk, Head
from flyvla.loading import open_pilot
from flyvla.policy.cuda_graph_backend import CudaGraphBackend
from flyvla.policy.graphs import build_inference_graphs
from flyvla.policy.serialization import save_policy
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.replies import Reply
from flyvla.runtime.bundle import Bundle
from flyvla.runtime.parity import OUTPUT_MAGNITUDE, _compute_output_error
from flyvla.runtime.reasoning import ReasoningSpec

FRAMES = np.random.default_rng(0).integers(256, size=(3, 64, 128, 3), dtype=np.uint8)


@dataclass
class ProbeConfig:
    query_count: int = 0


class ProbeHead(Head):
    """Predicts no waypoints. Its outputs read the image tokens, and its queries or the last prompt token."""

    Config = ProbeConfig
    output_names = ("cells", "score", "label")

    def __init__(self, config, shape):
        super().__init__()
        self.projection = nn.Linear(shape.width, 3)
        if config.query_count:
            self.queries = nn.Parameter(torch.randn(config.query_count, shape.width))

    def predict_outputs(self, context):
        cells = self.projection(context.image)
        return {"cells": cells, "score": self.projection(context.hidden[:, -1])[:, 0], "label": cells[:, 0].argmax(-1)}


class ReasoningHead(Head):
    """A reasoning head that does not derive from the dual head. It takes noise and has an output."""

    Config = ProbeConfig
    output_names = ("confidence",)

    def __init__(self, config, shape):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(shape.horizon, shape.width))
        self.projection = nn.Linear(shape.width, 4)
        self.noise_shape = (shape.horizon, 3)

    @property
    def reasoning(self):
        return ReasoningSpec(thinking=False, relabel=0, moves=[[3.0, 0.0, 0.0, 0.0]] * 8)

    def predict(self, context, noise):
        values = self.projection(context.queries)
        return Chunk(values[..., :3] + noise, values[..., 3].sigmoid())

    def predict_outputs(self, context):
        return {"confidence": self.projection(context.queries)[..., 0]}


PROBES = [
    f"heads.plain={{type: '{__name__}:ProbeHead'}}",
    f"heads.queried={{type: '{__name__}:ProbeHead', query_count: 2}}",
]
PROBE_OUTPUTS = {f"{head}/{name}" for head in ("plain", "queried") for name in ProbeHead.output_names}
ACTION_HEADS = {
    "flow": ["heads.flow.depth=1"],
    "dual": ["heads.flow={type: dual, thinking: false}"],
    "custom": [f"heads.flow={{type: '{__name__}:ReasoningHead'}}"],
}
SMALL_MODEL = ["trunk.nano.depth=1", "observation.max_answer_tokens=3"]


@pytest.fixture
def parseable_completions(monkeypatch):
    """Random weights generate no parseable completion, so the pilot would only hold position."""
    monkeypatch.setattr("flyvla.runtime.pilot.parse_completion", lambda text, *_: Reply(text, None, "straight"))


def run_mission(pilot, seed=0):
    mission = pilot.start("Fly to the red tower.", seed)
    return [pilot.step(mission, frame, (12 * step, 0, 0, 0)) for step, frame in enumerate(FRAMES)]


def assert_same_outputs(actual, expected, atol):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert isinstance(actual[name], np.ndarray)
        np.testing.assert_allclose(actual[name], values, atol=atol, strict=True)


@pytest.mark.parametrize("action_head", ["flow", "dual"])
def test_pilot_outputs_match_training_forward_pass(action_head, make_policy, small_overrides):
    policy = make_policy(*SMALL_MODEL, "observation.history=1", *ACTION_HEADS[action_head], *PROBES)
    episode = load_recipe("demo", small_overrides).data.build().read("train")[1]
    dataset = NavigationDataset([episode], policy.preprocessor, policy.config.waypoints)
    observation = dataset.collate([dataset.sample(index) for index in range(3)]).observation
    with torch.no_grad():
        contexts = policy(observation, head_names=["plain", "queried"])
        expected = {
            f"{head}/{name}": values.numpy()
            for head, context in contexts.items()
            for name, values in policy.heads[head].predict_outputs(context).items()
        }

    pilot = create_torch_pilot(policy)
    assert set(pilot.output_names) == PROBE_OUTPUTS
    missions = pilot.start_all(["Stop.", episode.instruction], [0, 0])
    for index in range(3):
        images = [FRAMES[index], episode.frames.images[index]]
        _, plan = pilot.step_all(missions, images, episode.frames.poses[[index, index]])
        assert_same_outputs(plan.outputs, {name: values[index] for name, values in expected.items()}, atol=1e-4)


@pytest.mark.parametrize("action_head", ["flow", "dual"])
def test_output_heads_do_not_change_waypoints(action_head, make_policy, parseable_completions):
    policy = make_policy(*SMALL_MODEL, *ACTION_HEADS[action_head], *PROBES)
    with_outputs = run_mission(create_torch_pilot(policy))
    for name in ("plain", "queried"):
        policy.heads[name].output_names = ()
        policy.heads[name].predict_outputs = None
    assert not any("/" in name for name in build_inference_graphs(policy, "flow")["step"].output_names)
    for actual, expected in zip(with_outputs, run_mission(create_torch_pilot(policy)), strict=True):
        assert expected.outputs == {} and actual.reply == expected.reply
        np.testing.assert_allclose(actual.waypoints, expected.waypoints, atol=1e-4)


@pytest.mark.parametrize(("action_head", "precision"), [("flow", "fp16"), ("dual", "fp32"), ("custom", "fp32")])
def test_bundle_outputs_match_policy(
    action_head, precision, make_policy, parseable_completions, build_engines, tmp_path
):
    policy = make_policy(*SMALL_MODEL, *ACTION_HEADS[action_head], *PROBES)
    save_policy(policy, tmp_path / "policy", "{}")
    result = export_bundle(tmp_path / "policy", tmp_path / "bundle", trust_code=True, config=ExportConfig(precision))
    expected_names = PROBE_OUTPUTS | ({"flow/confidence"} if action_head == "custom" else set())
    assert {*result.output_errors, *result.output_mismatches} == expected_names
    manifest_outputs = json.loads((tmp_path / "bundle" / "manifest.json").read_text())["outputs"]
    assert manifest_outputs.keys() == expected_names
    cell_count = policy.trunk.template.rows * policy.trunk.template.columns
    assert manifest_outputs["plain/cells"] == {"shape": [cell_count, 3], "dtype": "float32"}
    assert manifest_outputs["plain/label"] == {"shape": [], "dtype": "int64"}

    tolerance = 1e-3 if precision == "fp32" else 0.05
    for head in (None,) if action_head == "flow" else ("waypoint", "language"):
        actual_plans = run_mission(open_pilot(tmp_path / "bundle", head))
        for actual, expected in zip(actual_plans, run_mission(create_torch_pilot(policy, head)), strict=True):
            assert actual.outputs.keys() == expected_names and actual.waypoints.any()
            assert_same_outputs(actual.outputs, expected.outputs, atol=tolerance)
            np.testing.assert_allclose(actual.waypoints, expected.waypoints, atol=tolerance)

    bundle = Bundle.from_directory(tmp_path / "bundle")
    policy.heads["queried"].projection.bias.data += 1
    with pytest.raises(UserError, match="its output queried/cells differs"):
        bundle.verify(create_torch_pilot(policy), "Verification failed")
    build_engines(tmp_path / "bundle")


def test_custom_reasoning_head_receives_noise(make_policy, parseable_completions):
    pilot = create_torch_pilot(make_policy(*SMALL_MODEL, *ACTION_HEADS["custom"]))
    assert np.abs(run_mission(pilot, seed=0)[0].waypoints - run_mission(pilot, seed=1)[0].waypoints).max() > 0.1


def test_unparseable_completion_keeps_outputs(make_policy):
    plan, *_ = run_mission(create_torch_pilot(make_policy(*SMALL_MODEL, *ACTION_HEADS["custom"], *PROBES)))
    assert plan.reply.action is None and not plan.waypoints.any()
    assert plan.outputs.keys() == PROBE_OUTPUTS | {"flow/confidence"}


def test_cuda_graph_backend_returns_outputs(make_policy, monkeypatch):
    def capture_cuda_graph(run):
        outputs = run()
        return lambda: [buffer.copy_(value) for buffer, value in zip(outputs, run(), strict=True)], outputs

    policy = make_policy(*SMALL_MODEL, *ACTION_HEADS["flow"], *PROBES)
    expected_plans = run_mission(create_torch_pilot(policy))
    monkeypatch.setattr("flyvla.policy.cuda_graph_backend.capture_cuda_graph", capture_cuda_graph)
    actual_plans = run_mission(create_torch_pilot(policy, backend=CudaGraphBackend))
    for actual, expected in zip(actual_plans, expected_plans, strict=True):
        np.testing.assert_allclose(
            actual.outputs["plain/cells"], expected.outputs["plain/cells"], atol=0.1, strict=True
        )


@pytest.mark.parametrize(
    ("edit_outputs", "message"),
    [
        (lambda outputs: {"cells": outputs["cells"]}, "heads.plain: predict_outputs returned"),
        (lambda outputs: outputs | {"cells": outputs["cells"][0]}, "the output cells has shape"),
        (lambda outputs: outputs | {"score": outputs["score"].sum()}, r"the output score has shape \[\]"),
    ],
)
def test_malformed_outputs_are_rejected(edit_outputs, message, make_policy):
    policy = make_policy(*SMALL_MODEL, *PROBES)
    head = policy.heads["plain"]
    head.predict_outputs = lambda context: edit_outputs(ProbeHead.predict_outputs(head, context))
    with pytest.raises(UserError, match=message):
        run_mission(create_torch_pilot(policy))


def test_output_error_scales_large_values_and_requires_matching_non_finite_values():
    expected = np.array([1.0, np.inf, np.nan])
    assert _compute_output_error(expected + 0.5, expected) == 0.5
    assert _compute_output_error(np.array([1.0, 2.0, np.nan]), expected) == np.inf
    assert np.isnan(_compute_output_error(np.array([np.nan, np.inf, np.nan]), expected))
    large = np.array([10 * OUTPUT_MAGNITUDE])
    assert _compute_output_error(large + 1, large) == pytest.approx(0.1)


def test_predict_command_prints_outputs(make_policy, run_cli, tmp_path):
    save_policy(make_policy(*SMALL_MODEL, *PROBES), tmp_path / "policy", "{}")
    Image.fromarray(FRAMES[0]).save(tmp_path / "frame.png")
    options = ["--image", tmp_path / "frame.png", "--instruction", "Fly to the red tower.", "--trust-code"]
    outputs = json.loads(run_cli("predict", tmp_path / "policy", *options))["outputs"]
    assert outputs.keys() == PROBE_OUTPUTS
    for name, values in run_mission(open_pilot(tmp_path / "policy", trust_code=True))[0].outputs.items():
        np.testing.assert_allclose(outputs[name], values, atol=1e-4)
