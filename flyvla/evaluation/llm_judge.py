"""LLM-as-judge scoring of descriptions, through the OpenAI-compatible endpoint in `eval.judge`."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from flyvla.datamodules.reasoning.chat_client import ChatClient, ChatClientConfig
from flyvla.vqa import DialogueTurn

# Changing this prompt changes the scores.
RUBRIC = (
    "You grade descriptions of objects in aerial pictures. You are given JSON with a question, a reference answer "
    "and a candidate answer. Say how well the candidate agrees with the reference, from 0 (not at all) to 10 "
    "(fully). Reply with that number alone."
)
SCORE_PATTERN = re.compile(r"\W*(?:score\W*)?(10(?:\.0+)?|\d(?:\.\d+)?)(?:\s*(?:/|out of)\s*10)?\W*", re.IGNORECASE)


class LlmJudge:
    """Scores answers against their references with the chat model in `config`."""

    def __init__(self, config: ChatClientConfig) -> None:
        self._client = ChatClient(config, "judge")

    def __call__(self, references: Sequence[DialogueTurn], answers: Sequence[str]) -> list[float | None]:
        """Score `answers` against `references` from 0 to 10. A score is None if the response cannot be parsed."""
        pool = ThreadPoolExecutor(self._client.config.concurrency)
        try:
            return list(pool.map(self._score_answer, references, answers))
        finally:
            pool.shutdown(cancel_futures=True)

    def _score_answer(self, reference: DialogueTurn, answer: str) -> float | None:
        payload = json.dumps({"question": reference.question, "reference": reference.answer, "candidate": answer})
        match = SCORE_PATTERN.fullmatch(self._client.request_completion(f"{RUBRIC}\n\n{payload}") or "")
        return float(match[1]) if match else None
