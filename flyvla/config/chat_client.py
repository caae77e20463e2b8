"""Settings of an OpenAI-compatible chat endpoint. The user sets the URL, and there is no default host."""

import re
from dataclasses import dataclass

from omegaconf import MISSING

from flyvla.errors import require, require_positive


@dataclass
class ChatClientConfig:
    """The endpoint and model of a teacher or an LLM judge."""

    url: str = MISSING
    model: str = MISSING
    key_variable: str | None = None  # the environment variable that holds the API key
    concurrency: int = 8
    timeout: float = 120.0  # seconds

    def __post_init__(self) -> None:
        require_positive(self, "concurrency", "timeout")
        # These messages omit the value, because it may be a secret.
        require(re.match(r"https?://[^/@]+(/|$)", self.url), "url must be like https://HOST/v1, with no password.")
        is_variable_name = self.key_variable is None or re.fullmatch(r"[A-Za-z_]\w*", self.key_variable)
        require(is_variable_name, "key_variable must be the name of an environment variable, and not the key itself.")
