"""Runs worker processes round-robin and compares them. They never compete for cores, and see the same system load."""

import json
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from flyvla.errors import require

REPOSITORY_ROOT = Path(__file__).parents[2]

Report = dict[str, Any]  # the output of one call of `RoundTimer.end_round`


@dataclass(frozen=True)
class Worker:
    """A function of this package that runs in a subprocess."""

    function: str  # as `module:name`; it is called with a `RoundTimer` and `arguments`
    arguments: Mapping[str, Any]
    python: str = sys.executable

    def start_process(self, log_file: TextIO) -> subprocess.Popen:
        """Start the subprocess, with its standard error redirected to `log_file`."""
        command = [self.python, "-m", f"{__package__}.timer", self.function, json.dumps(self.arguments, default=str)]
        return subprocess.Popen(
            command,
            cwd=REPOSITORY_ROOT,
            text=True,
            bufsize=1,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
        )


@dataclass(frozen=True)
class Measurements:
    """The reports of all rounds of one worker."""

    setup: Report
    warmup: list[Report]
    timed: list[Report]

    @classmethod
    def from_reports(cls, reports: list[Report], warmup_count: int) -> "Measurements":
        """Split `reports` into the setup, `warmup_count` warmup rounds and the timed rounds."""
        return cls(setup=reports[0], warmup=reports[1 : 1 + warmup_count], timed=reports[1 + warmup_count :])

    @property
    def seconds(self) -> list[float]:
        """The duration of each timed round."""
        return [report["seconds"] for report in self.timed]

    @property
    def peak_gib(self) -> float:
        """The peak memory of the worker."""
        return round(self.timed[-1]["peak_bytes"] / 2**30, 2)

    def get_values(self, key: str) -> list[Any]:
        """Return the value of `key` from each report that has it, including the setup and warmup rounds."""
        return [report[key] for report in (self.setup, *self.warmup, *self.timed) if key in report]


def run_workers(
    workers: Mapping[str, Worker], warmup_count: int, round_count: int, log_path: Path
) -> dict[str, Measurements]:
    """Run `workers` through their setup, `warmup_count` warmup rounds and `round_count` timed rounds.

    After the setup, only one worker runs at a time. Their output is appended to `log_path`.
    """
    reports: dict[str, list[Report]] = {name: [] for name in workers}
    with ExitStack() as stack:
        log_file = stack.enter_context(log_path.open("a"))
        processes = {name: stack.enter_context(worker.start_process(log_file)) for name, worker in workers.items()}
        for process in processes.values():
            stack.callback(process.kill)
        for round_index in range(1 + warmup_count + round_count):
            for name, process in processes.items():
                if round_index > 0:
                    process.stdin.write("\n")
                line = process.stdout.readline()
                require(line, f"Worker {name} ({workers[name].function}) exited unexpectedly. See {log_path}.")
                reports[name].append(json.loads(line))
    return {name: Measurements.from_reports(reports[name], warmup_count) for name in workers}


def compare_timings(
    candidate: Measurements, baseline: Measurements, lower_bound_seconds: float, batch_size: int | None = None
) -> dict[str, Any]:
    """Return the timing entries of a row of `results.json`. A ratio above 1 means that `candidate` is faster.

    The statistic is the median seconds per round. With `batch_size` samples per round, it is the samples per second
    over all rounds, because batches differ in cost. `lower_bound_seconds` is the time that the matmuls of the
    candidate's first round take at the machine's peak FLOP/s.
    """
    average = statistics.mean if batch_size else statistics.median
    candidate_seconds = average(candidate.seconds)
    baseline_seconds = average(baseline.seconds)

    def convert_to_unit(seconds: float) -> float:
        return float(f"{batch_size / seconds if batch_size else seconds:.4g}")

    ratios = np.divide(baseline.seconds, candidate.seconds)
    row = {
        "ours": convert_to_unit(candidate_seconds),
        "peer": convert_to_unit(baseline_seconds),
        "ratio": round(baseline_seconds / candidate_seconds, 2),
        "unit": "samples/s" if batch_size else "s",
        "ratio_range": [round(float(ratios.min()), 2), round(float(ratios.max()), 2)],
        "turns": len(ratios),
    }
    for name, measurements in {"ours": candidate, "peer": baseline}.items():
        row[f"{name}_range"] = sorted(map(convert_to_unit, (min(measurements.seconds), max(measurements.seconds))))
        row[f"{name}_gib"] = measurements.peak_gib
    return row | {
        "floor": float(f"{lower_bound_seconds:.3g}"),
        "over_floor": round((candidate.seconds[0] if batch_size else candidate_seconds) / lower_bound_seconds, 2),
    }


def compare_outputs(actual: Sequence[Any], expected: Sequence[Any], tolerance: float, label: str) -> dict[str, Any]:
    """Return the maximum difference of `actual` from `expected`, and whether it is within `tolerance`.

    `label` names the values in the message.
    """
    require(
        actual and np.shape(actual) == np.shape(expected),
        f"flyvla's {label} have shape {np.shape(actual)}, expected the baseline's non-empty {np.shape(expected)}.",
    )
    max_error = float(np.abs(np.subtract(actual, expected)).max())
    suffix = "" if max_error <= tolerance else f", which EXCEEDS the tolerance of {tolerance:g}"
    return {"agreement": f"{label} differ by {max_error:.2g}{suffix}", "agrees": max_error <= tolerance}
