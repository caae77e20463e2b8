"""Client of an OpenAI-compatible chat endpoint."""

import os
from typing import Any

from flyvla.config.chat_client import ChatClientConfig
from flyvla.errors import UserError, require


class ChatClient:
    """Sends chat requests to the model of `config`. `role` names it in errors, and is also the pip extra to install."""

    def __init__(self, config: ChatClientConfig, role: str) -> None:
        try:
            import openai
        except ImportError as error:
            raise UserError(f"The {role} needs the openai package. Install flyvla's `{role}` extra.") from error
        api_key = os.environ.get(config.key_variable) if config.key_variable else "none"
        require(api_key, f"The {role}'s key variable is {config.key_variable}, which is not set. Export the API key.")
        self.config = config
        self._role = role
        self._client = openai.OpenAI(base_url=config.url, api_key=api_key, timeout=config.timeout)
        # The client reads these from OPENAI_* environment variables, which must not be sent to another host.
        self._client.organization = None
        self._client.project = None
        self._client._custom_headers = {}

    def request_completion(self, content: Any, **options: Any) -> str | None:
        """Return the response to one user message with `content`, or None if it was truncated at the token limit.

        `options` are passed to `chat.completions.create`.
        """
        import openai
        from openai.types.chat import ChatCompletion

        config = self.config
        try:
            response = self._client.chat.completions.create(
                model=config.model, messages=[{"role": "user", "content": content}], **options
            )
        except openai.OpenAIError as error:
            # The server's error text is omitted, because some servers echo the API key.
            cause = f"status {error.status_code}" if isinstance(error, openai.APIStatusError) else type(error).__name__
            raise UserError(f"The {self._role} {config.model} at {config.url} failed: {cause}.") from None
        require(
            isinstance(response, ChatCompletion) and response.choices,
            f"{config.url} did not return a chat completion. The URL of a chat endpoint usually ends in /v1.",
        )
        choice = response.choices[0]
        return None if choice.finish_reason == "length" else choice.message.content or ""
