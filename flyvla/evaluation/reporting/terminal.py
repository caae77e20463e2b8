"""Metric tables for the terminal."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from flyvla.evaluation.metrics import METRIC_HEADINGS, format_estimate
from flyvla.evaluation.reporting.formatting import (
    MAX_LISTED_SCENES,
    build_action_rows,
    build_failure_rows,
    build_head_metric_rows,
    build_vqa_rows,
    format_baseline_comparison,
    format_flight_times,
    list_caveats,
    select_head_summaries,
)


def print_metrics(metrics: dict[str, Any], show_flight_times: bool = False) -> None:
    """Print `metrics`, the content of metrics.json, as tables. `show_flight_times` adds the flight and hover times."""
    # Split, scene, head and metric names are user text, so rich must not interpret them.
    terminal = Console(markup=False, emoji=False)
    for split, split_metrics in metrics.items():
        head_entries = split_metrics.get("heads", {})
        if head_summaries := select_head_summaries(head_entries):
            for head, summary in head_summaries.items():
                _print_summary(terminal, f"{split}, {head} head", summary, show_flight_times)
        elif "episodes" in split_metrics:
            _print_summary(terminal, split, split_metrics, show_flight_times)
        if head_metric_rows := build_head_metric_rows(head_entries):
            terminal.print(_build_head_metric_table(split, head_metric_rows))
        if "questions" in split_metrics:
            terminal.print(_build_vqa_table(split, split_metrics["questions"]))


def _print_summary(terminal: Console, title: str, summary: dict[str, Any], show_flight_times: bool) -> None:
    terminal.print(_build_navigation_table(title, summary))
    if "protocol" in summary:
        terminal.print(f"  Protocol: {summary['protocol']}.")
    for caveat in list_caveats(summary):
        terminal.print(f"  {caveat}")
    if show_flight_times:
        terminal.print(f"  {format_flight_times(summary)}")
    if baseline := summary["controls"].get("baseline"):
        terminal.print(f"  {format_baseline_comparison(baseline['paired'])}")
        terminal.print(_build_failure_table(summary))
    if "actions" in summary:
        terminal.print(_build_action_table(summary["actions"]))
    if completions := summary.get("replies"):
        terminal.print(f"  {completions['well_formed']:.2f}% of {completions['count']:,} completions were well formed.")


def _build_navigation_table(title: str, summary: dict[str, Any]) -> Table:
    primary_key, *other_keys = summary["intervals"]
    headings = [f"{METRIC_HEADINGS[primary_key]} (95%)", *(METRIC_HEADINGS[key] for key in other_keys)]
    table = Table(title, "Episodes", *headings, box=box.SIMPLE_HEAD)
    rows = {"policy": summary}
    if len(summary.get("by_landmarks", {})) > 1:
        rows |= {f"  landmarks: {goal_count}": row for goal_count, row in summary["by_landmarks"].items()}
    if 1 < len(summary["by_scene"]) <= MAX_LISTED_SCENES:
        rows |= {f"  {scene}": row for scene, row in summary["by_scene"].items()}
    for name, row in (rows | summary["controls"]).items():
        primary_cell = format_estimate(row[primary_key], row["intervals"][primary_key])
        table.add_row(name, str(row["episodes"]), primary_cell, *(_format_cell(row.get(key)) for key in other_keys))
    return table


def _build_failure_table(summary: dict[str, Any]) -> Table:
    categories, counts_by_policy = build_failure_rows(summary)
    table = Table("Failures", *counts_by_policy, box=box.SIMPLE_HEAD)
    for category, *counts in zip(categories, *counts_by_policy.values(), strict=True):
        table.add_row(category, *map(str, counts))
    return table


def _build_action_table(action_metrics: dict[str, Any]) -> Table:
    headings, rows = build_action_rows(action_metrics)
    table = Table("Actions", *headings, box=box.SIMPLE_HEAD)
    for name, values in rows:
        table.add_row(name, *map(_format_cell, values))
    return table


def _build_head_metric_table(split: str, rows: Sequence[tuple[str, str, str]]) -> Table:
    table = Table(f"{split}, head metrics", "Metric", "Value", box=box.SIMPLE_HEAD)
    for head, metric_name, value in rows:
        table.add_row(head, metric_name, value)
    return table


def _build_vqa_table(split: str, task_metrics: dict[str, Any]) -> Table:
    table = Table(split, "Metric", "Questions", "Policy (95%)", "Constant", box=box.SIMPLE_HEAD)
    for row in build_vqa_rows(task_metrics):
        estimate = format_estimate(row.value, row.interval)
        table.add_row(row.name, row.metric_heading, str(row.question_count), estimate, _format_cell(row.constant_value))
    return table


def _format_cell(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"
