"""What a table's cells mean: classes, cameras, flags and numbers, also after a spreadsheet has rewritten them."""

import re

import numpy as np

from ...sets import Column, Names

JUNK = frozenset({"", "-1", "-1.0", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "None"})
JUNK |= {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!"}  # a spreadsheet's errors
SAME = ("1", "1.0", "true", "yes", "same", "match", "genuine", "positive")
DIFFERENT = ("0", "0.0", "-1", "false", "no", "different", "diff", "mismatch", "impostor", "imposter", "negative")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0*")
_CAMERA = re.compile(r"^(c|cam|camera)?[_ ]?0*(\d+)([.,]0*)?$")
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+\d\d")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def to_number(cell: str) -> float:
    """With a decimal point or a decimal comma. Anything else is NaN."""
    return float(cell.replace(",", ".")) if is_number(cell) else np.nan


def numbers_in(cell: str) -> list[str]:
    """The parts of a list such as [1, 2, 3, 4]."""
    return re.findall(r"[^\s,;()\[\]]+", cell)


def classes_of(labels: Column, source: object, notes: list[str]) -> tuple[np.ndarray, Names]:
    names, respelt = labels.distinct(), None
    plain = [match[1] if (match := _WHOLE_NUMBER.fullmatch(name)) else name for name in names]
    if twice := _spelt_twice(names, plain):
        notes.append(f"{source}: some labels are spelt in two ways, such as {twice}; each such pair is one class")
        names, respelt = plain, dict(zip(names, plain, strict=True))
    if twice := _spelt_twice(names, [name.casefold().lstrip("0") for name in names]):
        way_out = "if they are one identity, spell them alike"
        notes.append(f"{source}: labels such as {twice} differ only in case or zeros, and stay apart; {way_out}")
    if rounded := next(filter(_ROUNDED.fullmatch, names), None):
        notes.append(f"{source}: a spreadsheet has rounded labels such as {rounded}, which may merge identities")
    return labels.numbered(respelt)


def cameras_of(cameras: Column) -> np.ndarray:
    """-1 for an empty cell."""
    respelt = {name: None if name in JUNK else _CAMERA.sub(r"\2", name.lower()) for name in cameras.distinct()}
    return cameras.numbered(respelt)[0]


def values_of(cells: Column) -> np.ndarray:
    """[N] of float32 if all are numbers or missing, which gives NaN; and otherwise of text."""
    rows, texts = cells.numbered()
    if all(text in JUNK or is_number(text) for text in texts):
        return np.array(list(map(to_number, texts)), np.float32)[rows]
    return np.array(list(texts))[rows]


def _spelt_twice(names: list[str], keys: list[str]) -> str:
    first: dict[str, str] = {}
    if keys == names:
        return ""
    pairs = ((first.setdefault(key, name), name) for name, key in zip(names, keys, strict=True))
    return next((f"{one!r} and {other!r}" for one, other in pairs if one != other), "")
