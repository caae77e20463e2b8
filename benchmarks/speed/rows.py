"""The benchmark rows: the model, the inputs and the workers of each."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from flyvla.errors import require
from flyvla.runtime.decoding import TRUNCATION_MARKER
from flyvla.runtime.parity import TOLERANCES
from flyvla.storage.cache import compute_hash

from .harness import REPOSITORY_ROOT, Measurements, Report, Worker, compare_outputs, compare_timings, run_workers

Row = dict[str, Any]  # an entry of results.json
QwenSpec = dict[str, Any]  # see `policies.prepare_policy`

STEP_ROUND_COUNT = 6
MEDIAN_WORD_COUNT = 55  # of OpenFly's instructions
PAPER_TOKEN_COUNT = 218
COMPLETION_TOKEN_COUNT = 60
SMOLVLM_ID = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# Cached policies and bundles are rebuilt when one of these changes.
POLICY_SOURCE_PATHS = (
    "flyvla/trunks",
    "flyvla/policy",
    "flyvla/memory.py",
    "heads",
    "export",
    "recipes",
    "benchmarks/speed/policies.py",
    "benchmarks/speed/qwen_configs.py",
)

# One frame, and an action expert with the layer and parameter counts of SmolVLA's on the full-depth trunk.
SMOLVLA_OVERRIDES = [
    "heads={flow: {width: 360, depth: 30, heads: 9}, language: null}",
    "observation.history=0",
    "stages.memory=null",
    "trunk.lora=null",
]
FULL_QWEN3_5: QwenSpec = {"model_type": "qwen3_5", "dimensions": {}}
REDUCED_QWENS: dict[str, QwenSpec] = {
    # A sixth of the layers and of the vocabulary, so that each component keeps its fraction of the FLOPs.
    "qwen3.5": {"model_type": "qwen3_5", "dimensions": {"depth": 4, "vision_depth": 2, "vocab_size": 41_387}},
    # A ninth of the layers and of the vocabulary, at half the width.
    "qwen3-vl": {
        "model_type": "qwen3_vl",
        "dimensions": {"depth": 4, "vision_depth": 3, "vocab_size": 16_882, "width_divisor": 2},
    },
}
SMOKE_TEST_DIMENSIONS = {"depth": 2, "vision_depth": 1, "vocab_size": 1024, "width_divisor": 16}


@dataclass(frozen=True)
class BenchmarkSuite:
    """Measures the rows. Where a method takes a `qwen_spec`, None selects the pretrained SmolVLM2."""

    output_directory: Path
    lerobot_python: str  # the interpreter of LeRobot's environment
    smoke_test: bool = False  # use tiny models and one round

    @cached_property
    def machine(self) -> dict[str, Any]:
        """The device, its name and its peak FLOP/s."""
        workers = {"matmul": Worker("flops:time_matmul", {})}
        matmul = run_workers(workers, warmup_count=1, round_count=5, log_path=self._log_path)["matmul"]
        return {
            "device": matmul.setup["device"],
            "name": matmul.setup["name"],
            "flops": matmul.setup["flop_count"] / min(matmul.seconds),
        }

    @property
    def has_gpu(self) -> bool:
        """Whether the workers run on a GPU."""
        return self.machine["device"] == "cuda"

    def measure_row(self, name: str) -> Row:
        """Run the row `name`, and return its entry of `results.json`."""
        measure = {
            "step": self._measure_step,
            "step_int8": self._measure_step_int8,
            "step_lerobot": self._measure_step_lerobot,
            "think": lambda: self._measure_on_both_trunks(self._measure_think, "qwen3-vl"),
            "sft": lambda: self._measure_on_both_trunks(self._measure_sft, "qwen3.5"),
            "grpo": lambda: self._measure_on_both_trunks(self._measure_grpo, "qwen3-vl"),
        }[name]
        return measure()

    def _measure_step(self) -> Row:
        directory = self._prepare_openflyv2_policy("fp32")
        row = self._compare_steps(directory, "fp32", with_prefix_cache=True, token_count=PAPER_TOKEN_COUNT)
        row["also"]["55 words"] = self._compare_steps(directory, "fp32", word_count=MEDIAN_WORD_COUNT)
        directory = self._prepare_openflyv2_policy(
            "fp32", "observation={order: image_first, max_instruction_tokens: 108}"
        )
        row["also"]["paper's order"] = self._compare_steps(directory, "fp32", token_count=PAPER_TOKEN_COUNT)
        return row

    def _measure_step_int8(self) -> Row:
        require(not self.has_gpu, "step_int8 runs only on the CPU. Hide the GPU with CUDA_VISIBLE_DEVICES=.")
        return self._compare_steps(self._prepare_openflyv2_policy("int8"), "int8", token_count=PAPER_TOKEN_COUNT)

    def _measure_step_lerobot(self) -> Row:
        require(
            Path(self.lerobot_python).exists(),
            f"--lerobot: {self.lerobot_python} does not exist. Run `make bench`, which installs LeRobot there.",
        )
        directory = self._prepare_policy("openflyv2-smol", SMOLVLA_OVERRIDES, qwen_spec=None, precisions=["fp32"])
        inputs = {"trajectory_path": self._trajectory_path, "word_count": 30}
        arguments = {
            "vlm_model_name": SMOLVLM_ID,
            "num_vlm_layers": 30,
            "resize_imgs_with_padding": (256, 256),
            "chunk_size": 12,
            "n_action_steps": 4,
            **inputs,
        }
        workers = {"flyvla": self._create_inference_worker(directory, "fp32", inputs)}
        for name, flow_step_count in {"one_step": 1, "ten_steps": 10}.items():
            workers[name] = Worker(
                "lerobot_baseline:time_smolvla", arguments | {"num_steps": flow_step_count}, python=self.lerobot_python
            )
        measurements = self._time_workers(workers, STEP_ROUND_COUNT)
        candidate = measurements["flyvla"]
        baseline = measurements["one_step"]
        counts = self._count_step_flops(directory, inputs)
        lower_bound = self._compute_lower_bound(counts)
        return compare_timings(candidate, baseline, lower_bound) | {
            "lerobot": baseline.setup["version"],
            "ours_expert": counts["expert_parameter_count"],
            "peer_expert": baseline.setup["expert_parameter_count"],
            "also": {"its default 10 steps": compare_timings(candidate, measurements["ten_steps"], lower_bound)},
        }

    def _measure_on_both_trunks(self, measure: Callable[[QwenSpec | None], Row], qwen_name: str) -> Row:
        """Call `measure` for a Qwen and SmolVLM2. Return the row with the lower ratio, and the rest as variants."""
        trunks = {qwen_name: REDUCED_QWENS[qwen_name]} | ({} if self.smoke_test else {"smolvlm": None})
        rows = [measure(qwen_spec) | {"on": name} for name, qwen_spec in trunks.items()]
        variants = {
            f"on {row['on']}, {label}": variant for row in rows for label, variant in row.pop("also", {}).items()
        }
        worst_row, *other_rows = sorted(rows, key=lambda row: row["ratio"])
        return worst_row | {"also": {f"on {row['on']}": row for row in other_rows} | variants}

    def _compare_steps(
        self, directory: Path, precision: str, with_prefix_cache: bool = False, **instruction_length: int
    ) -> Row:
        """Compare a step with the stock forward pass. `with_prefix_cache` adds a baseline that caches the prefix."""
        inputs = {"trajectory_path": self._trajectory_path, **instruction_length}
        arguments = {"policy_directory": directory / "policy", **inputs}
        workers = {
            "flyvla": self._create_inference_worker(directory, precision, inputs),
            "stock": Worker("stock:time_step", arguments | {"use_prefix_cache": False}),
        }
        if with_prefix_cache:
            workers["stock_cached"] = Worker("stock:time_step", arguments | {"use_prefix_cache": True})
        measurements = self._time_workers(workers, STEP_ROUND_COUNT)
        candidate = measurements["flyvla"]
        lower_bound = self._compute_lower_bound(self._count_step_flops(directory, inputs))
        tolerance = TOLERANCES["bf16" if self.has_gpu else precision].metres

        def build_row(baseline: Measurements) -> Row:
            agreement = compare_outputs(
                candidate.get_values("waypoints"), baseline.get_values("waypoints"), tolerance, "waypoints in meters"
            )
            timings = compare_timings(candidate, baseline, lower_bound)
            return timings | agreement | {"tokens": candidate.setup["token_count"]}

        row = build_row(measurements["stock"])
        if with_prefix_cache:
            row["also"] = {"stock with a prefix cache": build_row(measurements["stock_cached"])}
        return row

    def _measure_think(self, qwen_spec: QwenSpec | None) -> Row:
        directory = self._prepare_freefly_policy(qwen_spec, precisions=["fp32"])
        inputs = {"trajectory_path": self._trajectory_path, "word_count": MEDIAN_WORD_COUNT}
        workers = {
            "flyvla": self._create_inference_worker(directory, "fp32", inputs),
            "stock": Worker("stock:time_generate", {"policy_directory": directory / "policy", **inputs}),
        }
        measurements = self._time_workers(workers, 3)
        candidate = measurements["flyvla"]
        baseline = measurements["stock"]
        matches = [
            actual.removesuffix(TRUNCATION_MARKER) == expected.removesuffix(TRUNCATION_MARKER)
            for actual, expected in zip(
                candidate.get_values("completion"), baseline.get_values("completion"), strict=True
            )
        ]
        lower_bound = self._compute_lower_bound(self._count_step_flops(directory, inputs))
        return compare_timings(candidate, baseline, lower_bound) | {
            "agreement": f"{sum(matches)} of {len(matches)} completions are identical",
            # In bf16, rounding can change one token, and with it all later tokens.
            "agrees": all(matches) or self.has_gpu,
        }

    def _measure_sft(self, qwen_spec: QwenSpec | None) -> Row:
        """Compare SFT throughput with trl's.

        SmolVLM2 trains for a whole epoch, so that the time to fill its feature cache is included. On a CPU that needs
        a small dataset. A Qwen has no feature cache, and uses many episodes so that a batch's samples are unrelated.
        """
        if self.has_gpu:
            batch_size = 32
            episode_count = 200
        else:
            batch_size = 8
            episode_count = 40 if qwen_spec and not self.smoke_test else 2
        duration = f"steps: {self._scale_round_count(2)}" if qwen_spec else "epochs: 1"
        stages = f"stages={{grpo: null, sft: {{{duration}, batch_size: {batch_size}, mirror: false, held_out: null}}}}"
        variants = {"with neighbours: 8": "stages.sft.neighbours=8"} if qwen_spec else {}
        measurements = self._time_training("sft", qwen_spec, [stages, f"data.episodes={episode_count}"], variants)
        baseline = measurements.pop("trl")
        rows = {
            name: compare_timings(variant, baseline, self._compute_lower_bound(variant.warmup[0]), batch_size)
            for name, variant in measurements.items()
        }
        candidate = measurements["flyvla"]
        tolerance = 0.05 if self.has_gpu else 2e-3
        row = rows.pop("flyvla")
        row |= compare_outputs(candidate.get_values("loss"), baseline.get_values("loss"), tolerance, "first losses")
        return row | {"loader": round(batch_size / candidate.warmup[0]["loading_seconds"], 1), "also": rows}

    def _measure_grpo(self, qwen_spec: QwenSpec | None) -> Row:
        batch_size = 4 if self.has_gpu else 1
        settings = f"steps: {self._scale_round_count(2)}, batch_size: {batch_size}, micro_batch_size: {batch_size}"
        stages = f"stages={{sft: null, grpo: {{{settings}, held_out: null, subset: {{model: null, size: 64}}}}}}"
        measurements = self._time_training("grpo", qwen_spec, [stages, "data.episodes=10"], variants={})
        candidate = measurements["flyvla"]
        baseline = measurements["trl"]
        tolerance = 0.5 if self.has_gpu else 5e-3
        agreement = compare_outputs(
            candidate.get_values("log_probs"), baseline.get_values("log_probs"), tolerance, "log-probs"
        )
        return compare_timings(candidate, baseline, self._compute_lower_bound(candidate.warmup[0])) | agreement

    def _time_training(
        self, objective: str, qwen_spec: QwenSpec | None, stage_overrides: list[str], variants: Mapping[str, str]
    ) -> dict[str, Measurements]:
        """Time flyvla, trl, and flyvla with each override in `variants`.

        As in the built-in recipes, SmolVLM2 trains with LoRA and a Qwen trains all parameters.
        """
        work_directory = self.output_directory / "scratch"
        overrides = self._get_freefly_overrides(qwen_spec)
        if qwen_spec:
            trunk_directory = self._prepare_freefly_policy(qwen_spec) / "trunk"
            overrides.append(f"trunk={{name: {trunk_directory}, random_weights: true, lora: null}}")
        overrides += [f"data.cache={self.output_directory / 'data'}", "machine.devices=1", *stage_overrides]
        arguments = {"recipe_name": "freefly-smol", "work_directory": work_directory}
        shutil.rmtree(work_directory, ignore_errors=True)
        if objective == "grpo":
            self._run_once("training:save_start_policy", **arguments, overrides=overrides)
            overrides.append(f"start={work_directory / 'start'}")
        step_count = self._run_once("training:save_baseline_inputs", **arguments, overrides=overrides)["step_count"]
        workers = {
            "flyvla": Worker("training:time_training", arguments | {"overrides": overrides}),
            "trl": Worker(f"trl_baseline:time_{objective}", arguments | {"overrides": overrides}),
        }
        for name, override in variants.items():
            workers[name] = Worker("training:time_training", arguments | {"overrides": [*overrides, override]})
        measurements = run_workers(workers, warmup_count=1, round_count=step_count, log_path=self._log_path)
        shutil.rmtree(work_directory)
        return measurements

    def _prepare_openflyv2_policy(self, precision: str, *overrides: str) -> Path:
        small_head = ["heads.flow={width: 64, depth: 1, heads: 2}"] if self.smoke_test else []
        return self._prepare_policy(
            "openflyv2", ["heads.language=null", *small_head, *overrides], FULL_QWEN3_5, precisions=[precision]
        )

    def _prepare_freefly_policy(self, qwen_spec: QwenSpec | None, precisions: Sequence[str] = ()) -> Path:
        overrides = [*self._get_freefly_overrides(qwen_spec), "trunk.lora=null"]
        return self._prepare_policy("freefly-smol", overrides, qwen_spec, precisions)

    def _get_freefly_overrides(self, qwen_spec: QwenSpec | None) -> list[str]:
        if self.smoke_test:
            image_size = [64, 64]
        else:
            image_size = [448, 256] if qwen_spec == REDUCED_QWENS["qwen3-vl"] else [256, 256]
        return [
            f"observation={{image_size: {image_size}, max_answer_tokens: {COMPLETION_TOKEN_COUNT}}}",
            f"data.image_size={image_size}",
            # The baselines support neither past actions nor a grounding head.
            "observation.past_actions=0",
            "heads.grounding=null",
        ]

    def _prepare_policy(
        self, recipe_name: str, overrides: list[str], qwen_spec: QwenSpec | None, precisions: Sequence[str]
    ) -> Path:
        """Return the cache directory that holds `policy` and, on the CPU, a bundle for each of `precisions`."""
        if qwen_spec and self.smoke_test:
            qwen_spec = qwen_spec | {"dimensions": SMOKE_TEST_DIMENSIONS}
        cache_directory = self.output_directory / "policies" / _hash_policy_sources()[:8]
        for stale_directory in set(cache_directory.parent.glob("*")) - {cache_directory}:
            shutil.rmtree(stale_directory)
        directory = cache_directory / f"{recipe_name}-{compute_hash(overrides, qwen_spec)[:8]}"
        precisions = [] if self.has_gpu else list(precisions)
        if not all((directory / name).exists() for name in ("policy", *precisions)):
            self._run_once(
                "policies:prepare_policy",
                output_directory=directory,
                recipe_name=recipe_name,
                overrides=overrides,
                qwen_spec=qwen_spec,
                precisions=precisions,
            )
        return directory

    def _create_inference_worker(self, directory: Path, precision: str, inputs: Mapping[str, Any]) -> Worker:
        policy_directory = directory / ("policy" if self.has_gpu else precision)
        return Worker(
            "inference:time_policy", {"policy_directory": policy_directory, "realtime": self.has_gpu, **inputs}
        )

    def _count_step_flops(self, directory: Path, inputs: Mapping[str, Any]) -> Report:
        return self._run_once("inference:count_step_flops", policy_directory=directory / "policy", **inputs)

    def _compute_lower_bound(self, report: Report) -> float:
        """Return the seconds that the FLOPs in `report` take at the machine's peak rate."""
        return report["flop_count"] / self.machine["flops"]

    @cached_property
    def _trajectory_path(self) -> Path:
        path = self.output_directory / "trajectory.npz"
        frame_count = 1 + max(STEP_ROUND_COUNT, self._scale_round_count(STEP_ROUND_COUNT))
        self._run_once("inference:save_trajectory", trajectory_path=path, frame_count=frame_count)
        return path

    def _scale_round_count(self, cpu_round_count: int) -> int:
        return 1 if self.smoke_test else cpu_round_count * (5 if self.has_gpu else 1)

    def _time_workers(self, workers: Mapping[str, Worker], cpu_round_count: int) -> dict[str, Measurements]:
        round_count = self._scale_round_count(cpu_round_count)
        return run_workers(workers, warmup_count=1, round_count=round_count, log_path=self._log_path)

    def _run_once(self, function: str, **arguments: Any) -> Report:
        workers = {"setup": Worker(function, arguments)}
        return run_workers(workers, warmup_count=0, round_count=0, log_path=self._log_path)["setup"].setup

    @property
    def _log_path(self) -> Path:
        self.output_directory.mkdir(parents=True, exist_ok=True)
        return self.output_directory / "log.txt"


def _hash_policy_sources() -> str:
    roots = [REPOSITORY_ROOT / path for path in POLICY_SOURCE_PATHS]
    paths = sorted(path for root in roots for path in (root, *root.glob("*.*")) if path.is_file())
    return compute_hash(*map(Path.read_bytes, paths))
