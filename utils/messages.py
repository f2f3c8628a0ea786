"""All that is printed beside a script's results: notes, warnings and progress."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def say(line: str) -> None:
    """Like `print`, but it does not tear a progress bar."""
    tqdm.write(line)


def note(message: str) -> None:
    """For what the user may not expect, such as a file that is passed over. Nothing is skipped in silence."""
    tqdm.write(f"note: {message}", file=sys.stderr)


def warn(message: str) -> None:
    """For what is probably wrong, although the work can go on."""
    tqdm.write(f"warning: {message}", file=sys.stderr)


def progress(items: Iterable[Any] | None = None, *, stays: bool = False, **settings: Any) -> tqdm:
    """A bar that shows only during long work, unless it `stays`. A log file keeps every redraw, so it gets few."""
    seconds_in_a_log = 30 if stays else 10
    redraw_seconds = 0.1 if sys.stderr.isatty() else seconds_in_a_log
    return tqdm(items, delay=0 if stays else 2, leave=stays, mininterval=redraw_seconds, **settings)


def listed(names: Sequence[str], most: int) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
