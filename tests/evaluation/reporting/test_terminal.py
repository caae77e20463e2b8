import pytest

from flyvla.evaluation.reporting.terminal import print_metrics

SUMMARY = {
    "episodes": 2,
    "sr": 50.0,
    "intervals": {"sr": [9.45, 90.55]},
    "by_scene": {},
    "flight_time": 12.5,
    "hover_time": 0.0,
    "controls": {},
}


@pytest.fixture
def print_rows(capsys):
    """Print a split whose `heads` is the argument, and return the table rows with single spaces."""

    def print_split(head_entries):
        print_metrics({"unseen": {**SUMMARY, "heads": head_entries}})
        lines = capsys.readouterr().out.splitlines()
        return [" ".join(line.split()) for line in lines if any(map(str.isalnum, line))]

    return print_split


def test_head_metrics_follow_navigation_table_with_literal_names(print_rows):
    assert print_rows({"[bold]depth": {"[/mae]:smile:": 0.012345, "episodes": 3.0, "intervals": 1.5}}) == [
        "unseen Episodes SR % (95%)",
        "policy 2 50.0 (9.4 to 90.5)",
        "unseen, head metrics Metric Value",
        "[bold]depth [/mae]:smile: 0.012345",
        "[bold]depth episodes 3",
        "[bold]depth intervals 1.5",
    ]


def test_head_metrics_are_separated_from_dual_head_summaries(print_rows):
    rows = print_rows({"waypoint": SUMMARY, "language": {"perplexity": 4.0, **SUMMARY}, "depth": {"mae": 2.5}})
    assert rows == [
        "unseen, waypoint head Episodes SR % (95%)",
        "policy 2 50.0 (9.4 to 90.5)",
        "unseen, language head Episodes SR % (95%)",
        "policy 2 50.0 (9.4 to 90.5)",
        "unseen, head metrics Metric Value",
        "language perplexity 4",
        "depth mae 2.5",
    ]
