import json
import re


def test_baseline_matches_its_separate_evaluation_and_reports_failures(trained_policy, v2_policy, run_cli, tmp_path):
    overrides = ["eval.episodes=4", "eval.controls=false", "eval.questions=0", "data.stop_distance=18.5"]
    output = run_cli("eval", v2_policy, *overrides, "--baseline", trained_policy, "--out", tmp_path / "paired")
    run_cli("eval", trained_policy, *overrides, "--out", tmp_path / "separate")
    metrics = json.loads((tmp_path / "paired/metrics.json").read_text())["unseen"]
    separate_metrics = json.loads((tmp_path / "separate/metrics.json").read_text())["unseen"]
    baseline = metrics["controls"]["baseline"]
    assert baseline["ne"] == separate_metrics["ne"] != metrics["ne"]
    assert baseline["paired"]["gain"] == metrics["sr"] - separate_metrics["sr"]

    table = (tmp_path / "paired/report.html").read_text().split("<h3>Failures</h3>")[1].split("</table>")[0]
    categories = re.findall("<th>([a-z ]+)</th>", table)[:-2]
    counts = list(map(int, re.findall(r"<td>(\d+)", table)))
    assert categories
    assert counts == [
        summary["outcomes"].get(category, 0) for summary in (baseline, metrics) for category in categories
    ]
    assert "Against the baseline" in output and categories[0] in output
