"""How the lines of a table split into cells."""

import csv
import os
import re
from collections import Counter
from collections.abc import Callable
from itertools import takewhile

from ...images import EXTENSIONS, is_image_name
from ..description import Description
from ..file_names import PARTS
from .titles import is_known_title

Split = Callable[[str], list[str]]
EXTENSION = "|".join(map(re.escape, EXTENSIONS))
_PATH = rf'\s*"?(.*?(?:{EXTENSION}))"?\s+'
_PATH_AND_NAME = re.compile(_PATH + '"?(.+?)"?', re.IGNORECASE)
_TWO_PATHS = re.compile(_PATH * 2 + r"(\S+)", re.IGNORECASE)


def find_separator(
    rows: list[str], header: str, has_extensions: bool, description: Description, notes: list[str]
) -> tuple[Split, Split]:
    """How to split a row, and how to split the header."""
    for separator in "\t,;|":
        split = _splitting_at(separator)
        cells = [split(line) for line in rows]
        fits = [len(row) > 1 and (not has_extensions or any(map(is_image_name, row))) for row in cells]
        if 2 * sum(fits) <= len(rows):
            continue
        if separator == "\t" and has_extensions:  # tabs and spaces may be mixed, or align the columns
            is_ragged = len(set(map(len, cells))) > 1 and len({len(line.split()) for line in rows}) == 1
            if is_ragged or all(any(re.fullmatch(r"[-\d.]+( +[-\d.]+)+", cell) for cell in row) for row in cells):
                break
        return split, split
    if has_extensions:
        return _splitting_at_spaces(rows, header, description, notes), _words
    widths = [len(_words(line)) for line in rows[len(rows) // 2 :]]
    if widths.count(commonest(widths)) < 0.9 * len(widths):  # an image without its extension, then a name of some words
        return lambda line: line.split(None, 1), _words
    return _words, _words


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?", text) is not None


def commonest(numbers: list[int]) -> int:
    return Counter(numbers).most_common(1)[0][0]


def _splitting_at(separator: str) -> Split:
    def split(line: str) -> list[str]:
        if '"' not in line:
            return [cell.strip() for cell in line.split(separator)]
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        except csv.Error:
            return [line]

    return split


def _words(line: str) -> list[str]:
    return [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line)] if '"' in line else line.split()


def _splitting_at_spaces(rows: list[str], header: str, description: Description, notes: list[str]) -> Split:
    """A path may hold spaces, and so may a person's name. So the columns are counted from both ends of the line."""
    words = [_words(line) for line in rows]
    places = [[i for i, word in enumerate(row) if is_image_name(word)] for row in words]
    images = commonest(list(map(len, places)))
    if images == 2 and all(
        len(at) == 2 and at[1] - at[0] > 1 and at[1] == len(row) - 2 for row, at in zip(words, places, strict=True)
    ):
        return (
            _words
            if all(is_number(row[at[0] + 1]) for row, at in zip(words, places, strict=True))
            else _matching(_TWO_PATHS)
        )
    if images != 1 or all('"' in line for line in rows):
        return _words
    parts = [(row[: at[0]], row[at[0] + 1 :]) for row, at in zip(words, places, strict=True) if len(at) == 1]
    after, most_before = commonest([len(rest) for _, rest in parts]), min(len(start) for start, _ in parts)
    titles = _words(header.lstrip("# "))
    is_titled = len(titles) == most_before + 1 + after and any(map(is_known_title, titles))
    is_described = any(isinstance(key, int) for key in (description.label, description.camera, *description.where))
    if after and not is_titled and not is_described and _is_one_name([rest for _, rest in parts]):
        if all(len(rest) == after and any(map(is_number, rest)) for _, rest in parts):
            way_out = "if its words are columns, add a header line"
            notes.append(f"{description.path}: {' '.join(parts[0][1])!r} is read as one label; {way_out}")
        return _matching(_PATH_AND_NAME)

    def splitting(before: int) -> Split:
        def split(line: str) -> list[str]:
            if '"' in line and len(cells := _words(line)) == before + 1 + after:
                return cells
            if not before:
                return line.lstrip().rsplit(None, after)
            *start, rest = line.split(None, before)
            return start + rest.rsplit(None, after)

        return split

    folder = description.folder / (description.images or description.path.parent.absolute())
    for before in [] if is_titled else range(most_before + 1):
        if any(os.path.exists(folder / splitting(before)(line)[: before + 1][-1]) for line in rows[:20]):
            return splitting(before)
    numbers = min(len(list(takewhile(is_number, start))) for start, _ in parts)
    return splitting(most_before if is_titled else max(min(most_before, 0 if after else 1), numbers))


def _matching(pattern: re.Pattern[str]) -> Split:
    return lambda line: list(match.groups()) if (match := pattern.fullmatch(line)) else [line]


def _is_one_name(rests: list[list[str]]) -> bool:
    """Whether the words after the paths are labels such as "Ada King" or "cow 7", and not several columns."""
    if max(map(len, rests)) < 2 or all(is_number(word) for rest in rests for word in rest):
        return False
    if len(set(map(len, rests))) > 1:
        return True
    for column in list(zip(*rests, strict=True))[1:]:  # of splits, cameras or scores
        if all(word.lower() in PARTS or re.fullmatch(r"c(am(era)?)?_?\d+|\d*\.\d+", word.lower()) for word in column):
            return False
    never_repeats = len(set(map(tuple, rests))) == len(rests) > 2 * len({rest[0] for rest in rests}) > 2
    return not never_repeats
