"""Writing a bundle, and verifying that it reproduces its policy."""

import gc
import math
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from flyvla.config.redaction import redact_recipe
from flyvla.config.stored_recipe import format_recipe, read_stored_recipe
from flyvla.console import console, track_progress
from flyvla.errors import require, require_choice
from flyvla.export.calibration_data import CalibrationData, ensure_completed_event, generate_city_inputs
from flyvla.export.external_data import ExternalDataWriter
from flyvla.export.half_precision import convert_precision, find_convertible_layers
from flyvla.export.onnx import export_graph
from flyvla.export.quantization import quantize_layers
from flyvla.policy.graphs import build_inference_graphs
from flyvla.policy.model import Policy
from flyvla.policy.serialization import load_policy
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.runtime.bundle import Bundle
from flyvla.runtime.parity import TOLERANCES, ParityReference, ParityResult, RecordingBackend
from flyvla.runtime.pilot import Pilot
from flyvla.storage.files import write_text
from flyvla.storage.hub import find_policy
from flyvla.storage.manifest import BUNDLE, POLICY, RECIPE_FILE, TOKENIZER_FILE
from flyvla.storage.trained_episodes import TrainedEpisodes

REQUIREMENTS_PATH = Path(__file__).with_name("requirements.txt")


@dataclass(frozen=True)
class ExportConfig:
    """The options of `flyvla export`."""

    precision: str = "fp32"
    tolerance: float | None = None  # in meters; None is the default tolerance of `precision`
    use_training_frames: bool = False  # take the parity inputs, which the bundle stores, from a training episode
    overrides: Sequence[str] = ()  # of the data settings in the policy's recipe
    calibration_episodes: int = 32

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, TOLERANCES)
        require(
            self.tolerance is None or 0 < self.tolerance < math.inf,
            f"The tolerance is {self.tolerance}, expected a finite number of meters above 0.",
        )
        require(
            self.requires_data or not self.overrides,
            "Overrides configure the training data, which only --precision int8 and --own-frames read. Remove them.",
        )

    @property
    def requires_data(self) -> bool:
        """Whether the export reads the policy's training data."""
        return self.precision == "int8" or self.use_training_frames


def export_bundle(
    policy_path: str | Path,
    output_directory: str | Path,
    head: str | None = None,
    flow_steps: int | None = None,
    trust_code: bool = False,
    config: ExportConfig | None = None,
) -> ParityResult:
    """Export the policy at `policy_path` to `output_directory`, and return the result of the parity check.

    If the check fails, nothing is written. `head`, `flow_steps` and `trust_code` are as in `open_pilot`. `config` sets
    the precision, by default fp32.
    """
    with BUNDLE.write_atomically(Path(output_directory)) as temp_directory:
        _write_bundle(
            policy_directory=find_policy(policy_path),
            output_directory=temp_directory,
            head=head,
            flow_steps=flow_steps,
            trust_code=trust_code,
            config=config or ExportConfig(),
        )
        # The tracer leaves the policy in reference cycles, and loading the bundle needs as much memory again.
        gc.collect()
        bundle = Bundle.from_directory(temp_directory)
        return bundle.verify(bundle.create_pilot(), "No bundle was written")


def _write_bundle(
    policy_directory: Path,
    output_directory: Path,
    head: str | None,
    flow_steps: int | None,
    trust_code: bool,
    config: ExportConfig,
) -> None:
    policy = load_policy(policy_directory, flow_steps, trust_code)
    pilot = create_torch_pilot(policy, head)
    head_name = policy.resolve_action_head(head)
    calibration_data = None
    if config.requires_data:
        calibration_data = CalibrationData.from_policy_directory(
            policy_directory,
            overrides=config.overrides,
            trust_code=trust_code,
            pilot=pilot,
            episode_count=config.calibration_episodes,
        )
    if calibration_data and config.use_training_frames:
        parity_inputs = calibration_data.episodes[0]
    else:
        parity_inputs = generate_city_inputs(pilot.preprocessor)
    # Record before LoRA is merged, so that the merge is verified too. This also gives each graph example inputs.
    recording = RecordingBackend(pilot, ensure_completed_event(parity_inputs, pilot.preprocessor))
    reference = recording.reference
    reference.save(output_directory)
    policy.trunk.merge_lora()

    int8_layers: dict[str, nn.Module] = {}
    if calibration_data and config.precision == "int8":
        layers = find_convertible_layers(policy, head_name)
        int8_layers |= quantize_layers(layers, lambda: calibration_data.replay(pilot))
        weight_counts = {name: layer.weight.numel() for name, layer in layers.items()}
        fraction = sum(weight_counts[name] for name in int8_layers) / sum(weight_counts.values())
        console.print(f"{len(int8_layers)} of {len(layers)} layers are int8, with {fraction:.0%} of their weights.")
    if config.precision != "fp32":
        convert_precision(policy, head_name, config.precision, int8_layers)

    graphs = build_inference_graphs(policy, head_name)
    writer = ExternalDataWriter(output_directory)
    for name, graph in track_progress(graphs.items(), "Exporting graphs"):
        example_inputs = {key: recording.fetch(recording.last_inputs[name][key]) for key in graph.input_names}
        export_graph(graph, example_inputs, output_directory / f"{name}.onnx", writer)
        gc.collect()
    for path in (policy_directory / TOKENIZER_FILE, REQUIREMENTS_PATH):
        shutil.copyfile(path, output_directory / path.name)
    # A policy of format version 1 has an unredacted recipe.
    write_text(output_directory / RECIPE_FILE, format_recipe(redact_recipe(read_stored_recipe(policy_directory))))
    TrainedEpisodes.read(policy_directory).write(output_directory)
    manifest = {
        **_describe_bundle(policy, head_name, pilot, config),
        "outputs": _describe_outputs(reference),
        "finished": POLICY.read_index(policy_directory)["finished"],
        "graphs": {name: f"{name}.onnx" for name in graphs},
    }
    BUNDLE.write_manifest(output_directory, manifest)


def _describe_bundle(policy: Policy, head_name: str, pilot: Pilot, config: ExportConfig) -> dict[str, Any]:
    tolerance = TOLERANCES[config.precision]
    return {
        **policy.to_manifest(),
        "head": head_name,
        "flown_by": pilot.head if pilot.reasoning else None,
        "reasoning": pilot.reasoning and asdict(pilot.reasoning),
        "flow_steps": policy.config.get_head_setting(head_name, "steps"),
        "precision": config.precision,
        "tolerance": asdict(replace(tolerance, metres=config.tolerance or tolerance.metres)),
        "template": asdict(policy.trunk.template),
        "noise_shape": pilot.noise_shape,
        "max_committed": pilot.max_committed,
        "prototypes": list(map(asdict, pilot.prototypes)),
    }


def _describe_outputs(reference: ParityReference) -> dict[str, Any]:
    return {name: {"shape": values.shape[1:], "dtype": values.dtype.name} for name, values in reference.outputs.items()}
