"""What the readers of archives yield."""

from dataclasses import dataclass
from pathlib import Path

from ...messages import DataError


@dataclass
class Sample:
    name: str  # for messages
    path: str  # by which a file of landmarks may know it
    encoded: bytes
    label: str
    camera: str | None = None


@dataclass
class LeftOut:
    """An image that is lost to the set."""

    message: str


@dataclass
class Stray:
    """A file that is no part of the set."""

    name: str


Entry = Sample | LeftOut | Stray


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "__MACOSX", "@eaDir")) for part in path.split("/") if part not in (".", ".."))


def unreadable(path: Path, cause: object) -> DataError:
    """Nobody can tell how many images are lost with it, so no limit on their share lets it pass."""
    cause = getattr(cause, "strerror", None) or " ".join(str(cause).split())
    return DataError(f"{path} is cut off or can't be read ({cause}): fetch it again, or move it away")
