"""UserError, for invalid input as opposed to bugs in flyvla, and the validation helpers that raise it."""

import difflib
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_CHOICES = 40
EXCERPT_RADIUS = 40
SURROGATE = re.compile("[\ud800-\udfff]")


class UserError(Exception):
    """Invalid input. The message names the file or key, the cause and the remedy. The CLI prints no traceback."""


class UserCodeError(UserError):
    """User code that a recipe imports raised the exception in `__cause__`. The CLI prints that traceback."""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Print a UserError or an OSError from the block to standard error, and exit with status 2."""
    try:
        try:
            yield
        except UnicodeEncodeError as error:
            # File names and environment variables can pass a lone surrogate to any library that encodes text.
            require_valid_unicode(error.object, "The text")
            raise
    except (UserError, OSError) as error:
        _print_user_traceback(error)
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def _print_user_traceback(error: BaseException | None) -> None:
    while error is not None and not isinstance(error, UserCodeError):
        error = error.__cause__
    if error is not None:
        traceback.print_exception(error.__cause__)


def require(condition: object, message: str) -> None:
    """Raise a UserError with `message` if `condition` is false."""
    if not condition:
        raise UserError(message)


def require_positive(config: object, *keys: str) -> None:
    """Raise a UserError unless each field of `config` in `keys` is a finite number above 0, or None."""
    for key in keys:
        value = getattr(config, key)
        require(value is None or 0 < value < float("inf"), f"{key} is {value}, expected a number above 0.")


def require_at_most(config: object, key: str, limit: float) -> None:
    """Raise a UserError if the field `key` of `config` exceeds `limit`. None is accepted."""
    value = getattr(config, key)
    if value is not None and value > limit:
        raise UserError(f"{key} is {value:,}, expected at most {limit:,}.")


def require_fraction(config: object, *keys: str) -> None:
    """Raise a UserError unless each field of `config` in `keys` is from 0 to 1."""
    for key in keys:
        value = getattr(config, key)
        require(0 <= value <= 1, f"{key} is {value}, expected a number from 0 to 1.")


def require_valid_unicode(text: str, subject: str) -> None:
    """Raise a UserError that starts with `subject` if `text` has a lone surrogate.

    Python also decodes a non-UTF-8 byte of an argument or a file name to a lone surrogate.
    """
    if match := SURROGATE.search(text):
        excerpt = text[max(match.start() - EXCERPT_RADIUS, 0) : match.end() + EXCERPT_RADIUS]
        raise UserError(
            f"{subject} {excerpt!r} is not valid Unicode: it has the lone surrogate U+{ord(match[0]):04X}. "
            "Remove it, or convert the text to UTF-8."
        )


def require_choice(category: str, name: str, choices: Iterable[str]) -> None:
    """Raise a UserError unless `name` is in `choices`. The message names `category` and suggests the closest choice."""
    sorted_choices = sorted(choices)
    if name in sorted_choices:
        return
    choice_list = ", ".join(sorted_choices[:MAX_CHOICES])
    if len(sorted_choices) > MAX_CHOICES:
        choice_list += f" and {len(sorted_choices) - MAX_CHOICES:,} more"
    suggestion = "".join(f' Did you mean "{match}"?' for match in difflib.get_close_matches(name, sorted_choices, 1))
    raise UserError(f'Unknown {category} "{name}".{suggestion} The choices are: {choice_list}.')
