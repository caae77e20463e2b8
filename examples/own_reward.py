"""A reward for GRPO, with trl's signature."""

from collections.abc import Sequence
from typing import Any

from flyvla.episode import Episode
from flyvla.replies import Reply


def keeps_to_the_route(reply: Sequence[Reply], episode: Sequence[Episode], **_: Any) -> list[float]:
    """Return 1 for landmark `reply` that names a landmark on its `episode`'s route, and -1 if it names any other."""
    return list(map(_score_reply, reply, episode))


def _score_reply(reply: Reply, episode: Episode) -> float:
    mentioned = {landmark.label for landmark in episode.landmarks if landmark.label in (reply.reasoning or "").lower()}
    on_route = {episode.landmarks[index].label for index in episode.route}
    return -1.0 if mentioned - on_route else float(bool(mentioned))
