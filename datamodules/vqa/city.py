"""Questions about the frames of city episodes, generated from the ground truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from random import Random
from typing import Any

import numpy as np
from PIL.Image import Image

from flyvla.config.limits import MAX_QUESTIONS
from flyvla.datamodules.generation.city import SPLITS, City, CityConfig
from flyvla.datamodules.source import Source
from flyvla.datamodules.vqa.source import Conversation, QuestionSource, QuestionSubject
from flyvla.datamodules.vqa.templates import QUESTION_GENERATORS, QuestionBuilder
from flyvla.datamodules.vqa.visibility import VisibleLandmark, find_visible_landmarks
from flyvla.episode import Episode, ImageSequence
from flyvla.errors import UserError, require, require_at_most, require_choice, require_positive
from flyvla.vqa import BoundingBox, draw_box

MAX_SUBTASK_ATTEMPTS = 20
MAX_FRAME_ATTEMPTS = 1000  # per subtask
PREVIEW_EPISODES = 24
PREVIEW_PAIRS = 600
MIN_EVALUATION_EPISODES = 24


@dataclass
class CityQuestionsConfig:
    """The `questions` section of `source: city`."""

    city: CityConfig | None = None  # by default the recipe's `data`, which reuses the navigation frames
    pairs: int = 500_000  # number of training pairs, which are generated lazily
    mix: dict[str, float] = field(default_factory=lambda: dict.fromkeys(QUESTION_GENERATORS, 1.0))  # weights by task

    def __post_init__(self) -> None:
        require_positive(self, "pairs")
        require_at_most(self, "pairs", MAX_QUESTIONS)
        for task, weight in self.mix.items():
            require_choice("task in mix:", task, QUESTION_GENERATORS)
            require(0 <= weight < float("inf"), f"mix.{task} is {weight}, expected 0 or more.")
        require(any(self.mix.values()), "mix gives every task a weight of 0, expected at least one positive weight.")


class CityQuestionSource(QuestionSource):
    """Generates questions in `config.city`, or by default in `data`, which must then be a `City`."""

    Config = CityQuestionsConfig
    splits = SPLITS
    is_generated = True

    def __init__(self, config: CityQuestionsConfig, data: Source) -> None:
        city = City(config.city) if config.city else data
        if not isinstance(city, City):
            raise UserError("data.source is not the city, so generated questions need one. Add questions.city={}.")
        self.config = config
        self.city = city

    def read(self, split: str) -> Sequence[Conversation]:
        """Return the lazily generated training conversations. `split` must be "train"."""
        require(split == "train", f'Only the training questions of the city can be read. Use sample() for "{split}".')
        return GeneratedConversations(
            self.get_episodes(), self.config.mix, count=self.config.pairs, id_prefix=f"train-{self.city.config.seed}"
        )

    def sample(self, split: str, count: int, seed: int) -> list[Conversation]:
        """Generate `count` conversations per task, about the episodes of `split` and `seed`."""
        episodes = list(self.city.filmed(split, max(count, MIN_EVALUATION_EPISODES), seed))
        conversations: list[Conversation] = []
        for task in QUESTION_GENERATORS:
            conversations += GeneratedConversations(episodes, {task: 1}, count, id_prefix=f"{split}-{seed}-{task}")
        return conversations

    def get_preview(self) -> Sequence[Conversation]:
        """Return conversations of all tasks from a few episodes, without generating the training split."""
        return self._preview

    def get_episodes(self) -> Sequence[Episode]:
        """Return the city's training episodes."""
        return self._episodes

    @cached_property
    def _preview(self) -> list[Conversation]:
        city = City(replace(self.city.config, episodes=PREVIEW_EPISODES, cities=PREVIEW_EPISODES // 3))
        episodes = list(city.filmed("train", PREVIEW_EPISODES, seed=0))
        task_weights = dict.fromkeys(QUESTION_GENERATORS, 1)
        return list(GeneratedConversations(episodes, task_weights, count=PREVIEW_PAIRS, id_prefix="preview"))

    @cached_property
    def _episodes(self) -> list[Episode]:
        return self.city.read("train")


class GeneratedConversations(Sequence[Conversation]):
    """A lazy sequence of `count` conversations about `episodes`, each seeded by `id_prefix` and its index."""

    def __init__(
        self, episodes: Sequence[Episode], task_weights: Mapping[str, float], count: int, id_prefix: str
    ) -> None:
        self._episodes = episodes
        self._task_weights = task_weights
        self._count = count
        self._id_prefix = id_prefix
        self._visibility_cache: dict[tuple[str, int], list[VisibleLandmark]] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        conversation_id = f"{self._id_prefix}-{range(self._count)[index]}"
        rng = Random(conversation_id)
        for attempt in range(MAX_SUBTASK_ATTEMPTS * MAX_FRAME_ATTEMPTS):
            # The subtask and the yes/no answer are sampled before the frame, which balances the answers.
            # They are resampled only if the dataset is so small that no frame supports them.
            if attempt % MAX_FRAME_ATTEMPTS == 0:
                (task,) = rng.choices(list(self._task_weights), list(self._task_weights.values()))
                subtask, generate_question = rng.choice(list(QUESTION_GENERATORS[task].items()))
                is_positive = rng.random() < 0.5
            episode = rng.choice(self._episodes)
            assert episode.frames
            frame_index = rng.randrange(len(episode.frames))
            builder = QuestionBuilder(self._get_visible_landmarks(episode, frame_index), rng)
            if turn := generate_question(builder, is_positive):
                targets = builder.referenced_landmarks
                return Conversation(
                    id=conversation_id,
                    load_image=partial(_load_image_with_boxes, episode.frames.images, frame_index, builder.boxes),
                    turns=(turn,),
                    task=task,
                    subtask=subtask,
                    attributes=targets[0].landmark.attributes if task == "description" else (),
                    subject=QuestionSubject(episode, frame_index, tuple(target.index for target in targets)),
                    answer_box=targets[0].box if task == "grounding" else None,
                )
        raise UserError(f'No city frame supports a question of the task "{task}". Generate more or larger frames.')

    def _get_visible_landmarks(self, episode: Episode, frame_index: int) -> list[VisibleLandmark]:
        key = (episode.id, frame_index)
        if key not in self._visibility_cache:
            assert episode.frames and episode.frames.landmark_ids is not None
            self._visibility_cache[key] = find_visible_landmarks(
                landmark_ids=np.asarray(episode.frames.landmark_ids[frame_index]),
                landmarks=episode.landmarks,
                pose=episode.frames.poses[frame_index],
                camera=episode.camera,
            )
        return self._visibility_cache[key]


def _load_image_with_boxes(images: ImageSequence, frame_index: int, boxes: Mapping[str, BoundingBox]) -> Image:
    image = images[frame_index]
    for color, box in boxes.items():
        image = draw_box(image, box, color)
    return image
