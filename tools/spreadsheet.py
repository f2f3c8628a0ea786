"""CSV files that every spreadsheet opens as they were meant."""

import codecs
import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from tools.outputs import Content, write_outputs
from utils.messages import progress
from utils.outputs import Inputs

Row = Sequence[str | int | float]


def csv_of(rows: Iterable[Row]) -> Content:
    """The first row has the titles. Below it all text is quoted, because some spreadsheets split at semicolons too."""

    def write(file: BinaryIO) -> None:
        text, rest = codecs.getwriter("utf-8")(file, "backslashreplace"), iter(rows)
        csv.writer(text, lineterminator="\n").writerow(next(rest))
        table = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        table.writerows(progress(rest, desc="writing a table", unit=" rows"))

    return write


def write_results(
    folder: Path, files: Mapping[str, Content], tables: Mapping[str, Iterable[Row]], inputs: Inputs
) -> None:
    """A command's files and tables by their names, all together."""
    as_csv = {name: csv_of([as_text(cell) for cell in row] for row in rows) for name, rows in tables.items()}
    write_outputs({folder / name: content for name, content in {**files, **as_csv}.items()}, inputs)


def as_text(cell: str | int | float) -> str | int | float:
    """A spreadsheet would run such a name as a formula, quoted or not."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
