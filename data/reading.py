"""What the user has said about how sets are read. It holds for all that are opened inside a `with reading(...)`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from utils.errors import UserError


class Reading(NamedTuple):
    shared_names: str | None = None  # "same" or "apart"
    rebuild_index: bool = False
    lenient: bool = False  # as a stored run began, so that it keeps its classes: see utils/checkpoint/upgrade.py


READING = ContextVar("reading", default=Reading())  # noqa: B039


@contextmanager
def reading(**changes: Any) -> Iterator[None]:
    token = READING.set(READING.get()._replace(**changes))
    try:
        yield
    finally:
        READING.reset(token)


def are_the_same(cause: str) -> bool:
    """Whether equal names in different sets are one identity. Only --shared_names can say."""
    if READING.get().shared_names is None:
        way_out = "pass --shared_names same if equal names are one individual, or --shared_names apart if they are not"
        raise UserError(f"{cause}: {way_out}")
    return READING.get().shared_names == "same"
