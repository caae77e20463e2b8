"""Checks every instruction against a policy's token limit before training starts."""

from collections.abc import Sequence

from flyvla.console import console
from flyvla.episode import Episode
from flyvla.errors import UserError
from flyvla.runtime.preprocessor import Preprocessor
from flyvla.storage.cache import DependencyTracker, load_or_compute


def filter_tokenizable(episodes: Sequence[Episode], preprocessor: Preprocessor, lenient: bool) -> list[Episode]:
    """Return the `episodes` whose instructions `preprocessor` can tokenize.

    Any other episode raises UserError, or with `lenient` is counted and skipped.
    """

    def find_errors(_: DependencyTracker) -> dict[int, str]:
        errors = {}
        for index, episode in enumerate(episodes):
            try:
                preprocessor.tokenize_instruction(episode.instruction)
            except UserError as error:
                errors[index] = str(error)
        return errors

    instructions = "\0".join(episode.instruction for episode in episodes).encode(errors="surrogatepass")
    settings = (preprocessor.tokenizer.to_str().encode(), preprocessor.template, preprocessor.config)
    errors = load_or_compute(("instruction errors", instructions, *settings), find_errors)
    if errors:
        first_index = min(errors)
        example = f"Episode {episodes[first_index].id}: {errors[first_index]}"
        if not lenient or len(errors) == len(episodes):
            raise UserError(example)
        console.print(
            f"Left out {len(errors):,} of {len(episodes):,} training episodes for their instructions. {example}"
        )
    return [episode for index, episode in enumerate(episodes) if index not in errors]
