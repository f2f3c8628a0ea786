"""Text as editors, shells and spreadsheets save it, read without holding it in memory."""

import codecs
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from utils.errors import UserError
from utils.messages import note

_BLOCK = 2**20  # characters; no line is longer
_MOST_LINES_IN_A_CELL = 50


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with open(path, "rb") as file:
                is_utf_16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            self._decoding = {"encoding": "utf-16" if is_utf_16 else "utf-8-sig"}
            self.line_count = self._count_lines()
        except OSError as error:
            raise UserError(f"{path} can't be read ({error.strerror}): check the path") from None
        except UnicodeError:
            self._decoding = {"encoding": "cp1252", "errors": "surrogateescape"}
            self.line_count = self._count_lines()
            note(f"{path} is not UTF-8, so it is read as Windows-1252, which Excel writes")

    def blocks(self, size: int, gap: int = 0) -> Iterator[list[tuple[int, str]]]:
        """The lines that are not blank, with their numbers, `size` at a time. `gap` lines are left out between."""
        with open(self.path, **self._decoding) as file:  # type: ignore[call-overload]
            first = 1
            while lines := list(islice(file, size)):
                if '"' in "".join(lines):
                    _join_quoted_breaks(lines, file)
                # A spreadsheet's blank row is its separators.
                yield [(n, line.rstrip("\n ")) for n, line in enumerate(lines, first) if line.strip(',;|" \t\n\xa0')]
                next(islice(file, gap, gap), None)
                first += len(lines) + gap

    def _count_lines(self) -> int:
        count = 1
        with open(self.path, **self._decoding) as file:  # type: ignore[call-overload]
            while block := file.read(_BLOCK):
                if "\0" in block or (len(block) == _BLOCK and "\n" not in block):
                    raise UserError(f"{self.path} is not a text file of lines: if it should be, save it as UTF-8")
                count += block.count("\n")
        return count


def _join_quoted_breaks(lines: list[str], rest: Iterator[str]) -> None:
    """A quoted cell may hold line breaks. Its further lines become blank, so that all keep their numbers."""
    for start, line in enumerate(lines):
        if line.count('"') % 2 and re.search(r'(^|[,;|\t])"(""|[^"])*$', line):
            lines += islice(rest, max(0, start + _MOST_LINES_IN_A_CELL - len(lines)))
            following = range(start + 1, min(len(lines), start + _MOST_LINES_IN_A_CELL))
            if stop := next((i + 1 for i in following if lines[i].count('"') % 2), None):
                lines[start:stop] = ["".join(lines[start:stop]).replace("\n", " "), *[""] * (stop - start - 1)]


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    return (line for block in TextFile(path).blocks(1024) for line in block)
