"""All that is printed beside a script's results: notes, warnings and progress."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_listeners: list[list[str]] = []


def say(line: str) -> None:
    """Like `print`, but it does not tear a progress bar."""
    tqdm.write(line)


def note(message: str) -> None:
    """For what the user may not expect, such as a file that is passed over. Nothing is skipped in silence."""
    tqdm.write(f"note: {message}", file=sys.stderr)


def warn(message: str, first: bool = False) -> None:
    """For what is probably wrong, although the work can go on. A page puts one that comes `first` above the others."""
    tqdm.write(f"warning: {message}", file=sys.stderr)
    for lines in _listeners:
        lines.insert(0 if first else len(lines), f"warning: {message}")


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """The warnings of the block so far, for a page to repeat."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


class _Bar(tqdm):
    def display(self, *args: Any, **kwargs: Any) -> Any:
        """Nothing before it is due. A note redraws all bars, and tqdm would leave such a one in the next line."""
        is_due = not self.delay or time.time() >= self.start_t + self.delay
        return is_due and super().display(*args, **kwargs)


def progress(items: Iterable[Any] | None = None, *, stays: bool = False, **settings: Any) -> tqdm:
    """A bar that shows only during long work, unless it `stays`. A log file keeps every redraw, so it gets few."""
    seconds_in_a_log = 30 if stays else 10
    redraw_seconds = 0.1 if sys.stderr.isatty() else seconds_in_a_log
    return _Bar(items, delay=0 if stays else 2, leave=stays, mininterval=redraw_seconds, **settings)


def listed(names: Sequence[str], most: int) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
