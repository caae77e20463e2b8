"""The parity check, in which a bundle must reproduce the recorded outputs of its policy.

It runs on export, and on each machine that runs the bundle.
"""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from flyvla.errors import require
from flyvla.geometry import Array, to_world
from flyvla.runtime.backend import HEAD_OUTPUT_PREFIX, NamedTensors, select_head_outputs
from flyvla.runtime.decoding import NEXT_PREFIX
from flyvla.runtime.pilot import Pilot
from flyvla.runtime.reasoning import WAYPOINT_HEAD

REFERENCE_FILE = "check.npz"
QUESTION = "Where?"
# Enough to show that the KV cache grows correctly. A policy that never ends its answer would decode for minutes.
MAX_ANSWER_TOKENS = 24
# The tolerances suit waypoints, which reach this magnitude by default. A larger named output is scaled down to it.
OUTPUT_MAGNITUDE = 36.0


@dataclass(frozen=True)
class Tolerance:
    """The limits of the parity check. The field names are manifest keys."""

    metres: float  # the maximum error of a waypoint coordinate, a yaw, a stop probability or a named output
    tokens: float  # the fraction that may differ, because rounding can flip the argmax of two near-equal logits


TOLERANCES = {
    "fp32": Tolerance(metres=0.01, tokens=0.0),
    "fp16": Tolerance(metres=0.05, tokens=0.02),
    "bf16": Tolerance(metres=0.4, tokens=0.05),
    "int8": Tolerance(metres=1.5, tokens=0.15),
}


@dataclass(frozen=True)
class ParityInputs:
    """An instruction and a sequence of observations."""

    instruction: str
    frames: Array  # [steps, height, width, 3]
    poses: Array  # [steps, 4]

    def replay(self, pilot: Pilot) -> None:
        """Run one step of `pilot` per frame, cycling through the numbers of committed waypoints that it supports."""
        mission = pilot.start(self.instruction)
        for step, (frame, pose) in enumerate(zip(self.frames, self.poses, strict=True)):
            committed_count = step % (pilot.max_committed + 1)
            distances = np.arange(1, committed_count + 1)[:, None] * (pilot.waypoints.spacing or 1.0)
            committed = to_world(distances * np.array([1.0, 0.05, 0.0, 0.01]), pose)
            pilot.step(mission, frame, pose, committed)


@dataclass(frozen=True)
class ParityResult:
    """The differences from the reference, and timings. The field names are the keys of `flyvla verify --json`."""

    error: float  # the maximum over the waypoints and the stop probabilities
    mean_error: float
    tokens: int
    differing_tokens: int
    milliseconds: dict[str, float]  # the median run time of each graph
    decisions_a_second: float
    output_errors: dict[str, float] = field(default_factory=dict)  # for each floating-point named output
    output_mismatches: dict[str, float] = field(default_factory=dict)  # for each other one, the fraction that differs

    def require_within(self, tolerance: Tolerance, error_prefix: str) -> None:
        """Raise a UserError that starts with `error_prefix` if a difference exceeds `tolerance`."""
        require(
            self.error <= tolerance.metres,
            f"{error_prefix}: its waypoints differ from the policy's by {self.error:.3g} m, "
            f"and the tolerance is {tolerance.metres:g} m.",
        )
        require(
            self.differing_tokens <= math.ceil(tolerance.tokens * self.tokens),
            f"{error_prefix}: {self.differing_tokens} of its {self.tokens} tokens differ from the policy's.",
        )
        for name, error in self.output_errors.items():
            require(
                error <= tolerance.metres,
                f"{error_prefix}: its output {name} differs from the policy's by {error:.3g}, "
                f"and the tolerance is {tolerance.metres:g}.",
            )
        for name, fraction in self.output_mismatches.items():
            require(
                fraction <= tolerance.tokens,
                f"{error_prefix}: its output {name} differs from the policy's in {fraction:.1%} of the elements, "
                f"and the tolerance is {tolerance.tokens:.0%}.",
            )


