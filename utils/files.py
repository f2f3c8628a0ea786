"""Writes that survive a crash: a file is either whole, or as it was."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import UserError


def partial_file(path: Path) -> Path:
    """Where it lies while it is written. Only a kill leaves that behind, and the next write replaces it."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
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
    with _replacing(path) as file:
        file.writelines(chunks)


def sync_folder(folder: Path) -> None:
    """A rename is only safe from a power cut once its folder is on the disk too."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """A script's result, which appears when the block ends."""
    is_special = path.is_symlink() or (path.exists() and not path.is_file())  # such as /dev/stdout: don't replace it
    try:
        with open(path, "wb") if is_special else _replacing(path) as file:
            yield file
    except OSError as error:
        raise UserError(f"{path} can't be written ({error.strerror}): make room, or name another file") from None


def write_output(path: Path, content: bytes | memoryview) -> None:
    with output_file(path) as file:
        file.write(content)
