"""From a text file to rows of cells: its separator, its header, and what stands above that."""

import csv
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from ...images import EXTENSIONS, is_image_name
from ...messages import DataError, progress
from ..description import Description
from ..file_names import PARTS
from ..text_files import TextFile
from .titles import is_known_title, plain_title

Split = Callable[[str], list[str]]
MOST_LINES_ABOVE = 10
_EXTENSION = "|".join(map(re.escape, EXTENSIONS))
_NAMES_AN_IMAGE = re.compile(rf"\S(?:{_EXTENSION})(?![\w.])", re.IGNORECASE)
_PATH_FIRST = re.compile(rf'\s*"?(.*?(?:{_EXTENSION}))"?\s+(.+)', re.IGNORECASE)


class Table:
    """Its layout is settled from a sample: the first lines, and runs of lines from all over the file."""

    def __init__(self, description: Description) -> None:
        self.description, self.path = description, description.path
        self._text = TextFile(self.path)
        lines = self._sample_lines()
        self.lines = [(number, line) for number, line in lines if not _is_comment(line)]
        with_images = [line for _, line in self.lines if _NAMES_AN_IMAGE.search(line)]
        self.has_extensions = bool(with_images) and len(self.lines) - len(with_images) <= max(10, len(with_images))
        if not self.lines:
            raise DataError(f"{self.path} lists no images: each line needs an image's path and a label")

        rows = with_images if self.has_extensions else [line for _, line in self.lines]
        above = list(takewhile(lambda line: not _NAMES_AN_IMAGE.search(line), (line for _, line in lines)))
        self._split, split_titles = self._find_separator(rows, above[-1] if above else "")
        self.width = _commonest([len(self._split(line)) for line in rows])
        self._first = self._first_row()
        self.titles, self._header = list[str](), ""
        self.announced: int | None = None  # by a count above the table
        self.notes: list[str] = []  # for the user, from all that reads this table
        self._read_above([line for number, line in lines if number < self._first], split_titles)
        body = [self._split(line) for number, line in self.lines if number >= self._first and line != self._header]
        self.sample = [row for row in body if len(row) == self.width]

    def column(self, index: int) -> list[str]:
        """Its cells in the sample."""
        return [row[index] for row in self.sample]

    def used_columns(self) -> list[int]:
        """Without those that a separator at the end of each line makes."""
        return [i for i in range(self.width) if any(self.column(i)) or (self.titles and self.titles[i])]

    def name(self, index: int) -> str:
        return f"column {self.titles[index]!r}" if self.titles and self.titles[index] else f"column {index + 1}"

    def key(self, index: int) -> str | int:
        """By which a description names that column."""
        title = self.titles[index] if self.titles else ""
        return title if title and self.titles.count(title) == 1 else index + 1

    def find(self, key: str | int) -> int:
        """The column that a description names."""
        for titles, wanted in ((self.titles, key), (list(map(plain_title, self.titles)), plain_title(str(key)))):
            if isinstance(key, str) and titles.count(str(wanted)) == 1:
                return titles.index(str(wanted))
        number = str(key).removeprefix("c")
        if number.isdecimal() and 1 <= int(number) <= self.width:
            return int(number) - 1
        titles_hint = f"a title of {', '.join(self.titles)}, or " if self.titles else ""
        cause = f"{self.path} has no column {key!r}, or several"
        raise DataError(f"{self.description.file}: {cause}; give {titles_hint}a number from 1 to {self.width}")

    def chunks(self) -> Iterator[tuple[Sequence[int], list[Sequence[str]]]]:
        """All the rows, some at a time: their line numbers, and their cells by column."""
        count, split, width = 0, self._split, self.width
        with progress(desc=f"reading {self.path}", total=self._text.line_count, unit=" lines") as bar:
            for block in self._text.blocks(512):
                block = [
                    (number, line)
                    for number, line in block
                    if number >= self._first and line != self._header and not (line[0] == "#" and _is_comment(line))
                ]
                rows = [split(line) for _, line in block]
                if set(map(len, rows)) - {width}:
                    rows = [self._fitted(row, *line) for row, line in zip(rows, block, strict=True)]
                if rows:
                    yield [number for number, _ in block], list(zip(*rows, strict=True))
                count += len(rows)
                bar.update(len(rows))
        if self.announced not in (None, count):
            self.notes.append(f"{self.path} has {count:,} rows, but announces {self.announced:,}: is it cut off?")
            self.announced = None

    def _fitted(self, row: list[str], number: int, line: str) -> list[str]:
        if len(row) > self.width and not any(row[self.width :]):
            return row[: self.width]
        if len(row) != self.width:
            cause = f"it has {len(row)} columns, and the others have {self.width}"
            raise DataError(f"{self.path}, line {number}: {line[:80]!r}: {cause}; mend or delete that line")
        return row

    def _sample_lines(self) -> list[tuple[int, str]]:
        blocks = self._text.blocks(1000)
        lines = next((block for block in blocks if block), [])
        last, gap = lines[-1][0] if lines else 0, max(0, self._text.line_count // 100 - 50)
        return lines + [line for block in self._text.blocks(50, gap) for line in block if line[0] > last]

    def _find_separator(self, rows: list[str], header: str) -> tuple[Split, Split]:
        """How to split a row, and how to split the header."""
        for separator in "\t,;|":
            split = _splitting_at(separator)
            cells = [split(line) for line in rows]
            fits = [len(row) > 1 and (not self.has_extensions or any(map(is_image_name, row))) for row in cells]
            if 2 * sum(fits) <= len(rows):
                continue
            if separator == "\t" and self.has_extensions:  # tabs and spaces may be mixed, or align the columns
                words = [line.split() for line in rows]
                is_ragged = len(set(map(len, cells))) > 1 and len(set(map(len, words))) == 1
                if is_ragged or all(any(re.fullmatch(r"[-\d.]+( +[-\d.]+)+", cell) for cell in row) for row in cells):
                    break
            return split, split
        folder = self.description.folder / (self.description.images or self.path.parent.absolute())
        return _splitting_at_spaces(rows, header, folder), _words

    def _first_row(self) -> int:
        """Its line's number. Without extensions, a header is known by its titles, or by words above numbers."""
        last = self._split(self.lines[-1][1])
        given = [self.description.label, self.description.camera, *self.description.where]
        named = {plain_title(key) for key in given if isinstance(key, str)}
        first = None
        for number, line in self.lines[: MOST_LINES_ABOVE + 1]:
            row = self._split(line)
            if self.has_extensions:
                if any(map(is_image_name, row)) and (len(row) == self.width or line.count(" ") < 3):
                    return number
            elif len(row) == self.width:
                is_above_numbers = any(is_number(b) and not is_number(a) for a, b in zip(row, last, strict=False))
                if any(is_known_title(cell) or plain_title(cell) in named for cell in row if cell not in last):
                    first = None
                elif first is None and not (is_above_numbers and not any(map(is_number, row))):
                    first = number
        if first is None:
            raise DataError(f"{self.path} lists no images at its top: each line needs an image's path and a label")
        return first

    def _read_above(self, lines: list[str], split_titles: Split) -> None:
        # The header is the last line with titles that we know, or else the last that could be one.
        for line in sorted(lines[::-1], key=lambda line: not any(map(is_known_title, split_titles(line)))):
            titles = split_titles(line.lstrip("# "))
            while len(titles) > self.width and not titles[-1]:
                titles.pop()
            is_header = len(titles) == self.width and titles.count("") <= self.width // 2
            if is_header and not any(map(is_number, titles)) and not self.titles:
                if any(map(is_known_title, titles)) or not line.startswith("#"):
                    self.titles, self._header = titles, line
            elif (count := line.strip(",;|\t ")).isdecimal() and len(count) < 12:
                self.announced = int(count)
            elif not _is_comment(line):
                self.notes.append(f"{self.path}: passed over the line {line[:60]!r}, above the table")


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?", text) is not None


def _is_comment(line: str) -> bool:
    return line.startswith(("# ", "sep=")) or (line.startswith("#") and not _NAMES_AN_IMAGE.search(line))


def _commonest(numbers: list[int]) -> int:
    return Counter(numbers).most_common(1)[0][0]


def _splitting_at(separator: str) -> Split:
    def split(line: str) -> list[str]:
        if '"' not in line:
            return [cell.strip() for cell in line.split(separator)]
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        except csv.Error:
            return [line]

    return split


def _words(line: str) -> list[str]:
    return [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line)] if '"' in line else line.split()


