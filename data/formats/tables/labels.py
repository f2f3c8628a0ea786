"""A table's labels as classes: without junk, and with a note where a spreadsheet seems to have rewritten some."""

import re
from array import array
from collections.abc import Iterable

import numpy as np

from ...sets import Names, number_classes

JUNK = frozenset({"", "-1", "-1.0", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "None"})
JUNK |= {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!"}  # a spreadsheet's errors
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0*")
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+\d\d")


class Labels:
    """Collects a column, at four bytes a row."""

    def __init__(self) -> None:
        self._seen: dict[str, int] = {}
        self._rows = array("i")

    def extend(self, cells: Iterable[str]) -> None:
        seen = self._seen
        self._rows.extend([seen.setdefault(cell, len(seen)) for cell in cells])

    def classes(self, source: object, notes: list[str]) -> tuple[np.ndarray, Names]:
        names = list(self._seen)
        plain = [match[1] if (match := _WHOLE_NUMBER.fullmatch(name)) else name for name in names]
        if twice := _spelt_twice(names, plain):
            notes.append(f"{source}: some labels are spelt in two ways, such as {twice}; each such pair is one class")
            names = plain
        if twice := _spelt_twice(names, [name.casefold().lstrip("0") for name in names]):
            way_out = "if they are one identity, spell them alike"
            notes.append(f"{source}: labels such as {twice} differ only in case or zeros, and stay apart; {way_out}")
        if rounded := next(filter(_ROUNDED.fullmatch, names), None):
            notes.append(f"{source}: a spreadsheet has rounded labels such as {rounded}, which may merge identities")
        numbers, class_names = number_classes(names)
        return numbers[np.frombuffer(self._rows, np.int32)], class_names

    def cameras(self) -> np.ndarray:
        """-1 for an empty cell."""
        names = [re.sub(r"^(c|cam|camera)?[_ ]?0*(\d+)([.,]0*)?$", r"\2", name.lower()) for name in self._seen]
        known = np.array([name not in JUNK for name in self._seen])
        numbers = np.full(len(names), -1, np.int32)
        numbers[known] = number_classes(name for name, is_known in zip(names, known, strict=True) if is_known)[0]
        return numbers[np.frombuffer(self._rows, np.int32)]


def _spelt_twice(names: list[str], keys: list[str]) -> str:
    first: dict[str, str] = {}
    if keys == names:
        return ""
    pairs = ((first.setdefault(key, name), name) for name, key in zip(names, keys, strict=True))
    return next((f"{one!r} and {other!r}" for one, other in pairs if one != other), "")
