"""Keeps the index of a large data set, so that only the first run has to scan it."""

import hashlib
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from utils.messages import note

from ..images import ImageFiles
from ..sets import Labelled, Names

VERSION = 3
WORTH_CACHING = 100_000  # images
_REBUILDING = ContextVar("rebuilding", default=False)


@dataclass
class Index:
    places: np.ndarray  # [N + 1] where each path starts in `text`; or [N] offsets in a record file
    text: np.ndarray
    labels: np.ndarray  # [N]
    class_names: Names
    watched: Names  # the files and folders whose change outdates this
    notes: Names  # what the scan passed over
    cameras: np.ndarray | None = None  # [N]
    root: str = ""  # from which the paths count, if the scan had to find that
    source: str = ""  # of the labels
    checksums: np.ndarray | None = None  # [N], if the scan read the images anyway
    checksum_cache: Path | None = None  # for the others, which are read only when a run needs them

    def labelled_files(self, root: str) -> Labelled:
        images = ImageFiles(root, Names(self.text, self.places), self.checksum_cache)
        return Labelled(images, self.labels, self.class_names, self.cameras, self.source)


@contextmanager
def rebuilding_indices(rebuild: bool = True) -> Iterator[None]:
    """Sets that are opened inside the block are scanned anew, whatever the cache holds."""
    token = _REBUILDING.set(rebuild)
    try:
        yield
    finally:
        _REBUILDING.reset(token)


def cached_index(source: Path, settings: object, scan: Callable[[], Index]) -> Index:
    key = hashlib.sha256(ascii((VERSION, str(source.resolve()), settings)).encode()).hexdigest()
    file = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardhead", f"{key[:32]}.npz")
    index = None if _REBUILDING.get() else _load(file)
    if index is None:
        started = time.time_ns()
        index = scan()
        if len(index.labels) >= WORTH_CACHING or os.path.exists(file):
            _save(index, file, started)
    for message in index.notes:
        note(message)
    return index


def _stamps(paths: Iterable[str]) -> np.ndarray:
    """[N, 4]. Tools such as rsync and tar set the time of modification back, but never that of the last change."""

    def stamp(path: str) -> tuple[int, ...]:
        try:
            status = os.stat(path)
        except OSError:
            return -1, -1, -1, -1
        return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino % 2**63

    return np.array([stamp(path) for path in paths], np.int64)


def _load(file: Path) -> Index | None:
    try:
        with np.load(file) as saved:
            names = [Names(saved[f"text{i}"], saved[f"starts{i}"]) for i in range(3)]
            if np.array_equal(_stamps(names[1]), saved["stamps"]):
                arrays, cameras = (saved[name] for name in ("places", "text", "labels")), saved.get("cameras")
                index = Index(*arrays, *names, cameras, *saved["facts"].tolist())  # type: ignore[call-arg, arg-type]
                return replace(index, checksums=saved.get("checksums"), checksum_cache=file.with_suffix(".int64"))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        pass  # absent or damaged: the scan makes it anew
    return None


def _save(index: Index, file: Path, scan_started: int) -> None:
    if file.parts[0] == "~":
        note("the index can't be cached, because this user has no home; set XDG_CACHE_HOME to a folder")
        return
    stamps = _stamps(index.watched)
    changed = stamps[:, 0] + (stamps[:, 0] % 10**9 == 0) * 2 * 10**9  # some file systems count whole seconds
    if changed.max() > scan_started:  # the scan may have missed that change
        return
    arrays = {"places": index.places, "text": index.text, "labels": index.labels, "stamps": stamps}
    arrays |= {"facts": np.array([index.root, index.source])}
    optional = {"cameras": index.cameras, "checksums": index.checksums}
    arrays |= {name: array for name, array in optional.items() if array is not None}
    for i, names in enumerate((index.class_names, index.watched, index.notes)):
        arrays |= {f"text{i}": names.text, f"starts{i}": names.starts}
    partial = file.with_suffix(f".{os.getpid()}.npz")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(partial, **arrays)  # type: ignore[arg-type]
        file.with_suffix(".int64").unlink(missing_ok=True)
        partial.replace(file)
        index.checksum_cache = file.with_suffix(".int64")
    except OSError as error:
        note(f"the index can't be cached in {file.parent} ({error.strerror}); set XDG_CACHE_HOME to another folder")
        if os.path.exists(partial):
            partial.unlink()
