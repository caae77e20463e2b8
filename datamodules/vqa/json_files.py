"""Reads conversations from JSON or JSON Lines files, in LLaVA's format or as chat `messages`."""

import base64
import binascii
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import MISSING
from PIL.Image import Image

from flyvla.datamodules.source import Source
from flyvla.datamodules.vqa.source import Conversation, QuestionSource
from flyvla.errors import UserError, require, require_choice
from flyvla.storage.files import read_json_records
from flyvla.storage.images import open_image
from flyvla.vqa import TASKS, DialogueTurn, parse_box, parse_distance

ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
IMAGE_PLACEHOLDER = re.compile(r"<image>", re.IGNORECASE)
# A first number that `parse_distance` would misread: it has a decimal comma, or a unit other than meters.
NON_METER_DISTANCE = re.compile(
    r"\D*\d[\d.]*(?:,\d{3})*(?:,\d{1,2}(?!\d)|\s*(?:[kcm]m|(?:kilo|centi)met(?:er|re)s?|ft|feet|foot|yards?|miles?)\b)",
    re.IGNORECASE,
)


@dataclass
class FileQuestionSourceConfig:
    """The `questions` section of `source: files`."""

    splits: dict[str, str] = MISSING  # file paths by split name
    images: str | None = None  # the base directory of relative image paths; by default the directory of each file


class FileQuestionSource(QuestionSource):
    """Reads one file per split. Each split of `config` must be `train` or a split of `data`."""

    Config = FileQuestionSourceConfig

    def __init__(self, config: FileQuestionSourceConfig, data: Source) -> None:
        for split in config.splits:
            require_choice("split in questions.splits:", split, {"train", *data.splits})
        self.config = config
        self.splits = list(config.splits)
        self._cache: dict[str, list[Conversation]] = {}

    def read(self, split: str) -> list[Conversation]:
        """Return the conversations in the file of `split`, which is parsed once."""
        require(split in self.splits, f"questions.splits names no file for {split}. Add questions.splits.{split}=FILE.")
        if split not in self._cache:
            path = Path(self.config.splits[split])
            self._cache[split] = read_conversations(path, Path(self.config.images or path.parent))
        return self._cache[split]


@dataclass(frozen=True)
class _Message:
    role: str
    text: str


def read_conversations(path: Path, image_directory: Path) -> list[Conversation]:
    """Parse and validate the file `path`. Relative image paths are resolved against `image_directory`."""
    conversations = []
    for location, record in read_json_records(path):
        conversation_id = f"{path}, {location}"
        try:
            conversations.append(_parse_conversation(conversation_id, record, image_directory))
        except UserError as error:
            raise UserError(f"{conversation_id}: {error}") from error
    require(conversations, f"{path} contains no questions, expected at least one record.")
    return conversations


def _parse_conversation(conversation_id: str, record: Any, image_directory: Path) -> Conversation:
    record = _normalize_keys(record, "a record")
    message_keys = [key for key in ("conversations", "messages") if record.get(key) is not None]
    require(len(message_keys) == 1, 'expected either "conversations" or "messages".')
    image_references = [*_to_list(record.get("image")), *_to_list(record.get("images"))]
    messages = [_parse_message(message, image_references) for message in _to_list(record[message_keys[0]])]
    if len(messages) > 1 and messages[0].role == "system":
        # The trunks' chat templates have no system turn, but its text may affect the answer.
        messages[:2] = [_Message(role=messages[1].role, text=f"{messages[0].text} {messages[1].text}".strip())]
    require(
        messages and [message.role for message in messages] == ["user", "assistant"] * (len(messages) // 2),
        "expected alternating questions and answers, ending with an answer.",
    )
    require(all(message.text for message in messages), "a question or an answer is empty.")
    turns = tuple(
        DialogueTurn(question=question.text, answer=answer.text)
        for question, answer in zip(messages[::2], messages[1::2], strict=True)
    )

    task = str(record.get("task") or "other").strip().lower().replace("color", "colour")
    require_choice("task", task, TASKS)
    for turn in turns:
        _validate_answer(task, turn.answer)
    return Conversation(
        id=conversation_id,
        load_image=_create_image_loader(conversation_id, image_references, image_directory),
        turns=turns,
        task=task,
        attributes=tuple(map(str, _to_list(record.get("attributes")))),
    )


def _validate_answer(task: str, answer: str) -> None:
    """Raise a UserError if the metric of `task` cannot read the reference `answer` correctly."""
    if task == "distance":
        require((parse_distance(answer) or 0) > 0, "the answer needs a distance above 0.")
        require(
            not NON_METER_DISTANCE.match(answer),
            f'the distance in "{answer[:60]}" must be in meters, with a decimal point: "30.5 m".',
        )
    elif task == "grounding":
        box = parse_box(answer)
        require(
            box and box.area,
            "the answer needs four numbers: left, top, right and bottom, with right > left and bottom > top.",
        )


def _parse_message(message: Any, image_references: list[Any]) -> _Message:
    """Return the role and text of `message`, and append its image paths and URLs to `image_references`."""
    message = _normalize_keys(message, "a message")
    role = str(message.get("role") or message.get("from")).strip().lower()
    require_choice("role", role, ROLES)
    texts: list[str] = []
    for item in _to_list(message.get("content", message.get("value"))):
        if isinstance(item, str | int | float):
            item = {"type": "text", "text": item}
        item = _normalize_keys(item, "a message's content")
        require_choice("type of content", str(item.get("type")), ["text", "image", "image_url"])
        if item["type"] == "text":
            texts += map(str, _to_list(item.get("text")))
        for key in ("image", "image_url", "path", "url"):
            for reference in _to_list(item.get(key)):
                image_references.append(reference.get("url") if isinstance(reference, dict) else reference)
    return _Message(role=ROLES[role], text=IMAGE_PLACEHOLDER.sub("", " ".join(texts)).strip())


def _create_image_loader(conversation_id: str, references: list[Any], image_directory: Path) -> Callable[[], Image]:
    require(all(isinstance(reference, str) for reference in references), "an image must be a path or a data: URL.")
    unique_references = set(references)
    require(len(unique_references) == 1, f"the record references {len(unique_references)} images, expected exactly 1.")
    (reference,) = unique_references
    if reference.startswith("data:"):
        try:
            content = base64.b64decode(reference.partition(",")[2])
        except (binascii.Error, ValueError) as error:
            raise UserError("the image's data: URL is not valid base64.") from error
        return partial(_decode_image, content, f"The image of {conversation_id}")
    require(not re.match(r"https?://", reference), f"{reference} is an HTTP URL. Download the image, and use its path.")
    # Files that were written on Windows use backslashes.
    path = image_directory / reference.removeprefix("file://").replace("\\", "/")
    require(path.is_file(), f"{path} does not exist. Set questions.images to the base directory of the image paths.")
    return partial(open_image, path)


def _decode_image(content: bytes, description: str) -> Image:
    return open_image(io.BytesIO(content), description)


def _normalize_keys(value: Any, description: str) -> dict[str, Any]:
    require(isinstance(value, dict), f"{description} must be a JSON object.")
    return {key.strip().lower(): item for key, item in value.items()}


def _to_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
