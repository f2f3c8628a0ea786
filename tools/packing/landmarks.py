"""A file of five landmarks for each image. Names are kept as hashes, so that a line costs 60 bytes."""

import os
import re
from array import array
from hashlib import blake2b
from pathlib import Path

import numpy as np

from data.alignment import misfit
from data.formats.text_files import numbered_lines
from data.images import is_image_name
from utils.errors import UserError
from utils.messages import note, progress

_GAP = r'[\s,;|"]'
_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan)"
_ROWS = [  # spaces come last, because a name may hold them
    re.compile(rf'[\s"]*({name})((?:{gap}{_NUMBER}){{10,11}}){_GAP}*', re.IGNORECASE)
    for name, gap in ((r'[^,;|\t"]+?', rf'[ "]*[,;|\t]{_GAP}*+'), (r'(?<=")[^"]+', f"{_GAP}+"), (".+?", f"{_GAP}+"))
]
_EXPECTED = "expected an image's name, x1 y1 ... x5 y5, and at most a score"
_MOST_LINES_ABOVE = 3
_OTHER_ORDERS = {  # of a line's numbers
    "all five x before the y": [0, 5, 1, 6, 2, 7, 3, 8, 4, 9],
    "each y before its x": [1, 0, 3, 2, 5, 4, 7, 6, 9, 8],
    "the eye on the image's right first": [2, 3, 0, 1, 4, 5, 8, 9, 6, 7],
    "another number before the landmarks": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10],
}


class Landmarks:
    def __init__(self, path: Path) -> None:
        self.path, self.example = path, ""
        hashes, points, lines, first_rows = array("q"), array("f"), array("i"), list[list[float]]()
        for number, line in progress(numbered_lines(path), desc=f"reading {path}", unit=" lines"):
            if row := _parse(line):
                self.example = self.example or row[0]
                hashes.append(_hash(_plain(row[0])))
                points.extend(row[1][:10])
                lines.append(number)
                if len(first_rows) < 200:
                    first_rows.append(row[1])
            elif not _says_nothing(line, may_be_header=not lines and number <= _MOST_LINES_ABOVE):
                raise UserError(f"{path}, line {number}: {_EXPECTED}; correct that line")
        if not lines:
            raise UserError(f"{path} lists no landmarks: {_EXPECTED} on each line")
        self._require_a_face_s_order(first_rows)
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
        """A bare 0001.jpg would give one face's landmarks to an image in every folder."""
        earlier = self._users[rows]
        self._users[rows] = checksums
        clashes = rows[((earlier != 0) & (earlier != checksums)) | (self._users[rows] != checksums)]
        if len(clashes):
            line = self._lines[clashes[0]]
            raise UserError(f"{self.path}, line {line}: its name fits several images; give the names their folders")

    def note_unused_rows(self) -> None:
        if len(unused := self._lines[self._users == 0]):
            note(f"{self.path}: {len(unused):,} lines, such as line {unused[0]}, name no image that was packed")

    def _require_a_face_s_order(self, rows: list[list[float]]) -> None:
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


def _parse(line: str) -> tuple[str, list[float]] | None:
    if line.count(";") >= 10 or line.count("\t") >= 10:
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)  # decimal commas
    match = None if line.startswith("#") else next(filter(None, (row.fullmatch(line) for row in _ROWS)), None)
    if not match or (not is_image_name(match[1]) and any(map(is_image_name, re.split(_GAP, match[1])))):
        return None
    return match[1], [float(cell) for cell in re.split(f"{_GAP}+", match[2])[1:]]


def _says_nothing(line: str, may_be_header: bool) -> bool:
    """A comment, a count, titles, or a name alone: that image is reported as one without landmarks."""
    cells = re.split(f"{_GAP}+", line.strip(' \t,;|"'))
    is_header = may_be_header and not any(map(is_image_name, cells))
    return line.startswith("#") or is_image_name(cells[-1]) or is_header


def _plain(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _hash(name: str) -> int:
    return int.from_bytes(blake2b(os.fsencode(name), digest_size=8).digest(), signed=True)
