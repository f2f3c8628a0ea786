"""What a table's cells mean: classes, cameras, flags and numbers, also after a spreadsheet has rewritten them."""

import re
from unicodedata import normalize

import numpy as np

from utils.errors import UserError

from ...columns import CAMERAS, Columns, plain_camera
from ...reading import READING
from ...sets import Column, Names

JUNK = frozenset({"", "-1", "-1.0", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "None"})
JUNK |= {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!"}  # a spreadsheet's errors
# A spreadsheet would run the first kind of name, and a table passes over the second. We put an apostrophe before both.
NEEDS_APOSTROPHE = re.compile(rf"^'*(\s*[=+@-]|({'|'.join(sorted(JUNK - {''})).replace('?', '[?]')})$)")
YES, NO = ("true", "yes"), ("false", "no")
SAME = ("same", "match", "genuine", "positive")
DIFFERENT = ("different", "diff", "mismatch", "impostor", "imposter", "negative")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_WHOLE_NUMBER = re.compile(r"^(-?\d+)[.,]0*$")
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+\d\d")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def to_number(cell: str, separator: str) -> float:
    """A cell's number, or NaN. A comma is a decimal point, unless commas separate the table's cells."""
    return float(cell.replace(",", ".")) if is_number(cell) and separator not in cell else np.nan


def to_flag(cell: str, is_turned: bool = False) -> bool | None:
    """Whether a pair matches, or None if the cell is no flag. `is_turned` inverts 1 and yes, but not "same"."""
    word, number = cell.lower(), to_number(cell, ";")
    if word in YES + NO or number in (-1, 0, 1):
        return (word in YES or number == 1) != is_turned
    return word in SAME if word in SAME + DIFFERENT else None


def numbers_in(cell: str) -> list[str]:
    """The parts of a list such as [1, 2, 3, 4]."""
    return re.findall(r"[^\s,;()\[\]]+", cell)


def classes_of(labels: Column, source: object, notes: list[str]) -> tuple[np.ndarray, Names]:
    respelt = _respelt(labels.distinct(), source, notes)
    names = list(dict.fromkeys(respelt.values())) if respelt else labels.distinct()
    if rounded := next(filter(_ROUNDED.fullmatch, names), None):
        notes.append(f"{source}: a spreadsheet has rounded labels such as {rounded}, which may merge identities")
    del names  # a million of them are megabytes
    if not READING.get().lenient:
        respelt |= {name: without_apostrophe(respelt.get(name, name)) for name in labels.distinct() if name[:1] == "'"}
    return labels.numbered(respelt)


def with_apostrophe(name: str) -> str:
    return f"'{name}" if NEEDS_APOSTROPHE.match(name) else name


def without_apostrophe(cell: str) -> str:
    return cell.removeprefix("'") if NEEDS_APOSTROPHE.match(cell) else cell


def cameras_of(cameras: Column) -> Columns:
    respelt = {name: None if name in JUNK else plain_camera(name) for name in cameras.distinct()}
    return cameras.titled(CAMERAS, respelt)


def column_of(title: str, cells: Column, separator: str, source: object, notes: list[str]) -> Columns:
    """A column of float32 if all its cells are numbers or missing, and otherwise one of text."""
    rows, texts = cells.numbered()
    numbers = np.array([to_number(text, separator) for text in texts], np.float32)
    others = [text for text in texts.chosen(np.isnan(numbers)) if text not in JUNK]
    if not others:
        if (np.abs(numbers) > 2**24).any():
            notes.append(
                f"{source}: float32 rounds the long numbers in {title!r}; if they are names, put a letter first"
            )
        return Columns({title: numbers[rows]})
    present = [text for text in texts if text not in JUNK]
    if 2 * sum(map(is_number, present)) > len(present):  # as text, its numbers would arrive as indices
        way_out = "write that as a plain number or leave it empty; or if the column is text, put a letter before each"
        raise UserError(f"{source}: the column {title!r} holds mostly numbers, but also {others[0][:80]!r}; {way_out}")
    if twice := _spelt_twice(present, [text.casefold() for text in present]):
        notes.append(
            f"{source}: in {title!r}, {twice} differ only in case, and stay apart; spell them alike to join them"
        )
    return cells.titled(title, {text: None if text in JUNK else normalize("NFKC", text) for text in texts})


def _respelt(names: list[str], source: object, notes: list[str]) -> dict[str, str]:
    """Maps each label to one spelling. Empty unless one is spelt twice, as 7 and 7.0 or in two Unicode forms."""
    whole = [name if name.isdecimal() else _WHOLE_NUMBER.sub(r"\1", name) for name in names]
    plain = [normalize("NFKC", name) for name in whole]
    if not (twice := _spelt_twice(names, plain)):
        return {}
    notes.append(f"{source}: some labels are spelt in two ways, such as {twice}; each such pair is one class")
    spelling = dict(sorted(zip(plain, whole, strict=True), reverse=True))  # whatever the order of the rows
    return {name: spelling[key] for name, key in zip(names, plain, strict=True)}


def _spelt_twice(names: list[str], keys: list[str]) -> str:
    if keys == names or len(set(keys)) == len(keys):
        return ""
    first: dict[str, str] = {}
    pairs = ((first.setdefault(key, name), name) for name, key in zip(names, keys, strict=True))
    return next(f"{one!r} and {other!r}" for one, other in pairs if one != other)
