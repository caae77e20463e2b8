"""Resizing, tokenization and prompt layout, shared by training, evaluation and deployment."""

import itertools
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from flyvla.episode import Episode
from flyvla.errors import UserError, require, require_choice, require_positive
from flyvla.geometry import Array
from flyvla.runtime.events import EventConfig
from flyvla.storage.images import require_image_size, require_rgb_array, resize_image
from flyvla.vqa import PERCENT_SCALE, DialogueTurn

T = TypeVar("T")

# No token is this long, so a text with more characters per allowed token is rejected without tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 200
MAX_DIALOGUE_TOKENS = 8192
MAX_HISTORY_LENGTH = 64
# JSON escapes and undecodable command-line bytes produce surrogates, which have no UTF-8 encoding.
SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
MEMORY_TYPES = ("frames", "events")


@dataclass
class ObservationConfig:
    """The `observation` section of a recipe."""

    image_size: list[int] = field(default_factory=lambda: [256, 256])  # width and height
    memory: str = "frames"  # or events
    events: EventConfig = field(default_factory=EventConfig)
    history: int = 0  # the number of past frames, if memory is frames
    history_spacing: float = 12.0  # meters traveled between past frames
    past_actions: int = 0
    action_spacing: float | None = None  # meters traveled per past action; None is waypoints.action_length
    order: str = "instruction_first"
    max_instruction_tokens: int = 256  # also limits a question
    max_answer_tokens: int = 512  # also limits a completion

    def __post_init__(self) -> None:
        require_image_size(self.image_size)
        for key, value in {"history": self.history, "past_actions": self.past_actions}.items():
            require(0 <= value <= MAX_HISTORY_LENGTH, f"{key} is {value}, expected 0 to {MAX_HISTORY_LENGTH}.")
        require_positive(self, "history_spacing", "action_spacing", "max_instruction_tokens", "max_answer_tokens")
        require_choice("memory", self.memory, MEMORY_TYPES)
        require_choice("order", self.order, ["instruction_first", "image_first"])

    @property
    def past_frames(self) -> int:
        """The number of past frames in a prompt."""
        return self.history if self.memory == "frames" else 0

    @property
    def event_slots(self) -> int:
        """The number of events in a prompt."""
        return self.events.count if self.memory == "events" else 0


@dataclass(frozen=True)
class ChatTemplate:
    """A trunk's chat format, and the position ids of its image tokens. The field names are manifest keys."""

    opening: str  # the prefix of a prompt
    lead: str  # the separator between `opening` and text that directly follows it
    image_opening: str
    image_closing: str
    closing: str  # the suffix of a user turn
    rows: int  # of the grid of image tokens
    columns: int
    spatial_positions: bool  # whether an image token's position ids include its row and column
    answer_opening: str = ""  # follows the `closing` of a question
    answer_end: str = "<|im_end|>"
    next_turn: str = ""  # between `answer_end` and the next question
    generation_prefix: str = ""  # follows the `closing` of the last turn only
    box_scale: int = PERCENT_SCALE  # the coordinate of an image's right and bottom edges in generated text


@dataclass
class TokenizedPrompt(Generic[T]):
    """A batch of left-padded sequences, as arrays or as tensors. The field names are ONNX inputs."""

    ids: T  # [batch, tokens]
    mask: T  # [batch, tokens]
    positions: T  # [batch, tokens, 3], the rotary time, row and column
    slots: T  # [batch, tokens], the index into the concatenated event, past-action and frame tokens, or -1 for text
    current: T  # [batch, image tokens], the sequence indices of the current frame's tokens


@dataclass(frozen=True)
class TokenizedDialogue:
    """The token ids of a conversation about one image, which is part of the first turn."""

    question: list[int]  # the first question
    tail: list[int]  # everything after the first turn
    answer_mask: list[bool]  # whether each token of `tail` belongs to an answer

    def __len__(self) -> int:
        return len(self.question) + len(self.tail)


