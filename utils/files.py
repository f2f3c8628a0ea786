"""Writes that survive a crash, a full disk and a second writer: a file is either whole, or as it was."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(*paths: Path) -> Iterator[list[BinaryIO]]:
    """A file to write for each path. None replaces its path until all are on the disk. Links are written through."""
    targets = [path.resolve() for path in paths]
    with ExitStack() as stack:
        opened = {target: stack.enter_context(_partial(target)) for target in sorted(set(targets))}
        yield [opened[target] for target in targets]
        for file in opened.values():
            file.flush()
            os.fsync(file.fileno())
        for target in dict.fromkeys(targets):
            os.replace(opened[target].name, target)
    for folder in {target.parent for target in targets}:
        sync_folder(folder)


def write_durably(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    with replacing(path) as (file,):
        file.writelines(chunks)


def partial_file(path: Path) -> Path:
    """Where a file lies while it is written. Only a kill leaves that behind, and the next write replaces it."""
    return path.with_name(f".{path.name}.partial")


def sync_folder(folder: Path) -> None:
    """A rename is only safe from a power cut once its folder is on the disk too. Some network shares can't do that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _partial(target: Path) -> Iterator[BinaryIO]:
    """The partial file is its target's lock too, so writers take turns, and nobody changes the target in the block."""
    path = partial_file(target)
    while True:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o666)) as file:
            if path == partial_file(target) and not _lock(file, fcntl.LOCK_EX):
                path.unlink(missing_ok=True)
                path = partial_file(target.with_name(uuid.uuid4().hex))  # without locks, each writer has its own
                continue
            try:
                if _still_has_its_name(file):  # or else the writer before us has renamed it
                    file.truncate(0)
                    with suppress(OSError):  # a private file stays private, where there is one and its disk has modes
                        shutil.copymode(target, path)
                    yield file
                    return
            finally:
                if _still_has_its_name(file):
                    path.unlink()
                _lock(file, fcntl.LOCK_UN)  # closing is not enough if a process was forked meanwhile


def _lock(file: BinaryIO, operation: int) -> bool:
    with suppress(OSError):
        fcntl.flock(file, operation)
        return True
    return False


def _still_has_its_name(file: BinaryIO) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    return False
