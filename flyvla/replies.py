"""Formats and parses the completion of a reasoning policy: a rationale and an action, each in XML tags."""

import re
from dataclasses import dataclass

TAGS = ("<think>", "</think>", "<action>", "</action>")
_UNTAGGED_TEXT = r"(?:(?!</?(?:think|action)>).)*"
_COMPLETION_PATTERN = re.compile(
    rf"\s*(?:<think>({_UNTAGGED_TEXT})</think>\s*)?<action>({_UNTAGGED_TEXT})</action>\s*", re.DOTALL
)


@dataclass(frozen=True)
class Reply:
    """A completion and its parsed fields."""

    text: str
    reasoning: str | None = None
    action: str | None = None  # None if `text` is malformed


def format_completion(reasoning: str | None, action: str) -> str:
    """Return the completion for `action`, preceded by `reasoning` unless that is empty."""
    return (f"<think>{reasoning}</think>" if reasoning else "") + f"<action>{action}</action>"


def parse_completion(text: str, thinking: bool, actions: tuple[str, ...]) -> Reply:
    """Parse `text`. If it is malformed, the result has no action and no reasoning.

    A well-formed text has a tagged rationale if and only if `thinking`, one of `actions` in tags, and nothing else.
    """
    if match := _COMPLETION_PATTERN.fullmatch(text):
        reasoning = match[1] and match[1].strip()
        action = " ".join(match[2].lower().split())
        if action in actions and (bool(reasoning) if thinking else reasoning is None):
            return Reply(text, reasoning=reasoning, action=action)
    return Reply(text)
