"""CSV files that every spreadsheet opens as they were meant."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from tools.outputs import output_file
from utils.messages import progress

Row = Sequence[str | int | float]


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    """The first row has the titles. Below it all text is quoted, because some spreadsheets split at semicolons too."""
    with output_file(path) as file:
        text, rows = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline=""), iter(rows)
        csv.writer(text, lineterminator="\n").writerow(next(rows))
        table = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        table.writerows(progress(rows, desc=f"writing {path.name}", unit=" rows"))
        text.detach()


def as_text(cell: str | int | float) -> str | int | float:
    """A spreadsheet would run such a name as a formula, quoted or not."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
