import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from flyvla.config.schema import load_recipe
from flyvla.datamodules.reasoning.chat_client import ChatClientConfig
from flyvla.datamodules.vqa.source import Conversation
from flyvla.errors import UserError
from flyvla.evaluation.llm_judge import LlmJudge
from flyvla.evaluation.vqa import VqaPrediction, score_predictions
from flyvla.policy.serialization import load_policy, save_policy
from flyvla.vqa import DialogueTurn


def make_predictions(task, *pairs, subtask="", attributes=()):
    conversation = Conversation(id="", load_image=None, turns=(), task=task, subtask=subtask, attributes=attributes)
    return [VqaPrediction(conversation, DialogueTurn("?", reference), answer) for reference, answer in pairs]


def test_each_task_reports_its_metrics_and_best_constant_answer():
    boxes = [("[0,0,10,10]", '{"bbox_2d": [0, 0, 10, 20]}'), ("[0,0,10,12]", "(0, 0), (10, 25)"), ("[50,0,60,9]", "no")]
    metrics = score_predictions(
        make_predictions("colour", ("red", "Red."), ("red", "not red"), ("blue", "blue"), ("green", "green"))
        + make_predictions("distance", ("100 m", "about 110.0 metres"), ("200 m", "far"), ("1,000 m", "1,300"))
        + make_predictions("grounding", *boxes)
        + make_predictions("description", ("", "A tall, reddish tower"), attributes=("tall", "red", "tower"))
        + make_predictions("spatial", ("left", "left"), ("left", "right"), subtask="side")
        + make_predictions("spatial", ("yes", "yes"), ("no", "no"), subtask="overlap")
    )

    def get_value_and_constant(task, key):
        return pytest.approx([metrics[task][key], metrics[task]["constant"][key]], abs=0.01)

    assert get_value_and_constant("colour", "accuracy") == [75, 50]
    assert get_value_and_constant("distance", "mae") == [(10 + 200 + 300) / 3, (100 + 800) / 3]
    assert get_value_and_constant("distance", "relative_error") == [(10 + 100 + 30) / 3, (50 + 90) / 3]
    assert get_value_and_constant("grounding", "acc_at_0.5") == [100 / 3, 200 / 3]
    assert (
        get_value_and_constant("spatial", "accuracy") == [75, 75]
        and metrics["spatial"]["kinds"]["side"]["accuracy"] == 50
    )
    assert metrics["description"]["attribute_accuracy"] == 66.67
    assert metrics["distance"]["unparsed"] == metrics["grounding"]["unparsed"] == 1


@pytest.fixture
def endpoint():
    """A chat endpoint on loopback that responds with the candidate answer, and records the request headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.headers.append(str(self.headers))
            candidate = json.loads(request["messages"][0]["content"].splitlines()[-1])["candidate"]
            self.send_response(200 if (self.path, request["model"]) == ("/v1/chat/completions", "judge") else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": candidate}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.headers = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_judge_scores_descriptions_and_receives_only_configured_api_key(endpoint, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS"):
        monkeypatch.setenv(f"OPENAI_{name}", "X-Custom: private")
    monkeypatch.setenv("JUDGE_KEY", "configured")
    descriptions = make_predictions(
        "description", *(("", answer) for answer in ("10", "**Score: 6/10**", "2.", "11", "1 or 2", ""))
    )
    for key_variable in (None, "JUDGE_KEY"):
        judge = LlmJudge(ChatClientConfig(endpoint.url, "judge", key_variable))
        scores = score_predictions(descriptions, judge)["description"]
        assert (scores["judge"], scores["unjudged"]) == (6, 3)
    assert "Bearer configured" in endpoint.headers[-1] and "private" not in "".join(endpoint.headers)

    with pytest.raises(UserError, match="status 404"):
        score_predictions(descriptions, LlmJudge(ChatClientConfig(endpoint.url, "another")))
    with pytest.raises(UserError, match="UNSET, which is not set"):
        LlmJudge(ChatClientConfig(endpoint.url, "judge", "UNSET"))


def test_eval_reports_five_vqa_tasks_and_plots_prototypes(run_cli, v2_policy, tmp_path):
    output = run_cli("eval", v2_policy, "eval={episodes: 2, controls: false}", "--out", tmp_path)
    tasks = json.loads((tmp_path / "metrics.json").read_text())["unseen"]["questions"]
    assert {task: row["questions"] for task, row in tasks.items()} == dict.fromkeys(
        ["colour", "description", "distance", "spatial", "grounding"], 3
    )
    assert all(row["constant"] and task in output for task, row in tasks.items())
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == 15
    report = (tmp_path / "report.html").read_text()
    assert "Top and side views of the motion prototypes" in report and report.count("<figure>") == 15


def test_custom_questions_are_escaped_and_stored_judge_requires_trust_code(
    run_cli, v2_policy, v2_overrides, endpoint, tmp_path
):
    Image.new("RGB", (8, 6)).save(tmp_path / "a.png")
    messages = [{"role": "user", "content": "Describe <b>this</b>."}, {"role": "assistant", "content": "dark"}]
    (tmp_path / "custom.json").write_text(json.dumps({"image": "a.png", "task": "description", "messages": messages}))
    questions_override = f"questions={{source: files, splits: {{unseen: {tmp_path / 'custom.json'}}}}}"
    options = [questions_override, "eval={episodes: 1, controls: false}", "--out", tmp_path / "out"]
    assert "custom.json, line 1: a description is scored by" in run_cli("eval", v2_policy, *options, status=2)

    recipe = load_recipe("openflyv2-nano", [*v2_overrides, f"eval.judge={{url: '{endpoint.url}', model: judge}}"])
    save_policy(load_policy(v2_policy), tmp_path / "policy", recipe.to_yaml())
    assert "names a judge" in run_cli("eval", tmp_path / "policy", *options, status=2) and not endpoint.headers
    run_cli("eval", tmp_path / "policy", *options, "--trust-code")
    assert len(endpoint.headers) == 1 and "Describe &lt;b&gt;this" in (tmp_path / "out" / "report.html").read_text()
