"""The rows of a table that count, and their images' paths. Whatever is passed over is counted in the table's notes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path

from utils.errors import UserError

from ...images import is_image_name
from .locate import Completer, image_folder
from .table import Table
from .titles import plain_title

Chunk = tuple[Sequence[int], list[Sequence[str]]]  # line numbers, and cells by column


def chosen_rows(
    table: Table, keep: Mapping[int, set[str]], label: int | None = None, junk: frozenset[str] = frozenset()
) -> Iterator[Chunk]:
    """Those whose cells are in `keep`, and in the description's `where`, and whose label is not `junk`."""
    where = {table.find(key): {value.lower() for value in values} for key, values in table.description.where.items()}
    passed_over: dict[int, Counter[str]] = {}
    count = 0
    for numbers, cells in table.chunks():
        for column, wanted in [*where.items(), *keep.items(), *([(label, None)] if label is not None else [])]:
            values = cells[column]
            stays = [value.lower() in wanted for value in values] if wanted else [value not in junk for value in values]
            if not all(stays):
                passed_over.setdefault(column, Counter()).update(compress(values, (not each for each in stays)))
                numbers, cells = list(compress(numbers, stays)), [list(compress(each, stays)) for each in cells]
        count += len(numbers)
        if numbers:
            yield numbers, cells
    reasons = []
    for column, found in passed_over.items():
        rows = f"{found.total():,} rows" if found.total() > 1 else "1 row"
        others = ", among others" if len(found) > 5 else ""
        reasons.append(f"{rows} whose {table.name(column)} is {' or '.join(map(repr, list(found)[:5]))}{others}")
    if not count:
        raise UserError(f"{table.path}: no row is left after passing over {', and '.join(reasons)}: check the labels")
    table.notes += [f"{table.path}: passed over {reason}" for reason in reasons]


class ImagePaths:
    """Called on a chunk, it gives its images' paths from `root`, with their extensions."""

    def __init__(self, table: Table, columns: Sequence[int], root: Path | None = None) -> None:
        self._table, self._template = table, table.description.template
        by_column: list[Sequence[str]] = list(zip(*table.sample, strict=True))
        self.sample = [name for column in columns for name in self._names(by_column, column)]
        self.root = root or image_folder(self.sample, table.description, table.notes)
        self.lacks_extensions = not any(map(is_image_name, self.sample))
        self._complete = Completer(self.root)

    def __call__(self, chunk: Chunk, column: int) -> list[str]:
        names = self._names(chunk[1], column)
        paths = list(map(self._complete, names)) if self.lacks_extensions else names
        if None in paths or not all(map(is_image_name, paths)):  # type: ignore[arg-type]
            row = next(row for row, path in enumerate(paths) if not (path and is_image_name(path)))
            cause = f"has no image in {self.root}" if self.lacks_extensions else "is not the name of an image"
            raise UserError(f"{self._table.path}, line {chunk[0][row]}: {names[row][:80]!r} {cause}; mend or delete it")
        return paths  # type: ignore[return-value]

    def _names(self, cells: Sequence[Sequence[str]], column: int) -> list[str]:
        if not self._template:
            return [name.replace("\\", "/") for name in cells[column]]
        table = self._table
        keys = {f"c{i + 1}": i for i in range(table.width)}
        keys |= {key: i for i, title in enumerate(table.titles) for key in (plain_title(title), title)}
        used = {key: i for key, i in keys.items() if f"{{{key}" in self._template}
        try:
            rows = ({key: _Cell(row[i]) for key, i in used.items()} for row in zip(*cells, strict=True))
            return [self._template.format_map(row).replace("\\", "/") for row in rows]
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            known = ", ".join(f"{{{key}}}" for key in table.titles or keys)
            cause = f"the template in images fails on {table.path} ({error!r})"
            raise UserError(f"{table.description.file}: {cause}; its columns are {known}") from None


class _Cell(str):
    """So that {id:06} pads a number with zeros in front."""

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec and self.isdecimal() else super().__format__(spec)
