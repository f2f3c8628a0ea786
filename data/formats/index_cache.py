"""Keeps the index of a large data set, so that only the first run has to scan it."""

import hashlib
import json
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from utils.files import replacing
from utils.messages import note

from ..boxes import CroppedImages
from ..columns import Columns
from ..images import ImageFiles
from ..reading import READING
from ..sets import Labelled, Names

VERSION = 7
WORTH_CACHING = 100_000  # images
_ARRAYS = ("places", "text", "labels", "checksums", "boxes", "landmarks")
_NAMES = ("class_names", "watched", "notes")
_FACTS = ("root", "source", "num_queries", "has_camera_column", "set_names", "numbers_itself")


@dataclass
class Index:
    places: np.ndarray  # [N + 1] where each path starts in `text`; or [N] offsets in a record file
    text: np.ndarray
    labels: np.ndarray  # [N]
    class_names: Names
    watched: Names  # the files and folders whose change outdates this
    notes: Names  # what the scan passed over
    columns: Columns = field(default_factory=Columns)
    root: str = ""  # the folder from which the paths count, if the scan had to find that
    source: str = ""  # of the labels
    checksums: np.ndarray | None = None  # [N], if the scan read the images anyway
    checksum_cache: Path | None = None  # the file for checksums that are read later
    boxes: np.ndarray | None = None  # [N, 4]
    landmarks: np.ndarray | None = None  # [N, 5, 2]
    num_queries: int = 0  # the first images, if the rest are their gallery
    has_camera_column: bool = False
    set_names: Sequence[str] = ()  # as in Labelled
    numbers_itself: bool = False

    def files(self, root: str | None = None) -> ImageFiles | CroppedImages:
        files = ImageFiles(root or self.root, Names(self.text, self.places), self.checksum_cache)
        return files if self.boxes is None else CroppedImages(files, self.boxes, self.landmarks)

    def labelled_files(self, root: str | None = None) -> Labelled:
        data = Labelled(self.files(root), self.labels, self.class_names, self.columns, self.source)
        return replace(data, set_names=self.set_names, numbers_itself=self.numbers_itself)


def cached_index(source: Path, settings: object, scan: Callable[[], Index]) -> Index:
    key = hashlib.sha256(ascii((VERSION, str(source.resolve()), settings, READING.get().lenient)).encode()).hexdigest()
    file = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardhead", f"{key[:32]}.npz")
    index = None if READING.get().rebuild_index else _load(file)
    if index is None:
        started = time.time_ns()
        index = scan()
        if len(index.labels) >= WORTH_CACHING or os.path.exists(file):
            _save(index, file, started)
    for message in index.notes:
        note(message)
    return index


def _stamps(paths: Iterable[str]) -> np.ndarray:
    """Each path's ctime, mtime, size and inode [N, 4]. rsync and tar set the mtime back, but never the ctime."""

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
            fields: dict[str, Any] = {name: Names(saved[f"{name}.text"], saved[f"{name}.starts"]) for name in _NAMES}
            if np.array_equal(_stamps(fields["watched"]), saved["stamps"]):
                fields |= {name: saved.get(name) for name in _ARRAYS} | json.loads(saved["facts"].item())
                columns = {title: saved[f"column{i}"] for i, title in enumerate(fields["columns"])}
                fields["columns"] = Columns(columns, fields.pop("column_names"))
                return Index(**fields, checksum_cache=file.with_suffix(".int64"))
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
    facts = {name: getattr(index, name) for name in _FACTS}
    facts |= {"columns": list(index.columns), "column_names": index.columns.names}
    arrays = {"stamps": stamps, "facts": np.array(json.dumps(facts))}
    arrays |= {name: getattr(index, name) for name in _ARRAYS if getattr(index, name) is not None}
    arrays |= {f"column{i}": values for i, values in enumerate(index.columns.values())}
    for name in _NAMES:
        arrays |= {f"{name}.text": getattr(index, name).text, f"{name}.starts": getattr(index, name).starts}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as (partial,):
            np.savez(partial, **arrays)  # type: ignore[arg-type]
            file.with_suffix(".int64").unlink(missing_ok=True)
        index.checksum_cache = file.with_suffix(".int64")
    except OSError as error:
        note(f"the index can't be cached in {file.parent} ({error.strerror}); set XDG_CACHE_HOME to another folder")