class Preprocessor:
    """Builds the model inputs that `config` describes, in the format of `template`. It reconfigures `tokenizer`."""

    def __init__(self, config: ObservationConfig, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.config = config
        self.template = template
        self.tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = False
        self._prompt_prefix = self._encode(template.opening)
        self._prompt_suffix = self._encode(template.closing)
        self._image_prefix = self._encode(template.image_opening)
        self._image_suffix = self._encode(template.image_closing)
        self._answer_prefix = self._encode(template.answer_opening)
        self._turn_separator = self._encode(template.next_turn)
        self.answer_end_ids = self._encode(template.answer_end)
        self.generation_prefix = self._encode(template.generation_prefix)
        # From here on, a special token that appears in an instruction is tokenized as plain text.
        tokenizer.encode_special_tokens = True

        self._instruction_first = config.order == "instruction_first"
        self._image_token_count = template.rows * template.columns
        self._memory_token_count = config.event_slots * config.events.tokens + config.past_actions
        self._navigation_slots = self._build_slots(self._memory_token_count, frame_count=config.past_frames + 1)
        self._question_slots = self._build_slots(memory_token_count=0, frame_count=1)
        longest_text = [0] * config.max_instruction_tokens
        self.navigation_length = 1 + len(self._build_navigation_row(longest_text))
        self.question_length = len(self._build_row(longest_text, self._question_slots))
        # The number of leading tokens, in a prompt of `navigation_length`, that are constant during a mission.
        self.cached_length = 1 + self._instruction_first * (len(self._prompt_prefix) + len(longest_text))
        # The number of tokens from the current frame to the end, if the instruction is first.
        self.current_frame_length = len(self._question_slots) + len(self._prompt_suffix) + len(self.generation_prefix)

    def resize_image(self, image: Image.Image | Array) -> Array:
        """Return `image` at the model's input size, as [height, width, 3] RGB bytes."""
        if isinstance(image, np.ndarray):
            require_rgb_array(image)
            if list(image.shape[1::-1]) == self.config.image_size:
                return image.copy()
            image = Image.fromarray(image)
        return np.array(resize_image(image, self.config.image_size))

    def tokenize_instruction(self, instruction: str, text_type: str = "instruction") -> list[int]:
        """Return the token ids of `instruction`, with whitespace collapsed. `text_type` names it in errors."""
        prefix = self.template.lead if self._instruction_first else ""
        return self._tokenize(" ".join(instruction.split()), prefix, text_type, limit_key="max_instruction_tokens")

    def tokenize_dialogue(self, turns: Sequence[DialogueTurn], open_question: str | None = None) -> TokenizedDialogue:
        """Tokenize the answered `turns`, followed by `open_question` if there is one."""
        questions = [turn.question for turn in turns] + ([] if open_question is None else [open_question])
        answer_prefixes = [self._answer_prefix] * (len(questions) - 1) + [self.generation_prefix + self._answer_prefix]
        prefix = self.template.lead
        tail = list(answer_prefixes[0])
        answer_mask = [False] * len(tail)
        for turn, next_question, answer_prefix in itertools.zip_longest(turns, questions[1:], answer_prefixes[1:]):
            answer_ids = self._tokenize(turn.answer.strip(), prefix, "answer", limit_key="max_answer_tokens")
            answer_ids += self.answer_end_ids
            next_turn_ids = []
            if next_question is not None:
                text = " ".join(next_question.split())
                question_ids = self._tokenize(text, prefix, "question", limit_key="max_instruction_tokens")
                next_turn_ids = [*self._turn_separator, *question_ids, *self._prompt_suffix, *answer_prefix]
            tail += answer_ids + next_turn_ids
            answer_mask += [True] * len(answer_ids) + [False] * len(next_turn_ids)
            require(len(tail) <= MAX_DIALOGUE_TOKENS, f"The turns have over {MAX_DIALOGUE_TOKENS} tokens. Split them.")
        return TokenizedDialogue(
            question=self.tokenize_instruction(questions[0], "question"), tail=tail, answer_mask=answer_mask
        )

    def tokenize_completion(self, text: str) -> list[int]:
        """Return the token ids of the completion `text`, followed by the end token."""
        ids = self._tokenize(text, self.template.lead, "completion", limit_key="max_answer_tokens")
        return ids + self.answer_end_ids

    def tokenize_episode_instruction(self, episode: Episode) -> list[int]:
        """Return the token ids of the instruction of `episode`. Errors name the episode."""
        try:
            return self.tokenize_instruction(episode.instruction)
        except UserError as error:
            raise UserError(f"Episode {episode.id}: {error}") from error

    def build_prompt(self, instructions: Sequence[list[int]], length: int | None = None) -> TokenizedPrompt[Array]:
        """Return the navigation prompts of the tokenized `instructions`, padded to `length` or to the longest."""
        rows = [self._build_navigation_row(ids) for ids in instructions]
        return self._collate_rows(rows, length, self._memory_token_count)

    def build_question_prompt(
        self, dialogues: Sequence[TokenizedDialogue], length: int | None = None
    ) -> TokenizedPrompt[Array]:
        """Return the prompts of `dialogues`, with one frame and no memory, padded to `length` or to the longest."""
        rows = [self._build_row(dialogue.question, self._question_slots) + dialogue.tail for dialogue in dialogues]
        return self._collate_rows(rows, length, memory_token_count=0)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _tokenize(self, text: str, prefix: str, text_type: str, limit_key: str) -> list[int]:
        """Validate `text`, and encode it after `prefix`. `limit_key` is the config key of its token limit."""
        require(text, f"The {text_type} is empty.")
        if surrogate := SURROGATE_PATTERN.search(text):
            raise UserError(
                f"The {text_type} is not valid Unicode: it has the lone surrogate U+{ord(surrogate[0]):04X} "
                f"at index {surrogate.start()}. Remove it, or save the text as UTF-8."
            )
        limit = getattr(self.config, limit_key)
        is_oversized = len(text) > limit * _MAX_CHARACTERS_PER_TOKEN
        ids = [] if is_oversized else self._encode(prefix + text)
        if is_oversized or len(ids) > limit:
            size = f"{len(text)} characters" if is_oversized else f"{len(ids)} tokens"
            raise UserError(
                f'The {text_type} "{textwrap.shorten(text[:200], 60)}" has {size}, and the limit is {limit} '
                f"tokens. Shorten it, or train with a higher observation.{limit_key}."
            )
        if not ids:
            raise UserError(
                f'The {text_type} "{textwrap.shorten(text[:200], 60)}" encodes to zero tokens. '
                "Train with a trunk whose tokenizer.json covers this text."
            )
        return ids

    def _build_slots(self, memory_token_count: int, frame_count: int) -> list[int]:
        """Return the non-text section of a row. Slot `i` is written as `~i` until `_collate_rows` separates it."""
        row = list(range(~0, ~memory_token_count, -1))
        for frame_index in range(frame_count):
            start = memory_token_count + frame_index * self._image_token_count
            row += [*self._image_prefix, *range(~start, ~start - self._image_token_count, -1), *self._image_suffix]
        return row

    def _build_navigation_row(self, instruction_ids: list[int]) -> list[int]:
        return self._build_row(instruction_ids, self._navigation_slots) + self.generation_prefix

    def _build_row(self, text_ids: list[int], slots: list[int]) -> list[int]:
        content = text_ids + slots if self._instruction_first else slots + text_ids
        return [*self._prompt_prefix, *content, *self._prompt_suffix]

    def _collate_rows(
        self, rows: Sequence[list[int]], length: int | None, memory_token_count: int
    ) -> TokenizedPrompt[Array]:
        shape = (len(rows), length or max(map(len, rows)))
        ids_and_slots = np.zeros(shape, np.int64)
        mask = np.zeros(shape, bool)
        for index, row in enumerate(rows):
            ids_and_slots[index, -len(row) :] = row
            mask[index, -len(row) :] = True
        slots = np.maximum(~ids_and_slots, -1)
        return TokenizedPrompt(
            ids=np.maximum(ids_and_slots, 0),
            mask=mask,
            positions=self._compute_positions(mask, patch_indices=slots - memory_token_count),
            slots=slots,
            current=np.nonzero(slots > slots.max() - self._image_token_count)[1].reshape(len(rows), -1),
        )

    def _compute_positions(self, mask: Array, patch_indices: Array) -> Array:
        increments = mask.astype(np.int64)
        offsets = np.zeros((*mask.shape, 3), np.int64)
        if self.template.spatial_positions:
            # All tokens of an image share a base position, which then advances by the longer side of the grid.
            is_image = patch_indices >= 0
            cells = patch_indices[is_image] % self._image_token_count
            offsets[is_image, 1], offsets[is_image, 2] = np.divmod(cells, self.template.columns)
            longer_side = max(self.template.rows, self.template.columns)
            increments[is_image] = (cells == self._image_token_count - 1) * longer_side
        return (increments.cumsum(axis=1) - increments)[..., None] + offsets
