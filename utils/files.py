"""Writes that survive a crash: a file is either whole, or as it was."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import UserError


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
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
