"""List files: a path and a label on each line. Paths count from the list's own folder."""

import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..images import EXTENSIONS, ImageFiles, is_image_name
from ..messages import DataError, progress
from ..sets import Labelled, Names, number_classes
from .index_cache import Index, cached_index
from .text_files import numbered_lines

LABEL_HEADERS = ("label", "identity", "pid", "person_id", "class", "class_id", "person", "id")
_EXTENSION = "|".join(map(re.escape, EXTENSIONS))
_NAMES_AN_IMAGE = re.compile(_EXTENSION, re.IGNORECASE)
_PATH_FIRST = re.compile(rf'"?(.*(?:{_EXTENSION}))"?\s+(.+)', re.IGNORECASE)
_WAY_OUT = "each line needs an image's path and a label"


def read_list_file(path: Path) -> Labelled:
    index = cached_index(path, "list", lambda: _scan(path))
    images = ImageFiles(str(path.parent), Names(index.text, index.places))
    if not any(os.path.exists(images.name(i)) for i in range(min(100, len(images)))):
        raise DataError(f"{path} lists {images.name(0)}, which is missing: paths count from the list's own folder")
    return Labelled(images, index.labels, index.class_names)


def entries(path: Path) -> Iterator[tuple[str, str]]:
    """Each line's image path and label. The first line that names an image sets the layout."""
    header, layout = "", None
    for number, line in numbered_lines(path):
        if line.startswith("# ") or (line.startswith("#") and not _NAMES_AN_IMAGE.search(line)):
            continue
        if layout is None and (not header or header.startswith("sep=")) and not _NAMES_AN_IMAGE.search(line):
            header = line
            continue
        try:
            separator, width, image_column, label_column = layout = layout or _layout(line, header, path)
            fields = _split(line, separator)
            if len(fields) != width or not is_image_name(fields[image_column]) or not fields[label_column]:
                raise ValueError(_WAY_OUT + ", laid out as in the first")
        except (ValueError, csv.Error) as error:
            raise DataError(f"{path}, line {number}: {line[:80]!r}: {error}") from None
        yield fields[image_column].replace("\\", "/"), fields[label_column]


def _split(line: str, separator: str) -> list[str]:
    if separator != " ":
        quoted = '"' in line
        fields = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if quoted else line.split(separator)
        )
        return [field.strip() for field in fields]
    match = _PATH_FIRST.fullmatch(line)  # the path may hold spaces, and so may a name
    if match is None:
        return line.split(maxsplit=1)
    numbers = match[2].split()
    return [match[1], *numbers] if all(map(str.isdecimal, numbers)) else [match[1], match[2].strip('"')]


def _layout(line: str, header: str, path: Path) -> tuple[str, int, int, int]:
    """The separator, the number of fields, the image's column and the label's."""
    for separator in "\t,;| ":
        fields = _split(line, separator)
        images = [column for column, field in enumerate(fields) if is_image_name(field)]
        if len(fields) > 1 and images:
            break
    else:
        raise ValueError(_WAY_OUT)
    if len(fields) == 2:
        return separator, 2, images[0], 1 - images[0]
    titles = [title.lower() for title in (header.split() if separator == " " else _split(header, separator))]
    for title in LABEL_HEADERS:
        if title in titles and len(titles) == len(fields):
            return separator, len(fields), images[0], titles.index(title)
    if path.suffix == ".lst" and images == [2]:  # MXNet's: number, label, path
        return separator, len(fields), 2, 1
    raise ValueError(f"which of {len(fields)} columns is the label? Add a header line that calls it 'label'")


def _scan(path: Path) -> Index:
    labels: list[str] = []
    shared: dict[str, str] = {}  # one string a class

    def image_paths() -> Iterator[str]:
        for image, label in progress(entries(path), desc=f"reading {path}", unit=" lines"):
            labels.append(shared.setdefault(label, label))
            yield image

    paths = Names.pack(image_paths())
    if not labels:
        raise DataError(f"{path} lists no images: {_WAY_OUT}")
    return Index(paths.starts, paths.text, *number_classes(labels), Names.pack([str(path.resolve())]), Names.pack([]))
