import json
import shutil
from pathlib import Path

import pytest

from flyvla.evaluation import evaluate

RESULTS_WITHOUT_CHECKSUMS = Path(__file__).parents[1] / "stored" / "results"
FILENAMES = ["flights.jsonl", "metrics.json", "answers.jsonl", "report.html"]

pytestmark = pytest.mark.usefixtures("limit_rollout_steps")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("filename", [*FILENAMES, "eval-checksums.json"])
def test_user_file_is_not_replaced(run_eval, tmp_path, filename):
    (tmp_path / "out").mkdir()
    content = json.dumps({"id": "custom", "poses": [[0, 0, 0, 0]], "stopped": True}).encode() + b"\n"
    (tmp_path / "out" / filename).write_bytes(content)
    assert f"{filename} is not the unedited output" in run_eval("eval.episodes=1", status=2)
    assert read_files(tmp_path / "out") == {filename: content}


@pytest.mark.parametrize("has_checksums", [True, False])
def test_earlier_results_are_replaced_unless_edited(run_eval, tmp_path, has_checksums):
    if has_checksums:
        run_eval("eval.episodes=1")
    else:
        shutil.copytree(RESULTS_WITHOUT_CHECKSUMS, tmp_path / "out")
    (tmp_path / "out/notes.txt").write_text("custom")
    for filename in FILENAMES:
        path = tmp_path / "out" / filename
        original = path.read_bytes()
        path.write_bytes(original + b'{"id": "custom"}\n')
        edited = read_files(tmp_path / "out")
        assert filename in run_eval("eval.episodes=2", status=2)
        assert read_files(tmp_path / "out") == edited
        path.write_bytes(original)
    metrics, _ = run_eval("eval.episodes=2")
    assert metrics["unseen"]["episodes"] == 2 and (tmp_path / "out/notes.txt").read_text() == "custom"


def test_concurrent_evaluation_of_same_directory_is_rejected(run_eval, monkeypatch):
    render_report = evaluate.render_report
    errors = []

    def render_during_second_evaluation(*arguments, **options):
        monkeypatch.setattr(evaluate, "render_report", render_report)
        errors.append(run_eval("eval.episodes=1", status=2))
        return render_report(*arguments, **options)

    monkeypatch.setattr(evaluate, "render_report", render_during_second_evaluation)
    metrics, _ = run_eval("eval.episodes=2")
    assert metrics["unseen"]["episodes"] == 2 and "Another evaluation is writing" in errors[0]


def test_report_error_leaves_new_metrics_and_no_stale_report(run_eval, tmp_path, monkeypatch):
    run_eval("eval.episodes=1")
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "render_report", None)
        with pytest.raises(TypeError):
            run_eval("eval.episodes=2")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["unseen"]["episodes"] == 2
    assert not (tmp_path / "out/report.html").exists()
    run_eval("eval.episodes=2")
    assert (tmp_path / "out/report.html").exists()
