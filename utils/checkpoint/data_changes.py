"""images.npy: a run remembers its training images, so that a resume can say what has changed."""

import io
from pathlib import Path

import numpy as np

from data import Labelled, image_keys
from utils.files import write_durably


def write_image_index(run: Path, data: Labelled) -> None:
    np.save(file := io.BytesIO(), _index(data))
    write_durably(run / "images.npy", [file.getbuffer()])


def describe_changes(run: Path, data: Labelled, saved_count: int) -> str:
    """Empty if there are none. A file that keeps its name and moves to another class counts as relabelled."""
    now = _index(data)
    totals = f"it had {saved_count:,} images, and has {len(now):,}"
    try:
        then = np.load(run / "images.npy")
    except (OSError, ValueError, EOFError):  # format 1 has none
        return totals if len(now) != saved_count else ""
    if np.array_equal(then, now):
        return ""
    gone, new = _surplus(then, now), _surplus(now, then)
    removed, added = len(_surplus(gone[:, 1:2], new[:, 1:2])), len(_surplus(new[:, 1:2], gone[:, 1:2]))
    if not len(gone) + len(new):
        return "it has the same images in another order"
    return f"{added:,} added, {removed:,} removed and {len(gone) - removed:,} relabelled or moved; {totals}"


def _index(data: Labelled) -> np.ndarray:
    """uint32 [N, 3]: checksums of each image's folder and name, and its class."""
    return np.column_stack([image_keys(data.images), data.labels.astype(np.uint32)])


def _surplus(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The rows that remain when each of `others` cancels one equal row."""
    both = np.ascontiguousarray(np.concatenate([rows, others]))
    _, first, kinds = np.unique(both.view(f"V{4 * both.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    counts = np.bincount(kinds, np.repeat([1, -1], [len(rows), len(others)])).astype(np.int64)
    return both[first].repeat(counts.clip(min=0), axis=0)
