"""From a text file to rows of cells: its separator, its header, and what stands above that."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from utils.errors import UserError
from utils.messages import progress

from ...images import is_image_name
from ..description import Description
from ..text_files import TextFile
from .separators import EXTENSION, Split, commonest, find_separator, is_number
from .titles import is_known_title, plain_title

MOST_LINES_ABOVE = 10
_IMAGE_NAME = re.compile(rf"\S(?:{EXTENSION})(?![\w.])", re.IGNORECASE)


class Table:
    """Its layout is settled from a sample: the first lines, and runs of lines from all over the file."""

    def __init__(self, description: Description) -> None:
        self.description, self.path = description, description.path
        self._text = TextFile(self.path)
        lines = self._sample_lines()
        self.lines = [(number, line) for number, line in lines if not _is_comment(line)]
        with_images = [line for _, line in self.lines if _names_an_image(line)]
        self.has_extensions = bool(with_images) and len(self.lines) - len(with_images) <= max(10, len(with_images))
        if not self.lines:
            raise UserError(f"{self.path} lists no images: each line needs an image's path and a label")

        rows = with_images if self.has_extensions else [line for _, line in self.lines]
        above = list(takewhile(lambda line: not _names_an_image(line), (line for _, line in lines)))
        self.notes: list[str] = []  # for the user, from all that reads this table
        header = above[-1] if above else ""
        self._split, split_titles = find_separator(rows, header, self.has_extensions, description, self.notes)
        self.width = commonest([len(self._split(line)) for line in rows])
        self._first = self._first_row()
        self.titles, self._header = list[str](), ""
        self.announced: int | None = None  # by a count above the table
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
        raise UserError(f"{self.description.file}: {cause}; give {titles_hint}a number from 1 to {self.width}")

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
            raise UserError(f"{self.path}, line {number}: {line[:80]!r}: {cause}; mend or delete that line")
        return row

    def _sample_lines(self) -> list[tuple[int, str]]:
        blocks = self._text.blocks(1000)
        lines = next((block for block in blocks if block), [])
        last, gap = lines[-1][0] if lines else 0, max(0, self._text.line_count // 100 - 50)
        return lines + [line for block in self._text.blocks(50, gap) for line in block if line[0] > last]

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
            raise UserError(f"{self.path} lists no images at its top: each line needs an image's path and a label")
        return first

    def _read_above(self, lines: list[str], split_titles: Split) -> None:
        # The header is the last line with titles that we know, or else the last that could be one.
        for line in reversed(sorted(lines, key=lambda line: any(map(is_known_title, split_titles(line))))):  # noqa: C413
            titles = split_titles(line.lstrip("# "))
            while len(titles) > self.width and not titles[-1]:
                titles.pop()
            is_header = len(titles) == self.width and titles.count("") <= self.width // 2
            if is_header and not any(map(is_number, titles)) and not self.titles:
                is_no_prose = all(re.fullmatch(r"[\w -]+", title) for title in titles)
                if not line.startswith("#") or (is_no_prose and sum(map(is_known_title, titles)) > 1):
                    self.titles, self._header = titles, line
            elif (count := line.strip(",;|\t ")).isdecimal() and len(count) < 12:
                self.announced = int(count)
            elif not _is_comment(line):
                self.notes.append(f"{self.path}: passed over the line {line[:60]!r}, above the table")


def _is_comment(line: str) -> bool:
    return line.startswith(("# ", "sep=")) or (line.startswith("#") and not _names_an_image(line))


def _names_an_image(line: str) -> bool:
    """A web address is no file."""
    return _IMAGE_NAME.search(re.sub(r"https?://[^\s,;|]*", "", line)) is not None