def _splitting_at_spaces(rows: list[str], header: str, folder: Path) -> Split:
    """A path may hold spaces, and so may a person's name. So the columns are counted from both ends of the line."""
    words = [_words(line) for line in rows]
    places = [[i for i, word in enumerate(row) if is_image_name(word)] for row in words]
    if _commonest(list(map(len, places))) != 1 or all('"' in line for line in rows):
        return _words
    parts = [(row[: at[0]], row[at[0] + 1 :]) for row, at in zip(words, places, strict=True) if len(at) == 1]
    after, most_before = _commonest([len(rest) for _, rest in parts]), min(len(start) for start, _ in parts)
    titles = _words(header.lstrip("# "))
    is_titled = len(titles) == most_before + 1 + after and any(map(is_known_title, titles))
    if after and not is_titled and _is_one_name([rest for _, rest in parts]):
        return lambda line: [match[1], match[2].strip('"')] if (match := _PATH_FIRST.fullmatch(line)) else [line]

    def splitting(before: int) -> Split:
        def split(line: str) -> list[str]:
            if '"' in line and len(cells := _words(line)) == before + 1 + after:
                return cells
            if not before:
                return line.lstrip().rsplit(None, after)
            *start, rest = line.split(None, before)
            return start + rest.rsplit(None, after)

        return split

    least = min(most_before, 0 if after else 1)
    for before in [] if is_titled else range(least, most_before + 1):
        if any(os.path.exists(folder / splitting(before)(line)[: before + 1][-1]) for line in rows[:20]):
            return splitting(before)
    numbers = min(len(list(takewhile(is_number, start))) for start, _ in parts)
    return splitting(most_before if is_titled else max(least, numbers))


def _is_one_name(rests: list[list[str]]) -> bool:
    """Whether the words after the paths are labels such as "Ada King" or "person 7", and not several columns."""
    if max(map(len, rests)) < 2 or all(is_number(word) for rest in rests for word in rest):
        return False
    if len(set(map(len, rests))) > 1:
        return True
    if len({rest[0] for rest in rests}) == 1 and not is_number(rests[0][0]) and len(rests[0]) == 2:
        return not all(rest[1].lower() in PARTS for rest in rests)
    return not all(re.search(r"\d", "".join(rest)) or rest[-1].lower() in PARTS for rest in rests)
