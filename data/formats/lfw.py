"""LFW's pairs.txt: `name i j` is one person twice, and `name i other j` is two people."""

import math
import os
from itertools import islice
from pathlib import Path

import numpy as np

from ..images import EXTENSIONS, ImageFiles, is_image_name
from ..messages import DataError, note
from ..sets import Names, Pairs
from .text_files import numbered_lines


def parse_pair(line: str) -> tuple[str, str, bool] | None:
    """The two images' paths without extension, and whether they show one person."""
    fields = line.replace(",", " ").split()
    if len(fields) == 3:
        fields.insert(2, fields[0])
    if (
        len(fields) != 4
        or any(map(is_image_name, fields))
        or not all(n.isdecimal() and len(n) < 10 for n in fields[1::2])
    ):
        return None
    name, i, other, j = fields
    return f"{name}/{name}_{int(i):04}", f"{other}/{other}_{int(j):04}", name == other


def is_pairs_file(path: Path) -> bool:
    return any(parse_pair(line) for _, line in islice(numbered_lines(path), 2))


def parse_pairs(path: Path) -> list[tuple[str, str, bool]]:
    pairs, announced = [], None
    for position, (number, line) in enumerate(numbered_lines(path)):
        if pair := parse_pair(line):
            pairs.append(pair)
        elif position > 0:  # the first line may be a header
            raise DataError(f"{path}, line {number}: {line[:80]!r}: expected 'name i j' or 'name i other j'")
        elif len(line) < 20 and all(map(str.isdecimal, line.split())):  # folds, and pairs of each kind in one
            announced = 2 * math.prod(map(int, line.split()))
    if announced not in (None, len(pairs)):
        note(f"{path} has {len(pairs):,} pairs, but its header announces {announced:,}: is it cut off?")
    return pairs


def read_pairs(path: Path) -> Pairs:
    """The people's folders lie beside the file, or in a folder beside it, such as lfw/."""
    pairs = parse_pairs(path)
    stems, numbers = np.unique([pair[:2] for pair in pairs], return_inverse=True)
    for root in (path.parent, *sorted(path.parent.iterdir())):
        for extension in EXTENSIONS:
            if os.path.exists(root / (pairs[0][0] + extension)):
                images = ImageFiles(str(root), Names.pack(stem + extension for stem in stems))
                _require_all(images, path)
                return Pairs(images, numbers.reshape(-1, 2), np.array([same for _, _, same in pairs]))
    raise DataError(f"{path} names {pairs[0][0]}.jpg, which is not beside it: put the people's folders there")


def _require_all(images: ImageFiles, path: Path) -> None:
    for name in map(images.name, range(len(images))):
        if not os.path.exists(name):
            raise DataError(f"{path} names {name}, which is missing: restore it")
