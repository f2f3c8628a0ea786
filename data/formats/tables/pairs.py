"""Lists of pairs: LFW's `name i other j`, CPLFW's two lines a pair, and two images with a flag."""

import math
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from utils.errors import UserError
from utils.messages import note

from ...images import ImageFiles, is_image_name
from ...reading import READING
from ...sets import Names, Pairs
from .cells import to_flag
from .columns import Purpose, find_columns, image_columns
from .locate import Completer, folders_holding, image_folder
from .rows import ImagePaths, chosen_rows
from .table import Row, Table

_CALLED_PAIRS = re.compile(r"(?<![A-Za-z])pairs?(list)?(?![a-z])|Pairs?(?![a-z])|(?<![A-Z])PAIR")
_FOLDS = {str(number) for number in range(11)}


def read_pairs(table: Table, purpose: Purpose) -> Pairs | None:
    """The table's pairs, or None if it is a list of labelled images."""
    if pairs := _read_lfw_pairs(table):
        return pairs
    images = image_columns(table)
    if len(images) > 1:
        return _read_flagged_pairs(table, images)
    if images and not table.description.label and not any(any(row[2:]) for row in table.top):
        return _read_pairs_on_two_lines(table, images[0], purpose)
    return None


def _read_lfw_pairs(table: Table) -> Pairs | None:
    """`name i j` is one person twice, and `name i other j` is two people."""
    description, top = table.description, [pair for row in table.top if (pair := _lfw_pair(row))]
    names = [name for pair in top for name in pair[:2]]
    if description.label or description.template or table.has_extensions or len(names) < len(table.top):
        return None
    is_ragged = any(len(row) != table.width for _, row in islice(table.rows(), 2 * len(table.top)))
    if not (is_ragged or folders_holding(names, description)):
        return None  # it may as well be an image without its extension, and some numbers
    description.allow_only("a list of pairs", "images")

    pairs = []
    for number, row in table.rows():
        if (pair := _lfw_pair(row)) is None:
            raise UserError(
                f"{table.path}, line {number}: {' '.join(row)[:80]!r} is not 'name i j' or 'name i other j'"
            )
        pairs.append(pair)
    announced = 2 * math.prod(table.counts_above)  # folds, and pairs of each kind in one
    if table.counts_above and announced not in (len(pairs), 2 * len(pairs)):
        table.notes.append(f"{table.path} has {len(pairs):,} pairs, but announces {announced:,}: is it cut off?")
    names = [name for pair in pairs for name in pair[:2]]
    return _pairs(table, image_folder(names, description, table.notes), names, [pair[2] for pair in pairs])


def _read_flagged_pairs(table: Table, images: list[int]) -> Pairs:
    columns = find_columns(table, images, "validation")
    table.description.allow_only("a list of pairs", "images", "label", "where")
    assert columns.label is not None
    if is_turned := re.search("diff|mismatch|impost|no[nt]_?(match|same)", table.titles[columns.label]):
        table.notes.append(f"{table.path}: 1 in {table.name(columns.label)} is read as two different identities")
    image_paths, names, same = ImagePaths(table), list[str](), list[bool]()
    for chunk in chosen_rows(table, columns.parts[0], "validation"):
        names += [name for pair in zip(*(image_paths(chunk, i) for i in images), strict=True) for name in pair]
        for number, cell in zip(chunk[0], chunk[1][columns.label], strict=True):
            if (flag := to_flag(cell, bool(is_turned))) is None:
                raise UserError(f"{table.path}, line {number}: {cell[:80]!r} is neither 1 for a match nor 0: mend it")
            same.append(flag)
    return _pairs(table, image_paths.root, names, same)


def _read_pairs_on_two_lines(table: Table, image: int, purpose: Purpose) -> Pairs | None:
    """CPLFW's form: both lines of a pair end in 0 for two people, and otherwise in 1 or in their fold's number.

    A sorted list of a few classes can look the same, so the file's name or the images' names must say that it is pairs.
    """
    is_called_pairs, has_flags = _CALLED_PAIRS.search(table.path.stem), table.width > 1 and table.top[0][1 - image]
    if not (has_flags or is_called_pairs):
        return None
    chunks, flags = [], list[str]()
    for chunk in table.chunks():
        chunks.append(chunk)
        flags += chunk[1][1 - image] if has_flags else []
        if not _FOLDS.issuperset(flags[-len(chunk[0]) :]) and not is_called_pairs:
            return None
    rows = [(number, name) for numbers, cells in chunks for number, name in zip(numbers, cells[image], strict=True)]
    people = [re.sub(r"\d+(\.\w+)?$|\.\w+$", "", name) for _, name in rows]
    by_names = [one == other for one, other in zip(people[::2], people[1::2], strict=False)]
    same = [flag != "0" for flag in flags[::2]] if has_flags else by_names
    odd = [i for i in range(0, len(rows), 2) if i + 1 == len(rows) or (flags and flags[i] != flags[i + 1])]
    odd += [i for i, flag in enumerate(flags) if flag not in _FOLDS]
    if odd and is_called_pairs:
        cause = "two lines make a pair, and both need one flag from 0 to 10"
        way_out = "mend it, or for a list of classes take 'pair' out of the file's name"
        raise UserError(f"{table.path}, line {rows[min(odd)][0]}: {cause}; {way_out}")
    is_excused = purpose == "training" and READING.get().lenient
    if not is_called_pairs and (odd or same != by_names or all(same)):
        if not odd and not is_excused and (set(flags) == {"0", "1"} or 2 * sum(same) == len(same)):
            cause = "it could be classes, or pairs of two lines each (for which its name needs the word pairs)"
            raise table.description.incomplete(cause, {"label": (table.key(1 - image), "the identity")})
        return None
    table.description.allow_only("a list of pairs", "images")
    table.notes.append(f"{table.path} is read as {len(same):,} pairs, of two lines each")
    image_paths = ImagePaths(table)
    names = [name for chunk in chunks for name in image_paths(chunk, image)]
    return _pairs(table, image_paths.root, names, same)


def _pairs(table: Table, root: Path, names: Sequence[str], same: Sequence[bool]) -> Pairs:
    """Finds the images' files, and numbers them. `names` has two for each pair."""
    distinct, complete = sorted(set(names)), Completer(root)
    paths = [complete(name) for name in distinct]
    if None in paths:
        name = distinct[paths.index(None)]
        name += "" if is_image_name(name) else Path(next(filter(None, paths), ".jpg")).suffix
        raise UserError(f"{table.path} names {root / name}, which is missing: restore it")
    if all(same) or not any(same):
        table.notes.append(f"{table.path}: {'all' if same[0] else 'none'} of its pairs match: is that right?")
    for message in dict.fromkeys(table.notes):
        note(message)
    numbers = {name: number for number, name in enumerate(distinct)}
    pairs = np.array([numbers[name] for name in names]).reshape(-1, 2)
    return Pairs(ImageFiles(str(root), Names.pack(filter(None, paths))), pairs, np.array(same))


def _lfw_pair(row: Row) -> tuple[str, str, bool] | None:
    """The two images' paths without extension, and whether they show one person."""
    fields = " ".join(row).split()
    if len(fields) == 3:
        fields.insert(2, fields[0])
    if len(fields) != 4 or not all(re.fullmatch(r"\d{1,9}(\.0)?", number) for number in fields[1::2]):
        return None
    name, i, other, j = fields
    return f"{name}/{name}_{int(float(i)):04}", f"{other}/{other}_{int(float(j)):04}", name == other
