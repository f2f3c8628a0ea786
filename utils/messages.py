"""How this folder tells the user of trouble, and of long work."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class DataError(Exception):
    """Its message names the file, the cause and the way out."""


def note(message: str) -> None:
    """For what is passed over: nothing is skipped in silence."""
    tqdm.write(f"note: {message}", file=sys.stderr)


def redraw_seconds(in_a_log: float) -> float:
    """Between redraws of a bar. A log file keeps every one, so it gets few."""
    return 0.1 if sys.stderr.isatty() else in_a_log


def progress(items: Iterable[Any] | None = None, **settings: Any) -> tqdm:
    """A bar that shows only for long work."""
    return tqdm(items, delay=2, leave=False, mininterval=redraw_seconds(10), **settings)
