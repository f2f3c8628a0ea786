"""The tables that reviews start from: a set that reads as it stands, and the images that are in no result."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from data import Columns, DamagedImages, Images
from data.boxes import CroppedImages
from data.columns import VIEWS
from data.formats.tables.cells import with_apostrophe
from data.formats.tables.titles import BOX, LANDMARKS
from data.images import ImageFiles
from data.shaping import box_of, face_of, has_boxes, parts_of
from tools.loading.model import Embeddings
from tools.spreadsheet import Row

DAMAGED, PASSED_OVER = "damaged.csv", "passed_over.csv"
_HEADINGS = {DAMAGED: "images that can't be read", PASSED_OVER: "photos that show no face or no clear subject"}
_MOST_ON_A_PAGE = 100


def are_files(images: Images) -> bool:
    return all(isinstance(part, ImageFiles | CroppedImages) for part in parts_of(images))


def set_rows(images: Images, columns: Columns, labels: Iterable[str], found: Embeddings | None = None) -> Iterator[Row]:
    """The titles, and a row for each image, or for each face or box that was `found`. The paths are absolute."""
    views = [title for title in VIEWS if title in columns]
    indices = range(len(images)) if found is None else found.indices.tolist()
    places: dict[str, Iterable[np.ndarray | None]] = {}
    if has_boxes(images) or (found and found.boxes.any()):
        boxes = found.boxes if found else (np.array(box_of(images, index)) for index in indices)
        places[BOX] = (box if box.any() else None for box in boxes)
        detected = found.landmarks if found else None
        faces = [face_of(images, index) for index in indices] if detected is None else list(detected)
        if any(face is not None for face in faces):
            places[LANDMARKS] = (face if face is None else face.astype(float).round(2) for face in faces)
    yield "path", "label", *places, *(VIEWS[title] for title in views)
    for index, label, *arrays in zip(indices, labels, *places.values(), strict=True):
        lists = ("" if array is None else str(array.flatten().tolist()) for array in arrays)
        texts = (with_apostrophe(text or "") for text in (label, *(columns.name_at(title, index) for title in views)))
        yield os.path.abspath(images.name(index)), next(texts), *lists, *texts


@dataclass
class LeftOut:
    """By the table that lists them: each image's path, its set, and the reason."""

    rows: dict[str, list[tuple[str, str, str]]] = field(default_factory=lambda: {name: [] for name in _HEADINGS})

    def add(self, kind: str, images: Images, damaged: DamagedImages, doubts: dict[int, str]) -> None:
        for name, reasons in ((DAMAGED, damaged.complaints), (PASSED_OVER, doubts)):
            for index, reason in reasons.items():
                box = box_of(images, index)
                self.rows[name].append((images.name(index), kind, f"{reason} (in the box {box})" if box else reason))

    def tables(self) -> dict[str, Iterable[Row]]:
        return {name: [("path", "set", "reason"), *rows] for name, rows in self.rows.items()}

    def summary(self) -> list[str]:
        counts = {name: len(rows) for name, rows in self.rows.items() if rows}
        return [f"{_HEADINGS[name]}, and are not counted: {counts[name]:,}; {name} names them" for name in counts]

    def details(self) -> list[str]:
        return [f"{path} ({kind}): {why}" for rows in self.rows.values() for path, kind, why in rows[:_MOST_ON_A_PAGE]]
