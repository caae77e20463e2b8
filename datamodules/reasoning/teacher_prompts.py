"""Prompts for a teacher model, and the filters that its responses must pass."""

import base64
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL.Image import Image

from flyvla.actions import ACTIONS
from flyvla.datamodules.reasoning.labels import compute_expert_actions
from flyvla.episode import Episode, Frames
from flyvla.errors import UserError
from flyvla.replies import TAGS
from flyvla.runtime.history import ObservationHistory
from flyvla.runtime.preprocessor import ObservationConfig
from flyvla.waypoints import WaypointConfig

MAX_IMAGE_SIDE = 768
ROUTE_FRAME_COUNT = 6
MAX_RATIONALE_WORDS = 60
MAX_INSTRUCTION_WORDS = 80
# Patterns that detect the mention of each action in English text.
_TURN_VERB = r"(?:turn|veer|bear|yaw|rotat|bank|swing|steer)\w*"
_MOVE_VERB = r"(?:mov|slid|straf|shift)\w*"
_CONNECTOR = r"\s+(?:\w+ly\s+|a bit\s+)?(?:(?:to|towards?)\s+(?:the|my|its)\s+)?"
ACTION_PATTERNS = {
    "stop": r"\b(?:stop|halt|hover)(?:s|ping|ing)?\b",
    "straight": r"\bstraight\b(?! ahead)|\b(?:fl|go|mov|continu|keep|proceed)\w*\s+(?:\w+ing\s+)?(?:forward|straight)",
    "turn left": rf"\b{_TURN_VERB}{_CONNECTOR}left\b|\bleft turn",
    "turn right": rf"\b{_TURN_VERB}{_CONNECTOR}right\b|\bright turn",
    "ascend": r"\b(?:ascend|climb)(?:s|ing)?\b|\b(?:go|fly)(?:ing)? up\b",
    "descend": r"\bdescend(?:s|ing)?\b|\b(?:go|fly)(?:ing)? down\b",
    "move left": rf"\b{_MOVE_VERB}{_CONNECTOR}left\b",
    "move right": rf"\b{_MOVE_VERB}{_CONNECTOR}right\b",
}
OPPOSITE_ACTIONS = {
    "turn left": "turn right",
    "turn right": "turn left",
    "ascend": "descend",
    "descend": "ascend",
    "move left": "move right",
    "move right": "move left",
}
WRITING_STYLES = ("in the first person", "as a pilot's terse log entry", "as a calm commentary")
QUESTION_ANSWER_PATTERN = re.compile(
    r"\W*q(?:uestion)?\W*:[\s*]*(.+?)[\s*]+a(?:nswer)?\W*:[\s*]*(.+)", re.IGNORECASE | re.DOTALL
)


class RejectedResponseError(Exception):
    """A teacher's response failed a filter. The message is the reason."""


@dataclass(frozen=True)
class AnnotationConfig:
    """The recipe settings that annotations depend on."""

    observation: ObservationConfig
    waypoints: WaypointConfig
    relabel: int

    def compute_action(self, episode: Episode, frame_index: int) -> str:
        """Return the expert's relabeled action at frame `frame_index` of `episode`."""
        frames = _get_frames(episode)
        (action_index,) = compute_expert_actions(
            episode,
            steps=frames.steps[[frame_index]],
            poses=frames.poses[[frame_index]],
            waypoints=self.waypoints,
            relabel=self.relabel,
        )
        return ACTIONS[action_index]

    def compute_route_actions(self, episode: Episode) -> list[str]:
        """Return the expert's actions along the path of `episode`, without consecutive duplicates."""
        steps = np.arange(episode.start, episode.stop + 1)
        action_indices = compute_expert_actions(
            episode, steps=steps, poses=episode.poses[steps], waypoints=self.waypoints, relabel=0
        )
        return [ACTIONS[index] for index in action_indices[np.diff(action_indices, prepend=-1) != 0]]


@dataclass(frozen=True)
class AnnotationRequest(ABC):
    """The request for one annotation: of a frame, or of the whole episode if `frame_index` is None."""

    config: AnnotationConfig
    episode: Episode
    frame_index: int | None = None

    @classmethod
    def iter_requests(cls, config: AnnotationConfig, episodes: Sequence[Episode]) -> Iterator["AnnotationRequest"]:
        """Yield a request with `config` for each frame of `episodes`."""
        for episode in episodes:
            for frame_index in range(len(_get_frames(episode))):
                yield cls(config, episode, frame_index)

    @abstractmethod
    def build_prompt(self) -> tuple[list[int], str]:
        """Return the indices of the frames to send, and the text of the prompt."""

    @abstractmethod
    def parse_response(self, response: str) -> dict[str, Any]:
        """Return the record fields of `response`, or raise `RejectedResponseError`."""

    def build_content(self) -> list[dict[str, Any]]:
        """Return the prompt as the `content` of an OpenAI chat message."""
        frame_indices, text = self.build_prompt()
        images = [{"type": "image_url", "image_url": {"url": self._encode_frame(index)}} for index in frame_indices]
        return [*images, {"type": "text", "text": text}]

    def _encode_frame(self, frame_index: int) -> str:
        return _encode_data_url(_get_frames(self.episode).images[frame_index])


