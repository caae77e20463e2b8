"""Base class of the sources that a recipe's `questions` section can name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

import numpy as np
from PIL.Image import Image

from flyvla.episode import Episode
from flyvla.vqa import BoundingBox, DialogueTurn, format_box


@dataclass(frozen=True)
class QuestionSubject:
    """The frame that a generated question is about, and the landmarks that it refers to."""

    episode: Episode
    frame_index: int
    landmark_indices: tuple[int, ...]


@dataclass(frozen=True)
class Conversation:
    """One image, with one or more questions and their reference answers."""

    id: str
    load_image: Callable[[], Image]
    turns: tuple[DialogueTurn, ...]
    task: str = "other"
    subtask: str = ""
    attributes: tuple[str, ...] = ()  # the words that a correct description contains
    subject: QuestionSubject | None = None
    answer_box: BoundingBox | None = None  # of a generated grounding question, in fractions of the image size

    def scale_box(self, scale: int) -> "Conversation":
        """Return the conversation with `answer_box` written from 0 to `scale`. A user's text is never rewritten."""
        if self.answer_box is None:
            return self
        (turn,) = self.turns
        return replace(self, turns=(turn._replace(answer=format_box(self.answer_box, scale)),))


class QuestionSource(ABC):
    """Provides conversations. A subclass takes `(config, data)`, where `data` is the recipe's source of episodes."""

    splits: Sequence[str]
    is_generated = False  # if true, `read` supports only `train`, and the other splits need `sample`

    @abstractmethod
    def read(self, split: str) -> Sequence[Conversation]:
        """Return all conversations of `split`."""

    def sample(self, split: str, count: int, seed: int) -> list[Conversation]:
        """Return at most `count` conversations per task from `split`, shuffled by `seed`, for evaluation."""
        conversations = self.read(split)
        shuffled = [conversations[index] for index in np.random.default_rng(seed).permutation(len(conversations))]
        task_groups = groupby(sorted(shuffled, key=attrgetter("task")), key=attrgetter("task"))
        return [conversation for _, group in task_groups for conversation in list(group)[:count]]

    def get_preview(self) -> Sequence[Conversation]:
        """Return training conversations that are cheap to load, for fitting a tokenizer and checking token limits."""
        return self.read("train")

    def get_episodes(self) -> Sequence[Episode]:
        """Return the episodes that the `subject` of a training conversation can refer to."""
        return ()
