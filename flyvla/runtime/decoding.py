"""Greedy decoding with a KV cache, with one run of the `token` graph per token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from flyvla.runtime.backend import Backend, NamedTensors
from flyvla.runtime.preprocessor import Preprocessor

# A graph that produces a KV cache returns each input of the `token` graph as an output with this prefix.
NEXT_PREFIX = "next_"
# Appended to a text that reached `observation.max_answer_tokens`, so that it cannot be mistaken for a complete one.
TRUNCATION_MARKER = " [cut off]"


@dataclass(frozen=True)
class DecodedText:
    """A finished sequence."""

    text: str
    cache: NamedTensors  # inputs of the `token` graph: the last token, and the KV cache of all earlier ones


def decode_greedily(
    backend: Backend,
    preprocessor: Preprocessor,
    prefills: Sequence[NamedTensors],
    forced_tokens: Sequence[list[int]] | None = None,
) -> Iterator[dict[int, DecodedText]]:
    """Continue each of `prefills` on `backend`: first with its `forced_tokens`, then greedily until it ends.

    `preprocessor` supplies the tokenizer, the end token and the length limit. Sequences that end at the same step are
    yielded together, by index, so that their caches can be freed while the others continue.
    """
    (end_token,) = preprocessor.answer_end_ids
    max_length = preprocessor.config.max_answer_tokens
    pending_tokens = [iter(tokens) for tokens in forced_tokens or [[]] * len(prefills)]
    generated_tokens: list[list[int]] = [[] for _ in prefills]
    outputs = dict(enumerate(prefills))
    while outputs:
        active = {}
        finished = {}
        for index, values in outputs.items():
            cache = {name.removeprefix(NEXT_PREFIX): value for name, value in values.items()}
            if (token := next(pending_tokens[index], None)) is not None:
                active[index] = {**cache, "token": np.array([token])}
                continue
            token = int(backend.fetch(cache["token"])[0])
            if token == end_token or len(generated_tokens[index]) == max_length:
                text = preprocessor.tokenizer.decode(generated_tokens[index]).strip()
                finished[index] = DecodedText(text if token == end_token else text + TRUNCATION_MARKER, cache)
            else:
                generated_tokens[index].append(token)
                active[index] = cache
        if finished:
            yield finished
        outputs = dict(zip(active, backend.run("token", list(active.values())), strict=True)) if active else {}
