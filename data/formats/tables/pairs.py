"""Lists of pairs: LFW's `name i other j`, two paths and a flag, and CPLFW's two lines a pair."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from utils.errors import UserError

from ...images import ImageFiles, is_image_name
from ...sets import Names, Pairs
from ..text_files import numbered_lines
from .locate import Completer, folders_holding, image_folder
from .rows import ImagePaths, chosen_rows
from .table import MOST_LINES_ABOVE, Table
from .titles import role_of

_SAME = ("1", "1.0", "true", "yes", "same", "match", "genuine", "positive")
_DIFFERENT = ("0", "0.0", "-1", "false", "no", "different", "diff", "mismatch", "impostor", "imposter", "negative")
_YES_OR_NO = (*_SAME[:4], *_DIFFERENT[:5])  # whose meaning a title such as is_different turns around
_CALLED_PAIRS = re.compile(r"(?<![A-Za-z])pairs?(list)?(?![a-z])|Pairs?(?![a-z])|(?<![A-Z])PAIR")


def read_lfw_pairs(table: Table) -> Pairs | None:
    """`name i j` is one person twice, and `name i other j` is two people. None if the table is not of that form."""
    description, sample = table.description, [_lfw_pair(line) for _, line in table.lines]
    found = [pair for pair in sample if pair]
    if description.label or description.template or table.has_extensions or 2 * len(found) < len(sample):
        return None
    names = [name for pair in found for name in pair[:2]]
    if len({pair[2] for pair in found}) == 1 and not folders_holding(names, description):
        return None  # it may as well be an image without its extension, and two numbers
    description.allow_only("a list of pairs", "images")

    pairs, announced = list[tuple[str, str, bool]](), None
    for position, (number, line) in enumerate(numbered_lines(table.path)):
        if pair := _lfw_pair(line):
            pairs.append(pair)
        elif (pairs and not line.startswith("#")) or (not pairs and position >= MOST_LINES_ABOVE):
            raise UserError(f"{table.path}, line {number}: {line[:80]!r}: expected 'name i j' or 'name i other j'")
        elif len(line) < 20 and all(map(str.isdecimal, _fields(line))):  # folds, and pairs of each kind in one
            announced = 2 * math.prod(map(int, _fields(line)))
    table.notes = []
    if announced not in (None, len(pairs), 2 * len(pairs)):
        table.notes.append(f"{table.path} has {len(pairs):,} pairs, but announces {announced:,}: is it cut off?")
    root = image_folder(names, description, table.notes, first_wins=True)
    return _pairs(table, root, [name for pair in pairs for name in pair[:2]], [pair[2] for pair in pairs])


def read_pairs(table: Table, images: list[int]) -> Pairs | None:
    """None if the table is a list of labelled images."""
    description = table.description
    if len(images) < 2:
        return _pairs_on_two_lines(table, images[0]) if images and table.width <= 2 and not description.label else None
    others = [i for i in table.used_columns() if i not in images]
    if not others:
        raise UserError(f"{table.path} has two images on each line: add a third column, 1 if they show one identity")
    flags = [i for i in others if np.mean([cell.lower() in _SAME + _DIFFERENT for cell in table.column(i)]) > 0.7]
    roles = {i: role_of(table.titles[i]) for i in others if table.titles}
    flags = [i for i in others if roles.get(i) == "flag"] or [i for i in flags if roles.get(i) == "label"] or flags
    if not flags and not description.label:
        return None  # two views of an image, and a label
    flags = [table.find(description.label)] if description.label else flags
    if len(flags := [i for i in flags if len(set(table.column(i))) > 1] or flags) > 1:
        hint = f"the column that is 1 for one identity; or {', '.join(repr(table.key(i)) for i in flags[1:])}"
        raise description.incomplete(
            "several columns could say which pairs match", {"label": (table.key(flags[0]), hint)}
        )
    description.allow_only("a list of pairs", *("label", "where"), *["images"] * (not description.template))

    if is_turned := table.titles and re.search(
        "diff|mismatch|impost|no[nt].?(match|same)", table.titles[flags[0]].lower()
    ):
        table.notes.append(f"{table.path}: 1 in {table.name(flags[0])} is read as two different identities")
    image_paths, names, same = ImagePaths(table, images[:2]), list[str](), list[bool]()
    for chunk in chosen_rows(table, {}):
        names += [name for pair in zip(*(image_paths(chunk, i) for i in images[:2]), strict=True) for name in pair]
        for number, flag in zip(chunk[0], chunk[1][flags[0]], strict=True):
            if flag.lower() not in _SAME + _DIFFERENT:
                raise UserError(f"{table.path}, line {number}: {flag[:80]!r} is neither 1 for a match nor 0: mend it")
            same.append((flag.lower() in _SAME) != bool(is_turned and flag.lower() in _YES_OR_NO))
    return _pairs(table, image_paths.root, names, same)


def _pairs_on_two_lines(table: Table, image: int) -> Pairs | None:
    """Both lines end in 0 for two people, and otherwise in 1 or in the number of their fold.

    A sorted list of a few classes can look the same, so the file's name or the images' names must say that it is pairs.
    """
    folds, is_called_pairs = {str(number) for number in range(11)}, _CALLED_PAIRS.search(table.path.stem)
    if not (is_called_pairs if table.width == 1 else {"0"} < set(table.column(1 - image)) <= folds):
        return None
    rows = [row for _, cells in table.chunks() for row in zip(cells[image], cells[-1 - image], strict=True)]
    people = [re.sub(r"\d+(\.\w+)?$|\.\w+$", "", name) for name, _ in rows]
    if table.width == 1:  # as SLLFW's, where only the names say who is who
        rows = [(name, str(int(len(set(people[i - i % 2 : i - i % 2 + 2])) == 1))) for i, (name, _) in enumerate(rows)]
    same = np.array([flag != "0" for _, flag in rows[::2]])[: len(rows) // 2]
    is_alike = np.array([one == other for one, other in zip(people[::2], people[1::2], strict=False)])
    if not is_called_pairs and not (
        same.any() and is_alike[same].mean() > 0.8 and (~is_alike[~same]).sum() > 0.8 * (~same).sum()
    ):
        return None
    odd = [i for i in range(0, len(rows), 2) if i + 1 == len(rows) or rows[i][1] != rows[i + 1][1]]
    if odd and is_called_pairs:
        cause = f"two lines make a pair, but the line after {rows[odd[0]][0]} is missing or has another flag"
        raise UserError(f"{table.path}: {cause}; mend it, or for a list of classes take 'pair' out of the file's name")
    if odd:
        return None
    table.description.allow_only("a list of pairs", "images")
    table.notes.append(f"{table.path} is read as {len(same):,} pairs, of two lines each")
    image_paths = ImagePaths(table, [image])
    names = [name for chunk in table.chunks() for name in image_paths(chunk, image)]
    return _pairs(table, image_paths.root, names, same.tolist())


def _pairs(table: Table, root: Path, names: Sequence[str], same: Sequence[bool]) -> Pairs:
    """`names` has two for each pair."""
    distinct, complete = sorted(set(names)), Completer(root)
    paths = [complete(name) for name in distinct]
    if None in paths:
        name = distinct[paths.index(None)]
        name += "" if is_image_name(name) else Path(next(filter(None, paths), ".jpg")).suffix
        raise UserError(f"{table.path} names {root / name}, which is missing: restore it")
    if all(same) or not any(same):
        table.notes.append(
            f"{table.path}: all its pairs are read as {'one identity' if same[0] else 'two'}: is that right?"
        )
    numbers = {name: number for number, name in enumerate(distinct)}
    pairs = np.array([numbers[name] for name in names]).reshape(-1, 2)
    return Pairs(ImageFiles(str(root), Names.pack(filter(None, paths))), pairs, np.array(same))


def _fields(line: str) -> list[str]:
    return re.findall(r'[^\s,;|"]+', line)


def _lfw_pair(line: str) -> tuple[str, str, bool] | None:
    """The two images' paths without extension, and whether they show one person."""
    fields = _fields(line)
    if len(fields) == 3:
        fields.insert(2, fields[0])
    if len(fields) != 4 or not all(re.fullmatch(r"\d{1,9}(\.0)?", number) for number in fields[1::2]):
        return None
    name, i, other, j = fields
    return f"{name}/{name}_{int(float(i)):04}", f"{other}/{other}_{int(float(j)):04}", name == other
