"""Metrics of the five VQA tasks (OpenFlyV2 section 4.6), each with the best constant answer as its baseline."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flyvla.console import track_progress
from flyvla.datamodules.reasoning.chat_client import ChatClientConfig
from flyvla.datamodules.vqa.source import Conversation
from flyvla.datamodules.vqa.tokenization import tokenize_conversation
from flyvla.errors import require
from flyvla.evaluation.llm_judge import LlmJudge
from flyvla.evaluation.metrics import Estimate, estimate_mean, estimate_rate
from flyvla.runtime.preprocessor import Preprocessor
from flyvla.vqa import TASKS, DialogueTurn, Question, parse_box, parse_distance

# The best constant answer is selected from this many of the most frequent reference answers.
MAX_CONSTANT_CANDIDATES = 300
MIN_IOU = 0.5


@dataclass(frozen=True)
class VqaPrediction:
    """The policy's `answer` to the turn `reference` of `conversation`."""

    conversation: Conversation
    reference: DialogueTurn
    answer: str


@dataclass(frozen=True)
class VqaMetric:
    """A per-answer score, and how to aggregate it."""

    score_answer: Callable[[str, VqaPrediction], float]  # scores any answer against the prediction's reference
    select_best: Callable[..., float] = max  # `min` for an error
    is_binary: bool = False


def predict_answers(
    answer_batch: Callable[[Sequence[Question]], list[str]], conversations: Sequence[Conversation], batch_size: int
) -> list[VqaPrediction]:
    """Call `answer_batch` on every turn of `conversations`, `batch_size` turns at a time.

    A turn's history contains the reference answers of the earlier turns, not the predicted ones.
    """
    turns = [(conversation, index) for conversation in conversations for index in range(len(conversation.turns))]
    predictions = []
    for batch_start in track_progress(range(0, len(turns), batch_size), "Answering questions"):
        batch = turns[batch_start : batch_start + batch_size]
        questions = [
            Question(conversation.load_image(), conversation.turns[index].question, history=conversation.turns[:index])
            for conversation, index in batch
        ]
        for (conversation, index), answer in zip(batch, answer_batch(questions), strict=True):
            predictions.append(VqaPrediction(conversation, reference=conversation.turns[index], answer=answer))
    return predictions


def format_prediction_line(prediction: VqaPrediction, split: str) -> str:
    """Return the line of answers.jsonl for a `prediction` in `split`."""
    record = {
        "id": prediction.conversation.id,
        "split": split,
        "task": prediction.conversation.task,
        "question": prediction.reference.question,
        "reference": prediction.reference.answer,
        "answer": prediction.answer,
    }
    return json.dumps(record) + "\n"


def require_scorable(
    conversations: Sequence[Conversation], preprocessor: Preprocessor, judge: ChatClientConfig | None
) -> None:
    """Raise a UserError unless `preprocessor` can tokenize all `conversations`, and each can be scored.

    A description needs either attributes or a `judge`.
    """
    for conversation in conversations:
        tokenize_conversation(conversation, preprocessor)
        require(
            conversation.task != "description" or conversation.attributes or judge,
            f'{conversation.id}: a description is scored by its "attributes" or by eval.judge, but neither is set. '
            "Set one of them.",
        )


def score_predictions(predictions: Sequence[VqaPrediction], judge: LlmJudge | None = None) -> dict[str, Any]:
    """Return the metrics of `predictions` by task. With a `judge`, descriptions also get its mean score."""
    by_task = {
        task: [prediction for prediction in predictions if prediction.conversation.task == task] for task in TASKS
    }
    metrics = {task: _compute_task_metrics(task, group) for task, group in by_task.items() if group}
    if judge and (descriptions := by_task["description"]):
        scores = judge(
            references=[prediction.reference for prediction in descriptions],
            answers=[prediction.answer for prediction in descriptions],
        )
        valid_scores = [score for score in scores if score is not None]
        metrics["description"]["unjudged"] = len(scores) - len(valid_scores)
        if valid_scores:
            _store_estimate(metrics["description"], "judge", estimate_mean(valid_scores))
    return metrics


