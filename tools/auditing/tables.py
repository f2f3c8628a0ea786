"""images.csv, classes.csv and not_audited.csv, which people open in spreadsheets."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from data import progress
from utils.files import output_file

from .findings import Findings

IMAGES, CLASSES, NOT_AUDITED = "images.csv", "classes.csv", "not_audited.csv"
Row = Sequence[str | int | float]


def write_tables(findings: Findings, out: Path) -> None:
    for name, rows in ((IMAGES, _images), (CLASSES, _classes), (NOT_AUDITED, _not_audited)):
        write_csv(out / name, ([_as_text(cell) for cell in row] for row in rows(findings)))


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    """All text is quoted, because some spreadsheets split at semicolons too."""
    with output_file(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        table, rows = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC), iter(rows)
        text.write(",".join(map(str, next(rows))) + "\n")
        table.writerows(progress(rows, desc=f"writing {path.name}", unit=" rows"))
        text.detach()


def _as_text(cell: str | int | float) -> str | int | float:
    """A spreadsheet would run such a name as a formula, quoted or not."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _images(found: Findings) -> Iterator[Row]:
    yield "path", "label", "cosine", "nearest_class", "nearest_cosine"
    scores = found.scores
    for row in scores.worst_first():
        own = found.names[found.features.labels[row]], round(float(scores.cosine[row]), 4)
        nearest = found.names[scores.nearest[row]], round(float(scores.nearest_cosine[row]), 4)
        yield found.image_name(row), *own, *nearest


def _classes(found: Findings) -> Iterator[Row]:
    yield "finding", "class", "other_class", "cosine", "images", "other_images", "example", "other_example"
    for pair in found.pairs:
        groups = found.members(pair.label), found.members(pair.other)
        names = found.names[pair.label], found.names[pair.other]
        examples = (found.image_name(found.best_first(rows)[0]) for rows in groups)
        yield "one identity", *names, round(pair.cosine, 4), *map(len, groups), *examples
    for mixed in found.mixed:
        groups = mixed.larger, mixed.smaller
        examples = (found.image_name(found.best_first(rows)[0]) for rows in groups)
        yield "several identities", found.names[mixed.label], "", round(mixed.cosine, 4), *map(len, groups), *examples


def _not_audited(found: Findings) -> Iterator[Row]:
    def row(index: int, reason: str) -> Row:
        return found.data.images.name(index), str(found.data.class_names[found.data.labels[index]]), reason

    yield "path", "label", "reason"
    yield from (row(index, complaint) for index, complaint in found.features.damaged.items())
    yield from (row(int(index), "the run does not know its class") for index in found.unknown)
