"""From a text file to rows of cells: its separator, its titles, and what stands above them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TextIO

from utils.errors import UserError
from utils.messages import progress

from ...images import is_image_name
from ..description import OWN_TABLE, Description
from .cells import is_number
from .locate import folders_holding
from .titles import is_listed, plain_title

_TOP, _MOST_ABOVE = 1000, 30  # lines: those that show the layout, and those that may stand above the first row
_LONGEST_LINE, _CHUNK = 2**20, 256
_OTHER_FORMATS = (".xml", ".json", ".jsonl", ".yaml", ".yml", ".xls", ".xlsx", ".mat", ".npy", ".npz", ".pkl", ".h5")

Row = list[str]
Chunk = tuple[Sequence[int], list[list[str]]]  # the numbers of some lines, and their cells by column


class Table:
    """A text table, whose layout is judged from its first lines.

    `is_title` tells a header by one of its cells. `are_paths` says whether texts like "Ada King/1.jpg" are one cell.
    """

    def __init__(
        self,
        description: Description,
        is_title: Callable[[str], bool] = is_listed,
        are_paths: Callable[[list[str]], bool] | None = None,
    ) -> None:
        self.description, self.path = description, description.path
        self.notes: list[str] = []  # to print; every reader of the table adds to them
        self.separator = _separator_of(description)
        rows = [list(map(str.strip, row)) for _, row in islice(self._lines(), _TOP)]
        are_paths = are_paths or (lambda starts: bool(folders_holding(starts, description)))
        starts = [_with_one_path(row)[0] for row in rows if any(map(is_image_name, row)) and row[0] != "#"]
        self._joins_words = self.separator == " " and bool(starts) and are_paths(starts)
        rows = list(map(_with_one_path, rows)) if self._joins_words else rows

        named = [
            plain_title(key) for key in description.named_columns() if isinstance(key, str) and not key.isdecimal()
        ]
        self._read_top(rows, lambda cell: is_title(cell) or plain_title(cell) in named)

    def rows(self) -> Iterator[tuple[int, Row]]:
        """The rows below the header, each with the number of its line."""
        return islice(self._lines(), self._above, None)

    def _lines(self) -> Iterator[tuple[int, Row]]:
        """The cells of each line that is not blank, with the line's number."""
        with _opened(self.description) as file:
            lines = map(str.strip, map(str.expandtabs, file)) if self.separator == " " else file
            reader, number = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True), 0
            try:
                for row in reader:
                    number += 1
                    if number < reader.line_num:  # a cell has line breaks
                        if "".join(row).count(self.separator) >= (reader.line_num - number) * (len(row) - 1):
                            cause = f"lines {number} to {reader.line_num} look like rows, but quotes make them one"
                            raise UserError(f"{self.path}: {cause}; delete those quotes, or the line breaks")
                        number = reader.line_num
                    if (row and row[0].strip()) or "".join(row).strip():
                        yield number, row
            except csv.Error as error:
                raise UserError(f"{self.path}, after line {number}: {error}; mend the next row's quotes") from None

    def chunks(self, may_end_early: bool = False) -> Iterator[Chunk]:
        """All the rows, some at a time. With `may_end_early`, a row may have its first cell alone."""
        all_rows, count = self.rows(), 0
        with progress(desc=f"reading {self.path}", unit=" rows") as bar:
            while chunk := list(islice(all_rows, _CHUNK)):
                numbers, rows = zip(*chunk, strict=True)
                if set(map(len, rows)) != {self.width}:
                    rows = tuple(self._fitted(number, row, may_end_early) for number, row in chunk)
                yield numbers, list(map(_stripped, zip(*rows, strict=True)))
                count += len(rows)
                bar.update(len(rows))
        if len(self.counts_above) == 1 and self.counts_above != [count]:
            self.notes.append(f"{self.path} has {count:,} rows, but announces {self.counts_above[0]:,}: is it cut off?")

    def column(self, index: int) -> list[str]:
        """A column's cells in the first rows of the table."""
        return [row[index] for row in self.top]

    def key(self, index: int) -> str | int:
        """What a description calls a column: its title if that is unique, and otherwise its number from 1."""
        return self._header[index] if self.titles[index] and self.titles.count(self.titles[index]) == 1 else index + 1

    def name(self, index: int) -> str:
        return f"column {self.key(index)!r}"

    def find(self, key: str | int) -> int:
        """The column that a description names."""
        if isinstance(key, str) and self.titles.count(plain_title(key)) == 1:
            return self.titles.index(plain_title(key))
        number = str(key).removeprefix("c")
        if number.isdecimal() and 1 <= int(number) <= self.width:
            return int(number) - 1
        choices = ", ".join(repr(self.key(i)) for i in range(self.width))
        raise UserError(
            f"{self.description.file}: {self.path} has no column {key!r}, or several; choose from {choices}"
        )

    def _fitted(self, number: int, row: Row, may_end_early: bool) -> Row:
        row = _with_one_path(row) if self._joins_words and len(row) != self.width else row
        if "".join(row[self.width :]).strip() or (len(row) < self.width and not (may_end_early and len(row) == 1)):
            cause = f"it has {len(row)} columns, and the others have {self.width}"
            way_out = f"mend or delete that line, and put quotes around a cell that holds {self.separator!r}"
            raise UserError(f"{self.path}, line {number}: {self.separator.join(row)[:80]!r}: {cause}; {way_out}")
        return row[: self.width] + [""] * (self.width - len(row))

    def _read_top(self, rows: list[Row], is_title: Callable[[str], bool]) -> None:
        """Finds the first row of data, and reads the header and any counts above it.

        That row names an image. If names lack extensions, it has no title, and has numbers as the later rows do.
        """
        with_images = [row for row in rows if any(map(is_image_name, row)) and not row[0].startswith("#")]
        self.has_extensions = bool(with_images) and len(rows) - len(with_images) <= max(_MOST_ABOVE, len(with_images))
        body = with_images if self.has_extensions else rows[len(rows) // 2 :]
        self.width = Counter(map(len, body)).most_common(1)[0][0] if body else 0

        def has_title(row: Row) -> bool:
            return any(is_title(cell) and (row is rows[-1] or cell not in rows[-1]) for cell in row)

        def is_row(row: Row) -> bool:
            if self.has_extensions:
                return row is with_images[0]
            return len(row) >= min(self.width, 3) and not has_title(row) and _numerals(row) >= min(map(_numerals, body))

        self._above = next((place for place, row in enumerate(rows[:_MOST_ABOVE]) if is_row(row)), len(rows))
        self.top = [row for row in rows[self._above :] if len(row) == self.width]
        if not self.top:
            raise UserError(f"{self.path} lists no images in its first lines: name another table, or {OWN_TABLE}")
        self._header, self.counts_above = [""] * self.width, list[int]()
        for row in sorted(rows[: self._above], key=has_title)[::-1]:  # the nearest with a title comes first
            cells = list(filter(None, row))
            if has_title(row) and len(row) == self.width - 1 > 2:  # R and CelebA give the first column no title
                row = ["", *row]
            fits = len(row) >= self.width and not any(row[self.width :]) and not any(map(is_number, row))
            if fits and not any(self._header) and (has_title(row) or len(cells) > 2) and row[0] != "#":
                self._header = row[: self.width]
            elif all(cell.isdecimal() and len(cell) < 12 for cell in cells):
                self.counts_above = list(map(int, cells))
            else:
                self.notes.append(f"{self.path}: passed over {' '.join(cells)[:60]!r}, above the table")
        self.titles = list(map(plain_title, self._header))  # empty, where a column has none


@contextmanager
def _opened(description: Description) -> Iterator[TextIO]:
    path, encoding = description.path, description.encoding
    try:
        with open(path, encoding=encoding or "utf-8-sig") as file:
            yield file
    except OSError as error:
        raise UserError(f"{path} can't be read ({error.strerror}): check the path") from None
    except (UnicodeError, LookupError):
        line = "windows-1252", 'as Excel saves "CSV" in western countries; others are "utf-16", "gbk" and "shift_jis"'
        raise description.incomplete(f"it is not text in {encoding or 'UTF-8'}", {"encoding": line}) from None


def _separator_of(description: Description) -> str:
    """The first separator that divides most lines, and leaves the names of their images whole."""
    path = description.path
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"{path} is {path.suffix[1:].upper()}, which is not read: {OWN_TABLE}")
    with _opened(description) as file:
        lines = [line for _ in range(3 * _MOST_ABOVE) if (line := file.readline(_LONGEST_LINE)).strip()]
        if lines and re.match(r'\s*(<|\{|\[\s*([\[{"]|$))', lines[0]):
            raise UserError(f"{path} is XML or JSON, which is not read: {OWN_TABLE}")
        if any("\0" in line or len(line) == _LONGEST_LINE for line in lines):
            raise UnicodeError
    with_images = [line for line in lines if any(map(is_image_name, re.split(r'[\s;|,"]', line)))]
    for separator in "\t;|,":
        rows = [[cell.strip('" \n') for cell in line.split(separator)] for line in with_images or lines]
        if 2 * sum(len(row) > 1 and (not with_images or any(map(is_image_name, row))) for row in rows) > len(rows):
            return separator
    return " "


def _stripped(cells: Sequence[str]) -> list[str]:
    """The cells without white space around them. Most columns have none at all, which is quicker to check."""
    text = "".join(cells)
    return list(cells if text.split(maxsplit=1) == [text] else map(str.strip, cells))


def _with_one_path(words: Row) -> Row:
    """Joins the words up to the first image's name into one cell, for a path with spaces."""
    end = next((place + 1 for place, word in enumerate(words) if is_image_name(word)), 1)
    return [" ".join(words[:end]), *words[end:]]


def _numerals(row: Row) -> tuple[bool, bool]:
    return any(map(is_number, row)), any(map(str.isdecimal, "".join(row)))
