"""Log messages and progress bars. They go to standard error, so that standard output stays parseable."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

T = TypeVar("T")

# Markup is disabled, so that brackets in an instruction or a path are printed verbatim.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` while showing a progress bar labeled `description`. `total` defaults to the length of `items`."""
    with Progress(
        # The default column parses markup and emoji codes, regardless of the console's settings.
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(show_speed=True),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
    ) as progress_bar:
        yield from progress_bar.track(items, total=total, description=description)
