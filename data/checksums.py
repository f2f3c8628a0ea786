"""Checksums of images' content, by which a run knows them under any name, and inside a packed set."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import numpy as np

from utils.files import write_durably
from utils.messages import note, progress

WINDOW = 2**16  # of a larger image, only the length and this many bytes from its middle count
_CHUNK, _THREADS = 256, 8


def checksum(encoded: bytes) -> int:
    start = _start(len(encoded))
    return _digest(len(encoded), encoded[start : start + WINDOW])


def file_checksums(path_of: Callable[[int], str], count: int, cache: Path | None) -> np.ndarray:
    """The files' checksums as int64 [count], with 0 for one that can't be read. `cache` keeps them for next time."""
    if cache is None:
        return _read_all(path_of, count)
    with suppress(OSError):
        if cache.stat().st_size == 8 * count:
            return np.fromfile(cache, "<i8")
    checksums = _read_all(path_of, count)
    try:
        write_durably(cache, [checksums.astype("<i8").data])
    except OSError as error:
        note(f"the checksums can't be cached in {cache.parent} ({error}); set XDG_CACHE_HOME to another folder")
    return checksums


def _read_all(path_of: Callable[[int], str], count: int) -> np.ndarray:
    checksums = np.zeros(count, np.int64)

    def fill(start: int) -> int:
        indices = range(start, min(start + _CHUNK, count))
        checksums[start : indices.stop] = [_of_file(path_of(index)) for index in indices]
        return len(indices)

    # Threads hide the waits of a slow disk, but are four times slower than one on files that are in memory.
    began, worked = time.perf_counter(), time.thread_time()
    first = fill(0)
    threads = _THREADS if time.perf_counter() - began > 3 * (time.thread_time() - worked) else 1
    bar = progress(desc="reading checksums", total=count, initial=first, unit=" images")
    with ThreadPoolExecutor(threads) as pool, bar:
        for done in pool.map(fill, range(_CHUNK, count, _CHUNK)):
            bar.update(done)
    return checksums


def _of_file(path: str) -> int:
    try:
        with open(path, "rb", buffering=0) as file:
            length = os.fstat(file.fileno()).st_size
            return _digest(length, os.pread(file.fileno(), WINDOW, _start(length)))
    except (OSError, ValueError):  # training reports the file when it gets there
        return 0


def _start(length: int) -> int:
    return max(0, length - WINDOW) // 2


def _digest(length: int, window: bytes) -> int:
    digest = blake2b(window, digest_size=8, salt=length.to_bytes(8, "little")).digest()
    return int.from_bytes(digest, "little", signed=True) if length else 0