def _compute_task_metrics(task: str, predictions: Sequence[VqaPrediction]) -> dict[str, Any]:
    result: dict[str, Any] = {"questions": len(predictions), "intervals": {}, "constant": {}}
    by_subtask = {
        subtask: [prediction for prediction in predictions if prediction.conversation.subtask == subtask]
        for subtask in sorted({prediction.conversation.subtask for prediction in predictions})
    }
    if task != "description" or all(prediction.conversation.attributes for prediction in predictions):
        for name, metric in TASK_METRICS[task].items():
            scores = [metric.score_answer(prediction.answer, prediction) for prediction in predictions]
            estimate = estimate_rate(list(map(bool, scores))) if metric.is_binary else estimate_mean(scores)
            _store_estimate(result, name, estimate)
            # Each subtask gets a separate constant, because the wording of a question reveals its subtask.
            constant_total = sum(_compute_best_constant_total(metric, group) for group in by_subtask.values())
            result["constant"][name] = round(constant_total / len(predictions), 2)
    if parse_answer := {"distance": parse_distance, "grounding": parse_box}.get(task):
        result["unparsed"] = sum(parse_answer(prediction.answer) is None for prediction in predictions)
    if len(by_subtask) > 1:
        result["kinds"] = {subtask: _compute_task_metrics(task, group) for subtask, group in by_subtask.items()}
    return result


def _store_estimate(result: dict[str, Any], name: str, estimate: Estimate) -> None:
    result[name], result["intervals"][name] = estimate


def _compute_best_constant_total(metric: VqaMetric, predictions: Sequence[VqaPrediction]) -> float:
    """Return the best total of `metric` that one constant answer achieves on the questions of `predictions`."""
    candidates = Counter(prediction.reference.answer for prediction in predictions).most_common(MAX_CONSTANT_CANDIDATES)
    return metric.select_best(
        sum(metric.score_answer(candidate, prediction) for prediction in predictions) for candidate, _ in candidates
    )


def _normalize_text(text: str) -> str:
    """Return the case-folded words of `text`, without punctuation and "the", separated by single spaces."""
    return " ".join(word for word in re.findall(r"\w+", text.casefold()) if word != "the")


def _score_exact_match(answer: str, prediction: VqaPrediction) -> float:
    return 100.0 * (_normalize_text(answer) == _normalize_text(prediction.reference.answer))


def _score_attributes(answer: str, prediction: VqaPrediction) -> float:
    # The spaces restrict matches to whole words.
    padded_answer = f" {_normalize_text(answer)} "
    attributes = prediction.conversation.attributes
    return 100 * sum(f" {_normalize_text(attribute)} " in padded_answer for attribute in attributes) / len(attributes)


def _parse_meters(text: str) -> float:
    """Return the distance in `text`. A text without one counts as 0, which is a relative error of 100%."""
    return parse_distance(text) or 0.0


def _compute_absolute_error(answer: str, prediction: VqaPrediction) -> float:
    return abs(_parse_meters(answer) - _parse_meters(prediction.reference.answer))


def _compute_relative_error(answer: str, prediction: VqaPrediction) -> float:
    return 100 * _compute_absolute_error(answer, prediction) / _parse_meters(prediction.reference.answer)


def _score_box(answer: str, prediction: VqaPrediction) -> float:
    box = parse_box(answer)
    expected_box = parse_box(prediction.reference.answer)
    return 100.0 * bool(box and expected_box and box.compute_iou(expected_box) >= MIN_IOU)


ACCURACY_METRICS = {"accuracy": VqaMetric(_score_exact_match, is_binary=True)}
TASK_METRICS = {
    "colour": ACCURACY_METRICS,
    "description": {"attribute_accuracy": VqaMetric(_score_attributes)},
    "distance": {
        "relative_error": VqaMetric(_compute_relative_error, select_best=min),
        "mae": VqaMetric(_compute_absolute_error, select_best=min),
    },
    "spatial": ACCURACY_METRICS,
    "grounding": {"acc_at_0.5": VqaMetric(_score_box, is_binary=True)},
    "other": ACCURACY_METRICS,
}