class RationaleRequest(AnnotationRequest):
    """Requests the rationale for the expert's action at one frame."""

    def build_prompt(self) -> tuple[list[int], str]:
        """Return the prompt with the policy's input frames, so that the rationale cites only what the policy sees."""
        poses = _get_frames(self.episode).poses[: (self.frame_index or 0) + 1]
        history = ObservationHistory(self.config.observation, poses[0], 0)
        for frame_index, pose in enumerate(poses):
            history.observe(pose, frame_index)
        style = WRITING_STYLES[len(poses) % len(WRITING_STYLES)]
        return sorted(set(history.frames)), (
            f'A drone is following this instruction: "{self.episode.instruction}"\n'
            f"The pictures are from its camera, and the last is the present. Its next action is: {self._action}.\n"
            "In at most 40 words, say which stage of the instruction it has reached, which landmarks it sees, and why "
            f"that action is next. Write one paragraph {style}, and nothing else."
        )

    def parse_response(self, response: str) -> dict[str, Any]:
        """Return the action and the rationale. Reject a `response` that contradicts the expert's action."""
        action = self._action
        for tagged_action in re.findall(r"<action>(.*?)</action>", response, re.DOTALL):
            if " ".join(tagged_action.lower().split()) != action:
                raise RejectedResponseError(f'the action is "{tagged_action.strip()}", expected "{action}"')
        untagged_text = re.sub(r"<action>.*?</action>|</?think>", " ", response, flags=re.DOTALL)
        rationale = _normalize_text(untagged_text, MAX_RATIONALE_WORDS)
        mentioned_actions = find_mentioned_actions(rationale)
        # Past or future actions may be mentioned together with the expert's action, but its opposite may not.
        if (mentioned_actions and action not in mentioned_actions) or OPPOSITE_ACTIONS.get(action) in mentioned_actions:
            other_actions = ", ".join(sorted(mentioned_actions - {action}))
            raise RejectedResponseError(f'the rationale mentions {other_actions}, expected "{action}"')
        return {"action": action, "rationale": rationale}

    @property
    def _action(self) -> str:
        return self.config.compute_action(self.episode, self.frame_index or 0)


class InstructionRequest(AnnotationRequest):
    """Requests the instruction for the route of one episode."""

    @classmethod
    def iter_requests(cls, config: AnnotationConfig, episodes: Sequence[Episode]) -> Iterator[AnnotationRequest]:
        """Yield a request with `config` for each of `episodes`."""
        return (cls(config, episode) for episode in episodes)

    def build_prompt(self) -> tuple[list[int], str]:
        """Return the prompt with evenly spaced frames and the expert's actions."""
        last_index = len(_get_frames(self.episode)) - 1
        frame_indices = np.unique(np.linspace(0, last_index, ROUTE_FRAME_COUNT).round().astype(int))
        return frame_indices.tolist(), (
            "The pictures are from a drone's camera along one flight, in order. "
            f"It flew: {', '.join(self.config.compute_route_actions(self.episode))}.\n"
            "In at most 60 words, write the instruction that would make it fly this route. Name the landmarks that "
            "it passes and the one where it stops. Write the instruction and nothing else."
        )

    def parse_response(self, response: str) -> dict[str, Any]:
        """Return the instruction. Reject a `response` with an action of which the route has only the opposite."""
        instruction = _normalize_text(response, MAX_INSTRUCTION_WORDS)
        route_actions = set(self.config.compute_route_actions(self.episode))
        for action in sorted(find_mentioned_actions(instruction) - route_actions):
            if OPPOSITE_ACTIONS.get(action) in route_actions:
                raise RejectedResponseError(f"the instruction mentions {action}, but the route has only the opposite")
        return {"instruction": instruction}


class VqaRequest(AnnotationRequest):
    """Requests one question-answer pair about one frame."""

    def build_prompt(self) -> tuple[list[int], str]:
        """Return the prompt with the request's frame."""
        return [self.frame_index or 0], (
            "This picture is from a drone's camera. Write one question about what it shows, such as the colour, the "
            "look or the place of a landmark, and a short answer. Write two lines and nothing else:\n"
            "Question: ...\nAnswer: ..."
        )

    def parse_response(self, response: str) -> dict[str, Any]:
        """Return `response` as a record in LLaVA's format, with the image inline."""
        match = QUESTION_ANSWER_PATTERN.fullmatch(response)
        if not match:
            raise RejectedResponseError('expected "Question: ..." followed by "Answer: ..."')
        messages = [
            {"from": "human", "value": _normalize_text(match[1], MAX_RATIONALE_WORDS)},
            {"from": "gpt", "value": _normalize_text(match[2], MAX_RATIONALE_WORDS)},
        ]
        return {"conversations": messages, "image": self._encode_frame(self.frame_index or 0)}


# By the value of `flyvla data annotate --task`.
REQUEST_CLASSES: dict[str, type[AnnotationRequest]] = {
    "rationales": RationaleRequest,
    "instructions": InstructionRequest,
    "questions": VqaRequest,
}


def find_mentioned_actions(text: str) -> set[str]:
    """Return the actions that the English `text` mentions."""
    return {action for action, pattern in ACTION_PATTERNS.items() if re.search(pattern, text, re.IGNORECASE)}


def _normalize_text(text: str, max_words: int) -> str:
    """Collapse the whitespace of `text`. Reject it if it is empty, contains a tag or exceeds `max_words`."""
    words = text.split()
    if not re.search(r"\w", text) or any(tag in text for tag in TAGS):
        raise RejectedResponseError("the text is empty or contains an unexpected tag")
    if len(words) > max_words:
        raise RejectedResponseError(f"the text has {len(words)} words, expected at most {max_words}")
    return " ".join(words)


def _get_frames(episode: Episode) -> Frames:
    if not episode.frames:
        raise UserError(f"Episode {episode.id} has no frames to send to the teacher.")
    return episode.frames


def _encode_data_url(image: Image) -> str:
    image = image.convert("RGB")
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
