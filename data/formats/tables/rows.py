"""The rows of a table that count, and their images' paths and boxes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np

from utils.errors import UserError

from ...images import is_image_name
from .cells import JUNK, numbers_in, to_number
from .columns import Where
from .locate import Completer, image_folder
from .table import Chunk, Table


def chosen_rows(table: Table, where: Where, use: str, label: int | None = None) -> Iterator[Chunk]:
    """The rows that pass `where` and have a label. The label -1 counts only beside other negative ones."""
    has_negatives = label is not None and any(re.fullmatch(r"-(?!1$)\d+", cell) for cell in table.column(label))
    junk = JUNK - {"-1"} if has_negatives else JUNK
    passed_over: dict[int, Counter[str]] = defaultdict(Counter)
    count = 0
    for numbers, cells in table.chunks():
        for column, wanted in [*where.items(), *([] if label is None else [(label, None)])]:
            values = set(cells[column])
            if unwanted := values & junk if wanted is None else _others(values, wanted):
                passed_over[column].update(value for value in cells[column] if value in unwanted)
                stays = [value not in unwanted for value in cells[column]]
                numbers, cells = list(compress(numbers, stays)), [list(compress(each, stays)) for each in cells]
        count += len(numbers)
        if numbers:
            yield numbers, cells
    reasons = []
    for column, found in passed_over.items():
        rows = f"{found.total():,} rows" if found.total() > 1 else "1 row"
        others = ", among others" if len(found) > 5 else ""
        reasons.append(f"{rows} whose {table.name(column)} is {' or '.join(map(repr, list(found)[:5]))}{others}")
    if not count:
        raise UserError(
            f"{table.path}: no row is left for {use} after passing over {', and '.join(reasons)}: check that column"
        )
    table.notes += [f"{table.path}: for {use}, passed over {reason}" for reason in reasons]


def _others(cells: set[str], wanted: set[str]) -> set[str]:
    """The cells that are not wanted. In a value such as train/* or */train/*, a star stands for any text."""
    others = {cell for cell in cells if cell.lower() not in wanted}
    for pattern in (re.escape(value).replace(r"\*", ".*") for value in wanted if value.endswith("/*")):
        others = {cell for cell in others if not re.match(pattern, cell.lower().replace("\\", "/"))}
    return others


class ImagePaths:
    """Finds the files that a table names. The first chunk decides in which folder they lie."""

    def __init__(self, table: Table) -> None:
        self._table, self.root = table, Path()
        self._complete: Completer | None = None
        self.watched: dict[str, None] = {}  # paths from `root` that change if the images move or get another extension

    def __call__(self, chunk: Chunk, column: int | None) -> list[str]:
        """The chunk's paths with their extensions, from `column`, or else from the description's template."""
        table, (numbers, cells) = self._table, chunk
        names = self._filled(cells) if column is None else cells[column]
        if "\\" in "".join(names):
            names = [name.replace("\\", "/") for name in names]
        if self._complete is None:
            self.root = image_folder(names, table.description, table.notes)
            self._complete = Completer(self.root)
            self.watched |= dict.fromkeys(names[::25])
        if all(map(is_image_name, {name[-5:] for name in names})):  # no extension is longer
            return names
        paths = [name if is_image_name(name) else self._complete(name) for name in names]
        if None in paths:
            row = paths.index(None)
            cause = f"{names[row][:80]!r} names no image in {self.root}"
            raise UserError(f"{table.path}, line {numbers[row]}: {cause}; mend or delete that line")
        self.watched |= dict.fromkeys(map(os.path.dirname, names))
        return list(filter(None, paths))

    def _filled(self, cells: list[list[str]]) -> list[str]:
        description = self._table.description
        fields = {key: map(_Cell, cells[self._table.find(key)]) for key in description.template_fields()}
        try:
            rows = zip(*fields.values(), strict=True)
            return [str(description.template).format_map(dict(zip(fields, row, strict=True))) for row in rows]
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            cause = f"the template in images fails on {self._table.path} ({str(error).replace('_Cell', 'text')})"
            raise UserError(f'{description.file}: {cause}; write one such as "train/{{c1}}.jpg"') from None


class _Cell(str):
    """A cell in a template, where {id:06} pads a number with zeros in front."""

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec and self.isdecimal() else super().__format__(spec)


def boxes_of(table: Table, chunk: Chunk) -> np.ndarray:
    """int32 [n, 4] of x1, y1, x2 and y2. A row whose box is empty gets zeros, which stand for the whole photo."""
    sides = {side: chunk[1][table.find(key)] for side, key in (table.description.box or {}).items()}
    boxes = np.zeros((len(chunk[0]), 4), np.int32)
    for row, cells in enumerate(zip(*sides.values(), strict=True)):
        if JUNK.issuperset(cells):
            continue
        numbers = [to_number(cell, table.separator) for cell in (numbers_in(cells[0]) if len(cells) == 1 else cells)]
        x1, y1, x2, y2 = numbers if len(numbers) == 4 else [np.nan] * 4
        if "w" in sides or "xywh" in sides:
            x2, y2 = x1 + x2, y1 + y2
        if not (x2 - x1 > 1 and y2 - y1 > 1 and max(map(abs, numbers)) < 1e9):
            cause = f"{', '.join(cells)[:80]!r} is no box of {', '.join(sides)} in pixels, larger than one pixel"
            or_else = f", or box in {table.description.file}" if table.description.file else ""
            raise UserError(f"{table.path}, line {chunk[0][row]}: {cause}; mend it{or_else}")
        boxes[row] = np.floor(np.array([x1, y1, x2, y2]) + 0.5)
    return boxes


def landmarks_of(table: Table, chunk: Chunk, column: int, boxes: np.ndarray) -> np.ndarray:
    """float32 [n, 5, 2], and NaN for an empty cell. Where `boxes` [n, 4] has none for a face, it gets one."""
    landmarks = np.full((len(boxes), 5, 2), np.nan, np.float32)
    for row, cell in enumerate(chunk[1][column]):
        if cell in JUNK:
            continue
        points = np.array([to_number(number, ",") for number in numbers_in(cell)])
        if len(points) != 10 or not np.abs(points).max() < 1e6 or np.ptp(points[::2]) + np.ptp(points[1::2]) < 4:
            cause = f"{cell[:80]!r} is not five landmarks in pixels, as [x1, y1, ... x5, y5]"
            way_out = "mend it, or to use no landmarks, give that column another title"
            raise UserError(f"{table.path}, line {chunk[0][row]}: {cause}; {way_out}")
        landmarks[row] = points = points.reshape(5, 2)
        if not boxes[row].any():
            boxes[row] = np.tile(points.mean(axis=0), 2) + np.ptp(points, axis=0).max() * np.array([-1, -1, 1, 1])
    return landmarks
