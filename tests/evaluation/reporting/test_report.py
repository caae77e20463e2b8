import html
import re
from dataclasses import replace

import jinja2
import pytest

from flyvla.config.evaluation import EvalConfig
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.evaluation import evaluate as evaluate_module
from flyvla.evaluation.evaluate import evaluate
from flyvla.evaluation.reporting.html import render_page
from flyvla.evaluation.reporting.report import render_report
from flyvla.loading import open_pilot

MARKUP = '</p><script>"{{x}}"'


def test_report_is_self_contained_and_escapes_user_text(trained_policy, tmp_path):
    class MarkupCity(City):
        def sample(self, *arguments):
            episodes = super().sample(*arguments)
            return [replace(episode, instruction=MARKUP, id=MARKUP + episode.id) for episode in episodes]

    metrics = evaluate(
        open_pilot(trained_policy), MarkupCity(CityConfig()), EvalConfig(episodes=3), tmp_path, title=MARKUP
    )
    page = (tmp_path / "report.html").read_text()
    assert page.count("<article") == 3 and page.count("<script>") == 1 and MARKUP in html.unescape(page)
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:href|src)="([^"]*)', page))
    assert set(metrics["unseen"]["controls"]) == {"expert", "blind", "wrong_instruction", "wrong_shape"}
    assert "Head metrics" not in page


def test_report_shows_head_metrics_once_per_split_with_escaped_names(
    run_eval, limit_rollout_steps, tmp_path, monkeypatch
):
    def render_with_head_metrics(title, results, config, *_, **__):
        # Two sections for one split, as a dual head has.
        sections = {("unseen", head): results["unseen", None] for head in ("waypoint", "language")}
        return render_report(
            title,
            sections,
            config,
            vqa_predictions={},
            prototypes=(),
            question_splits={},
            head_metrics={"unseen": {MARKUP: {"<b>mae": 0.012345, "episodes": 7.0}}},
        )

    monkeypatch.setattr(evaluate_module, "render_report", render_with_head_metrics)
    run_eval("eval.episodes=1")
    page = (tmp_path / "out/report.html").read_text()
    _, section = page.split("<h3>Head metrics</h3>")
    rows = re.findall("<tr><th>([^<]*)</th><td>([^<]*)</td><td>([^<]*)</td></tr>", section.split("</table>")[0])
    assert [list(map(html.unescape, row)) for row in rows] == [
        [MARKUP, "<b>mae", "0.012345"],
        [MARKUP, "episodes", "7"],
    ]
    assert page.count("<script>") == 1


def test_undefined_template_variable_raises():
    with pytest.raises(jinja2.UndefinedError, match="title"):
        render_page("head.html")
