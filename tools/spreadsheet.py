"""CSV files that every spreadsheet opens as they were meant."""

import codecs
import csv
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from tools.outputs import Content
from utils.messages import progress

Row = Sequence[str | int | float]


def csv_of(rows: Iterable[Row]) -> Content:
    """The first row has the titles. Below it all text is quoted, because some spreadsheets split at semicolons too."""

    def write(file: BinaryIO) -> None:
        text, rest = codecs.getwriter("utf-8")(file, "backslashreplace"), iter(rows)
        csv.writer(text, lineterminator="\n").writerow(next(rest))
        table = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        table.writerows(progress(rest, desc="writing a table", unit=" rows"))

    return write


def as_text(cell: str | int | float) -> str | int | float:
    """A spreadsheet would run such a name as a formula, quoted or not."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
