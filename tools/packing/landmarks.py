"""A file of five landmarks for each image. Names are kept as hashes, so that a line costs 60 bytes."""

import math
import os
import re
from array import array
from hashlib import blake2b
from itertools import compress
from pathlib import Path

import numpy as np

from data.alignment import misfit
from data.formats.description import describe
from data.formats.tables.cells import JUNK, is_number, to_number
from data.formats.tables.table import Table
from data.formats.tables.titles import IMAGES, is_listed, plain_title
from data.images import is_image_name
from utils.errors import UserError
from utils.messages import note

_EXPECTED = "expected an image's name, x1 y1 ... x5 y5, and at most a score; or titles that name those columns"
_POINTS = (
    "left_?eye|eye_?left",
    "right_?eye|eye_?right",
    "nose",
    "left_?mouth|mouth_?left",
    "right_?mouth|mouth_?right",
)
_TITLES = [  # ways to name the ten columns
    [f"({point})_?{axis}|{axis}_?({point})" for point in points for axis in "xy"]
    for points in (_POINTS, "12345", "01234")
]
_OTHER_ORDERS = {  # of a line's numbers
    "all five x before the y": [0, 5, 1, 6, 2, 7, 3, 8, 4, 9],
    "each y before its x": [1, 0, 3, 2, 5, 4, 7, 6, 9, 8],
    "the eye on the image's right first": [2, 3, 0, 1, 4, 5, 8, 9, 6, 7],
    "another number before the landmarks": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10],
}


class Landmarks:
    def __init__(self, path: Path) -> None:
        self.path = path
        table = Table(describe(path), _is_title, are_paths=lambda starts: not is_number(starts[0].split()[0]))
        name, numbers = _columns(table)
        self.example = table.top[0][name]
        self._require_point_order([[to_number(row[i], table.separator) for i in numbers] for row in table.top[:200]])
        hashes, points, lines = array("q"), array("f"), array("i")
        for line_numbers, cells in table.chunks(may_end_early=True):
            for line, image, *point in zip(line_numbers, cells[name], *(cells[i] for i in numbers[:10]), strict=True):
                found = [to_number(cell, table.separator) for cell in point]
                if not JUNK.issuperset(compress(point, map(math.isnan, found))):  # NaN or NA marks a failed detection
                    raise UserError(f"{path}, line {line}: {_EXPECTED}; correct that line")
                hashes.append(_hash(_plain(image)))
                points.extend(found)
                lines.append(line)
        for message in table.notes:
            note(message)
        self.points = np.frombuffer(points, np.float32).reshape(-1, 5, 2)
        self._lines = np.frombuffer(lines, np.int32)
        self._rows = np.argsort(hashes, kind="stable").astype(np.int32)
        self._hashes = np.frombuffer(hashes, np.int64)[self._rows]
        self._users = np.zeros(len(lines), np.uint32)  # a checksum of the image that took each row
        for index in np.flatnonzero(self._hashes[1:] == self._hashes[:-1]):
            rows = self._rows[index : index + 2]
            if not np.array_equal(self.points[rows[0]], self.points[rows[1]], equal_nan=True):
                first, second = self._lines[rows]
                raise UserError(f"{path}, lines {first} and {second}: two faces for one image; keep one of the lines")

    def row_of(self, image: str) -> int | None:
        """The row that names the longest end of the image's path, with its extension or without."""
        parts = _plain(image).split("/")
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            for key in map(_hash, (tail, os.path.splitext(tail)[0])):
                index = np.searchsorted(self._hashes, key)
                if index < len(self._hashes) and self._hashes[index] == key:
                    return int(self._rows[index])
        return None

    def require_one_image_a_row(self, rows: np.ndarray, checksums: np.ndarray) -> None:
        """Refuses a line that several images match, as a bare 0001.jpg would in every folder."""
        earlier = self._users[rows]
        self._users[rows] = checksums
        clashes = rows[((earlier != 0) & (earlier != checksums)) | (self._users[rows] != checksums)]
        if len(clashes):
            line = self._lines[clashes[0]]
            raise UserError(f"{self.path}, line {line}: its name fits several images; give the names their folders")

    def note_unused_rows(self) -> None:
        if len(unused := self._lines[self._users == 0]):
            note(f"{self.path}: {len(unused):,} lines, such as line {unused[0]}, name no image that was packed")

    def _require_point_order(self, rows: list[list[float]]) -> None:
        table = np.array([[*row, np.nan][:11] for row in rows])
        table = table[np.ptp(table[:, :10], axis=1) > 0]  # detectors mark a failure with NaN, or ten equal numbers
        if not len(table):
            return
        if np.abs(table[:, :10]).max() <= 2:
            raise UserError(f"{self.path} seems to hold shares of the width and the height: convert them to pixels")
        error = np.median([misfit(row[:10]) for row in table])
        errors = {name: np.median([misfit(row[order]) for row in table]) for name, order in _OTHER_ORDERS.items()}
        if better := [name for name in errors if errors[name] < error / 2 and error > 8]:
            raise UserError(f"{self.path} seems to have {min(better, key=errors.__getitem__)}: {_EXPECTED}")
        if error > 15:
            note(f"{self.path}: its points fit a face badly; they must be the eyes, the nose and the mouth's corners")


def _is_title(cell: str) -> bool:
    return is_listed(cell) or any(re.fullmatch(title, plain_title(cell)) for titles in _TITLES for title in titles)


def _columns(table: Table) -> tuple[int, list[int]]:
    """The column of names, and the columns of points: by their titles, or else those of numbers in their order."""
    columns = range(table.width)
    name = min(columns, key=lambda i: (not is_image_name(table.top[0][i]), table.titles[i] not in IMAGES))
    has_more_points = any(re.fullmatch("x_?6", title) for title in table.titles)
    for titles in _TITLES[:1] if has_more_points else _TITLES:
        found = [[i for i in columns if re.fullmatch(title, table.titles[i])] for title in titles]
        if all(len(each) == 1 for each in found):
            return name, [each[0] for each in found]
    unlisted = [i for i in columns if i != name and not is_listed(table.titles[i])]
    numbers = [i for i in unlisted if any(map(is_number, table.column(i)))]
    if len(numbers) not in (10, 11):
        raise UserError(f"{table.path} has {len(numbers)} columns of numbers: {_EXPECTED}")
    return name, numbers


def _plain(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _hash(name: str) -> int:
    return int.from_bytes(blake2b(os.fsencode(name), digest_size=8).digest(), signed=True)
