"""Runs `make bench` with tiny models. No test asserts on a timing."""

import importlib
import json
from contextlib import suppress
from pathlib import Path

import pytest

from flyvla.errors import UserError


class StopWorker(BaseException):
    pass


class MockTimer:
    def __init__(self, report_count):
        self.report_count = report_count
        self.reports = []

    def end_round(self, **values):
        self.reports.append({"seconds": 1.0, "peak_bytes": 0, **values})
        if len(self.reports) == self.report_count:
            raise StopWorker


@pytest.fixture
def import_speed_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return lambda name: importlib.import_module(f"benchmarks.speed.{name}")


@pytest.fixture
def harness(import_speed_module):
    return import_speed_module("harness")


@pytest.fixture
def suite(import_speed_module, harness, monkeypatch, tmp_path_factory):
    """A suite whose workers run sequentially in this process, which saves their import time."""

    def run_workers(workers, warmup_count, round_count, log_path):
        measurements = {}
        for name, worker in workers.items():
            timer = MockTimer(1 + warmup_count + round_count)
            module_name, function_name = worker.function.split(":")
            function = getattr(import_speed_module(module_name), function_name)
            with suppress(StopWorker):
                function(timer, **json.loads(json.dumps(worker.arguments, default=str)))
            measurements[name] = harness.Measurements.from_reports(timer.reports, warmup_count)
        return measurements

    rows = import_speed_module("rows")
    monkeypatch.setattr(rows, "run_workers", run_workers)
    monkeypatch.setattr(rows, "COMPLETION_TOKEN_COUNT", 56)
    monkeypatch.setattr(rows.BenchmarkSuite, "machine", {"device": "cpu", "flops": 1e9})
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    return rows.BenchmarkSuite(tmp_path_factory.getbasetemp() / "bench", lerobot_python="", smoke_test=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["sft", "grpo", "think"])
def test_row_runs_and_matches_baseline(name, suite, import_speed_module):
    row = suite.measure_row(name)
    assert row["agrees"]
    assert row["agreement"] in import_speed_module("__main__").format_row(name, row)


def test_step_matches_stock_forward_with_and_without_prefix_cache(suite):
    row = suite._compare_steps(suite._prepare_openflyv2_policy("fp32"), "fp32", with_prefix_cache=True, token_count=218)
    assert row["tokens"] == 218
    assert all(variant["agrees"] for variant in (row, *row["also"].values()))


def test_workers_run_in_subprocesses_and_error_names_failed_worker(harness, tmp_path):
    log_path = tmp_path / "log"
    worker = harness.Worker("inference:save_trajectory", {"trajectory_path": tmp_path / "route.npz", "frame_count": 1})
    measurements = harness.run_workers({"render": worker}, warmup_count=0, round_count=0, log_path=log_path)
    assert measurements["render"].setup["peak_bytes"] > 2**24

    workers = {"broken": harness.Worker("timer:missing", {})}
    with pytest.raises(UserError, match="Worker broken"):
        harness.run_workers(workers, warmup_count=0, round_count=1, log_path=log_path)
    assert "missing" in log_path.read_text()


def test_ratio_exceeds_one_when_candidate_is_faster(harness):
    def create_measurements(durations):
        reports = [{"seconds": seconds, "peak_bytes": 0} for seconds in durations]
        return harness.Measurements(setup={}, warmup=[], timed=reports)

    candidate = create_measurements([1, 2, 9])
    baseline = create_measurements([6, 6, 6])
    latency = harness.compare_timings(candidate, baseline, lower_bound_seconds=1.0)
    assert [latency[key] for key in ("ours", "peer", "ratio", "over_floor")] == [2, 6, 3, 2]
    throughput = harness.compare_timings(candidate, baseline, lower_bound_seconds=1.0, batch_size=12)
    assert [throughput[key] for key in ("ours", "peer", "ratio")] == [3, 2, 1.5]


@pytest.mark.parametrize(("tolerance", "expected"), [(0.1, False), (1, True)])
def test_tolerance_applies_to_row_variants(harness, import_speed_module, tolerance, expected):
    row = {"also": {"variant": harness.compare_outputs([1.0], [1.5], tolerance, "losses")}}
    assert import_speed_module("__main__").is_within_tolerance(row) == expected
