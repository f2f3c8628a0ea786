"""The table that the audit's page saves, and the set as it corrects it."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from data import Labelled
from data.formats.tables.cells import numbers_in, without_apostrophe
from data.formats.tables.titles import plain_title
from data.joining import with_one_spelling
from data.sets import Column
from data.shaping import box_of
from utils.errors import UserError

TITLES = "path", "label", "box", "new_label"  # a row without a path is about its whole class


@dataclass
class Decisions:
    data: Labelled  # with the new labels
    confirmed: list[int] = field(default_factory=list)  # the images that have a row with a new label
    rejected: list[int] = field(default_factory=list)  # and without
    relabels: bool = False
    summary: str = ""  # empty without --apply


def read_decisions(path: Path, data: Labelled) -> Decisions:
    before = list(map(str, data.class_names))
    names, numbers = before.copy(), {name.strip(): number for number, name in enumerate(before)}
    of_images: dict[tuple, tuple[int, str]] = {}
    for line, (image, label, box, new_label) in _rows(path):
        if label not in numbers:
            raise UserError(f"{path}, row {line}: the data has no class {label!r}; name the data that was audited")
        new_label = before[numbers[new_label]] if new_label in numbers else new_label  # a cell loses outer spaces
        if image:
            of_images[image, numbers[label], *numbers_in(box)] = line, new_label
        elif new_label:
            names[numbers[label]] = new_label
        else:
            raise UserError(f"{path}, row {line}: it has neither a path nor a new_label; give it one, or delete it")

    new_labels, unmet = dict[int, str](), dict(of_images)
    for index in np.flatnonzero(np.isin(data.labels, [key[1] for key in of_images])).tolist():
        key = data.images.name(index), data.labels[index], *map(str, box_of(data.images, index))
        if key in of_images:
            new_labels[index] = of_images[key][1]
            unmet.pop(key, None)
    for (image, *_), (line, _) in unmet.items():
        raise UserError(f"{path}, row {line}: the data has no {image} with that label; name the data that was audited")

    places, labels = data.labels.copy(), [*names, *new_labels.values()]
    places[list(new_labels)] = len(names) + np.arange(len(new_labels))
    classes, class_names = Column(label or None for label in labels).numbered()
    rejected = np.flatnonzero(classes[places] < 0).tolist()
    moved = sum(name not in ("", names[data.labels[index]]) for index, name in new_labels.items())
    renamed = sum(old != new for old, new in zip(before, names, strict=True))
    summary = f"classes renamed or merged: {renamed:,}; images relabelled: {moved:,}; dropped: {len(rejected):,}"
    corrected = with_one_spelling(replace(data, labels=classes[places].clip(0), class_names=class_names), path)
    confirmed = [index for index, name in new_labels.items() if name]
    return Decisions(corrected, confirmed, rejected, bool(moved or renamed), f"{path}: {summary}")


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number of each row, and its cells in the order of `TITLES`."""
    way_out = "name the file that the audit's page saves"
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
        tables = [list(csv.reader(lines, delimiter=separator)) for separator in ",;\t|"]
    except (OSError, UnicodeError, csv.Error) as error:
        raise UserError(f"--apply {path} can't be read as a table in UTF-8 ({error}): {way_out}") from None
    for rows in tables:
        for top, titles in enumerate(list(map(plain_title, row)) for row in rows[:30]):
            if set(TITLES) <= set(titles):
                for number, row in enumerate(rows[top + 1 :], top + 2):
                    cells = dict(zip(titles, map(str.strip, row), strict=False))
                    if any(cells.values()) and "new_label" not in cells:
                        raise UserError(f"{path}, row {number}: it ends too early; mend or delete it")
                    if any(cells.values()):
                        yield number, [without_apostrophe(cells.get(title, "")) for title in TITLES]
                return
    raise UserError(f"--apply {path} lacks the columns {', '.join(TITLES)}: {way_out}")