@dataclass(frozen=True)
class ParityReference:
    """The inputs of the parity check, and the policy's outputs for them."""

    inputs: ParityInputs
    tokens: Array
    chunks: Array
    outputs: Mapping[str, Array]  # [steps, ...] for each named output

    def save(self, directory: Path) -> None:
        """Write the reference into the bundle at `directory`."""
        arrays = {**asdict(self.inputs), "tokens": self.tokens, "chunks": self.chunks}
        arrays |= {HEAD_OUTPUT_PREFIX + name: values for name, values in self.outputs.items()}
        np.savez_compressed(directory / REFERENCE_FILE, **arrays)

    @staticmethod
    def load(directory: Path) -> "ParityReference":
        """Read the reference of the bundle at `directory`."""
        with np.load(directory / REFERENCE_FILE) as archive:
            arrays = dict(archive)
        return ParityReference(
            inputs=ParityInputs(instruction=str(arrays["instruction"]), frames=arrays["frames"], poses=arrays["poses"]),
            tokens=arrays["tokens"],
            chunks=arrays["chunks"],
            outputs=select_head_outputs(arrays),
        )

    def compare(self, pilot: Pilot) -> ParityResult:
        """Run `pilot` on the inputs, and measure its differences from the reference."""
        recording = RecordingBackend(pilot, self.inputs, forced_tokens=self.tokens)
        actual = recording.reference
        errors = np.abs(actual.chunks - self.chunks)
        output_errors = {}
        output_mismatches = {}
        for name, expected in self.outputs.items():
            require(name in actual.outputs, f"The output {name} is missing.")
            if np.issubdtype(expected.dtype, np.floating):
                output_errors[name] = _compute_output_error(actual.outputs[name], expected)
            else:
                output_mismatches[name] = float(np.mean(actual.outputs[name] != expected))
        return ParityResult(
            error=float(errors.max()),
            mean_error=float(errors[..., :3].mean()),
            tokens=len(self.tokens),
            differing_tokens=int(np.not_equal(actual.tokens, self.tokens).sum()),
            milliseconds={graph: 1000 * float(np.median(times)) for graph, times in recording.run_seconds.items()},
            decisions_a_second=recording.decision_rate,
            output_errors=output_errors,
            output_mismatches=output_mismatches,
        )


class RecordingBackend:
    """Runs `pilot` on `parity_inputs` when constructed, and records the inputs and outputs of its graphs.

    With `forced_tokens`, decoding continues from those tokens instead of the predicted ones (teacher forcing), so that
    two runs stay comparable after a token differs.
    """

    def __init__(self, pilot: Pilot, parity_inputs: ParityInputs, forced_tokens: Array | None = None) -> None:
        self.last_inputs: dict[str, NamedTensors] = {}
        self.tokens: list[Array] = []
        self.chunks: list[Array] = []
        self.outputs: dict[str, list[Array]] = defaultdict(list)
        self.run_seconds: dict[str, list[float]] = defaultdict(list)
        self._backend = pilot.backend
        self._parity_inputs = parity_inputs
        self._forced_tokens = forced_tokens
        self._end_token = np.array(pilot.preprocessor.answer_end_ids)
        self._max_token_count = math.inf

        pilot = replace(pilot, backend=self, head=WAYPOINT_HEAD)
        start_time = time.perf_counter()
        parity_inputs.replay(pilot)
        decision_seconds = time.perf_counter() - start_time - sum(self.run_seconds["instruction"])
        self.decision_rate = len(parity_inputs.poses) / decision_seconds
        if pilot.supports_vqa:
            self._max_token_count = len(self.tokens) + MAX_ANSWER_TOKENS
            pilot.ask(parity_inputs.frames[0], QUESTION)

    @property
    def reference(self) -> ParityReference:
        """The recorded outputs."""
        return ParityReference(
            inputs=self._parity_inputs,
            tokens=np.array(self.tokens),
            chunks=np.array(self.chunks),
            outputs={name: np.concatenate(values) for name, values in self.outputs.items()},
        )

    def run(self, graph: str, rows: Sequence[NamedTensors]) -> list[NamedTensors]:
        """Run `graph` on each of `rows` with the wrapped backend."""
        return [self._run_row(graph, row) for row in rows]

    def fetch(self, value: Any) -> Array:
        """Fetch `value` with the wrapped backend."""
        return self._backend.fetch(value)

    def _run_row(self, graph: str, row: NamedTensors) -> NamedTensors:
        start_time = time.perf_counter()
        (outputs,) = self._backend.run(graph, [row])
        # Execution may be asynchronous, and fetching synchronizes.
        self.fetch(next(iter(outputs.values())))
        self.run_seconds[graph].append(time.perf_counter() - start_time)
        self.last_inputs[graph] = row
        if "waypoints" in outputs:
            self.chunks.append(np.dstack([self.fetch(outputs["waypoints"]), self.fetch(outputs["stop"])]))
        for name, value in select_head_outputs(outputs).items():
            self.outputs[name].append(self.fetch(value))
        if (token_name := f"{NEXT_PREFIX}token") not in outputs:
            return outputs
        self.tokens.append(self.fetch(outputs[token_name]))
        if len(self.tokens) == self._max_token_count:
            return {**outputs, token_name: self._end_token}
        tokens = self.tokens if self._forced_tokens is None else self._forced_tokens
        return {**outputs, token_name: tokens[len(self.tokens) - 1]}


def _compute_output_error(actual: Array, expected: Array) -> float:
    """Return the maximum absolute error, scaled to `OUTPUT_MAGNITUDE`. A non-finite value must match exactly."""
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    magnitude = np.abs(expected[is_finite]).max(initial=OUTPUT_MAGNITUDE)
    return float(np.abs(actual[is_finite] - expected[is_finite]).max(initial=0) * OUTPUT_MAGNITUDE / magnitude)
