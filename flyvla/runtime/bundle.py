"""Loading a bundle, and running it on a backend."""

from dataclasses import dataclass, field
from pathlib import Path

from tokenizers import Tokenizer

from flyvla.episode import Camera
from flyvla.errors import UserError, require_choice
from flyvla.runtime.backend import BUNDLE_BACKENDS, ONNX_RUNTIME, Backend
from flyvla.runtime.events import EventConfig
from flyvla.runtime.parity import ParityReference, ParityResult, Tolerance
from flyvla.runtime.pilot import Pilot
from flyvla.runtime.preprocessor import MAX_DIALOGUE_TOKENS, ChatTemplate, ObservationConfig, Preprocessor
from flyvla.runtime.reasoning import ReasoningSpec
from flyvla.storage.manifest import BUNDLE, TOKENIZER_FILE
from flyvla.waypoints import MotionPrototype, WaypointConfig


@dataclass(frozen=True)
class Bundle:
    """An exported policy whose checksums have been verified."""

    directory: Path
    manifest: dict = field(repr=False)
    preprocessor: Preprocessor
    graphs: dict[str, Path]
    cameras: list[Camera]
    tolerance: Tolerance

    @staticmethod
    def from_directory(directory: str | Path) -> "Bundle":
        """Verify the files in `directory`, and read the manifest and the tokenizer."""
        directory = Path(directory)
        with BUNDLE.open(directory) as manifest:
            observation = manifest["observation"]
            preprocessor = Preprocessor(
                ObservationConfig(**{**observation, "events": EventConfig(**observation["events"])}),
                ChatTemplate(**manifest["template"]),
                Tokenizer.from_file(str(directory / TOKENIZER_FILE)),
            )
            return Bundle(
                directory=directory,
                manifest=manifest,
                preprocessor=preprocessor,
                graphs={name: directory / file_name for name, file_name in manifest["graphs"].items()},
                cameras=[Camera(**camera) for camera in manifest["cameras"]],
                tolerance=Tolerance(**manifest["tolerance"]),
            )

    @property
    def max_cache_length(self) -> int:
        """The maximum number of tokens in the KV cache during decoding."""
        preprocessor = self.preprocessor
        prompt_length = max(preprocessor.navigation_length, preprocessor.question_length + MAX_DIALOGUE_TOKENS)
        return prompt_length + preprocessor.config.max_answer_tokens + 1

    def create_pilot(self, backend: str = ONNX_RUNTIME) -> Pilot:
        """Create a pilot that runs the bundle on `backend`, which is "onnxruntime" or "tensorrt"."""
        manifest = self.manifest
        reasoning = manifest["reasoning"]
        pilot = Pilot(
            backend=self._create_backend(backend),
            preprocessor=self.preprocessor,
            waypoints=WaypointConfig(**manifest["waypoints"]),
            noise_shape=tuple(manifest["noise_shape"]),
            max_committed=manifest["max_committed"],
            prototypes=[MotionPrototype(**prototype) for prototype in manifest["prototypes"]],
            supports_vqa="question" in self.graphs,
            reasoning=reasoning and ReasoningSpec(**reasoning),
            cameras=self.cameras,
            output_names=tuple(manifest.get("outputs", ())),
        )
        return pilot.flown_by(manifest["flown_by"]) if reasoning else pilot

    def verify(self, pilot: Pilot, error_prefix: str) -> ParityResult:
        """Run the parity check on `pilot`. Beyond the tolerance, raise a UserError that starts with `error_prefix`."""
        reference = ParityReference.load(self.directory)
        try:
            result = reference.compare(pilot)
        except UserError as error:
            uses_fp16 = self.manifest["precision"] in ("fp16", "int8")
            hint = " If fp16 has overflowed, export in bf16." if uses_fp16 else ""
            raise UserError(f"{error_prefix}. {error}{hint}") from error
        result.require_within(self.tolerance, error_prefix)
        return result

    def _create_backend(self, name: str) -> Backend:
        require_choice("backend", name, BUNDLE_BACKENDS)
        if name == ONNX_RUNTIME:
            from flyvla.runtime.onnx_backend import OnnxBackend

            return OnnxBackend(self.graphs)
        from flyvla.runtime.tensorrt.backend import TensorRtBackend
        from flyvla.runtime.tensorrt.engines import EngineCache

        return TensorRtBackend(EngineCache(self))


def open_bundle(directory: str | Path, backend: str = ONNX_RUNTIME) -> Pilot:
    """Return a pilot that runs the bundle in `directory` on `backend`, which is "onnxruntime" or "tensorrt"."""
    return Bundle.from_directory(directory).create_pilot(backend)
