"""A table's labels as classes: without junk, and with a note where a spreadsheet seems to have rewritten some."""

import re

import numpy as np

from ...sets import Column, Names

JUNK = frozenset({"", "-1", "-1.0", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "None"})
JUNK |= {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!"}  # a spreadsheet's errors
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0*")
_CAMERA = re.compile(r"^(c|cam|camera)?[_ ]?0*(\d+)([.,]0*)?$")
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+\d\d")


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


def _spelt_twice(names: list[str], keys: list[str]) -> str:
    first: dict[str, str] = {}
    if keys == names:
        return ""
    pairs = ((first.setdefault(key, name), name) for name, key in zip(names, keys, strict=True))
    return next((f"{one!r} and {other!r}" for one, other in pairs if one != other), "")
