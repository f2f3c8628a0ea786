"""Writes that survive a crash: a file is either whole, or as it was."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def partial_file(path: Path) -> Path:
    """Where a file lies while it is written. Only a kill leaves that behind, and the next write replaces it."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = partial_file(path)
    try:
        with open(partial, "wb") as file:
            with suppress(OSError):  # a private file stays private, where there is one and its disk has modes
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_durably(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    with replacing(path) as file:
        file.writelines(chunks)


def sync_folder(folder: Path) -> None:
    """A rename is only safe from a power cut once its folder is on the disk too."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
