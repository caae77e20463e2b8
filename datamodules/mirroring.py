"""Left-right mirroring of training samples, which is only correct if their text can be mirrored too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flyvla.actions import ACTIONS, NO_ACTION
from flyvla.episode import Episode
from flyvla.errors import require

POSE_SIGNS = np.array([1, -1, 1, -1])
# Of `ObservationHistory.state`, only the sine of the heading changes sign.
STATE_SIGNS = np.array([1, 1, 1, -1, 1], np.float32)


@dataclass(frozen=True)
class WordSwap:
    """Replaces each word or phrase of `pairs` with its partner, in any letter case."""

    pairs: tuple[tuple[str, ...], ...]

    @staticmethod
    def from_config(pairs: Sequence[Sequence[str]]) -> "WordSwap":
        """Validate the `mirror_words` setting `pairs`, and return its word swap."""
        words = [word.lower() for pair in pairs for word in pair]
        require(
            all(len(pair) == 2 for pair in pairs) and all(map(str.strip, words)) and len(set(words)) == len(words),
            f"mirror_words is {pairs}, expected pairs of distinct words, such as [[links, rechts]].",
        )
        return WordSwap(tuple(map(tuple, pairs)))

    def apply(self, text: str) -> str:
        """Return `text` with the words swapped, preserving initial capitals."""

        def swap_match(match: re.Match[str]) -> str:
            assert match.lastindex
            partner = self._replacements[match.lastindex - 1][1]
            return partner[0].upper() + partner[1:] if match[0][0].isupper() else partner

        return self._pattern.sub(swap_match, text)

    @cached_property
    def _replacements(self) -> list[tuple[str, ...]]:
        """The pairs in both directions, longest first, so that a phrase takes precedence over a word in it."""
        return sorted((*self.pairs, *(pair[::-1] for pair in self.pairs)), key=lambda pair: -len(pair[0]))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        def build_group(word: str) -> str:
            # Chinese and Japanese have no spaces between words, and so no word boundaries.
            boundary = "" if re.search("[\u3040-\u9fff]", word) else r"\b"
            return f"{boundary}({re.escape(word)}){boundary}"

        return re.compile("|".join(build_group(word) for word, _ in self._replacements), re.IGNORECASE)


# In the text that flyvla generates, these are the only words that depend on handedness, and they have no other meaning.
GENERATED_WORDS = WordSwap((("left", "right"),))
MIRRORED_ACTIONS = [*(ACTIONS.index(GENERATED_WORDS.apply(action)) for action in ACTIONS), NO_ACTION]


@dataclass(frozen=True)
class Mirroring:
    """Decides which episodes are mirrored, and with which words."""

    user_words: WordSwap | None = None

    def get_word_swap(self, episode: Episode) -> WordSwap | None:
        """Return the word swap for `episode`, or None if it cannot be mirrored."""
        return GENERATED_WORDS if episode.has_generated_text else self.user_words
