"""Keeps the index of a large data set, so that only the first run has to scan it."""

import hashlib
import os
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..messages import note
from ..sets import Names

VERSION = 1
WORTH_CACHING = 100_000  # images


@dataclass
class Index:
    places: np.ndarray  # [N + 1] where each path starts in `text`; or [N] offsets in a record file
    text: np.ndarray
    labels: np.ndarray  # [N]
    class_names: Names
    watched: Names  # the files and folders whose change outdates this
    notes: Names  # what the scan passed over


def cached_index(source: Path, settings: object, scan: Callable[[], Index]) -> Index:
    key = hashlib.sha256(repr((VERSION, str(source.resolve()), settings)).encode(errors="replace")).hexdigest()
    file = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardhead" / f"{key[:32]}.npz"
    index = _load(file)
    if index is None:
        index = scan()
        if len(index.labels) >= WORTH_CACHING:
            _save(index, file)
    for message in index.notes:
        note(message)
    return index


def _stamps(paths: Iterable[str]) -> np.ndarray:
    def stamp(path: str) -> tuple[int, int]:
        try:
            status = os.stat(path)
        except OSError:
            return -1, -1
        return status.st_mtime_ns, status.st_size

    return np.array([stamp(path) for path in paths], np.int64)


def _load(file: Path) -> Index | None:
    try:
        with np.load(file) as saved:
            names = [Names(saved[f"text{i}"], saved[f"starts{i}"]) for i in range(3)]
            if np.array_equal(_stamps(names[1]), saved["stamps"]):
                return Index(saved["places"], saved["text"], saved["labels"], *names)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        pass  # absent or damaged: the scan makes it anew
    return None


def _save(index: Index, file: Path) -> None:
    arrays = {"places": index.places, "text": index.text, "labels": index.labels, "stamps": _stamps(index.watched)}
    for i, names in enumerate((index.class_names, index.watched, index.notes)):
        arrays |= {f"text{i}": names.text, f"starts{i}": names.starts}
    partial = file.with_suffix(f".{os.getpid()}.npz")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(partial, **arrays)  # type: ignore[arg-type]
        partial.replace(file)
    except OSError as error:
        note(f"the index can't be cached in {file.parent} ({error.strerror}); set XDG_CACHE_HOME to another folder")
        if partial.exists():
            partial.unlink()
