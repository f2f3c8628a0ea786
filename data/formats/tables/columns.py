"""Which of a table's columns hold the image, the label and the camera, and which rows count."""

import os
import re
from dataclasses import dataclass
from itertools import pairwise

from utils.errors import UserError

from ...images import is_image_name
from ..file_names import PARTS, TEST, TRAINING, VALIDATION, disagreement, parse_name
from .locate import folders_holding
from .separators import is_number
from .table import Table
from .titles import LABELS, plain_title, role_of

FOLDER = "folder"  # as a description's label, unless a column has that title: each image's folder
_NO_PHOTOS = re.compile("mask|thumb|depth|segment|url", re.IGNORECASE)


@dataclass
class Columns:
    label: int | None  # None: the images' paths give the identity
    camera: int | None
    split: int | None  # which says train, val, query and so on, unless the description's `where` settles that


def image_columns(table: Table) -> list[int]:
    """Known by their extensions, or else by the files that they name. A template needs none."""
    description, columns = table.description, range(table.width)
    if not table.sample:
        raise UserError(f"{table.path} lists no images: each line needs an image's path and a label")
    if description.template:
        return [i for i in columns if 2 * sum(map(is_image_name, table.column(i))) > len(table.sample)][:1]
    if table.has_extensions:
        found = [i for i in columns if 2 * sum(map(is_image_name, table.column(i))) > len(table.sample)]
        photos = [
            i
            for i in found
            if not (table.titles and _NO_PHOTOS.search(table.titles[i])) and "://" not in table.sample[0][i]
        ]
        if len(photos) == 2 and table.width == 2 and not folders_holding(table.column(photos[1]), description):
            return photos[:1]  # the labels only look like files
        return photos or found or [next(i for i in columns if any(map(is_image_name, table.column(i))))]
    taken = set(_described(table))
    varied = [i for i in columns if i not in taken and (len(set(table.column(i))) > 2 or len(table.sample) < 5)]
    varied.sort(key=lambda i: (_role(table, i) != "image", -len(set(table.column(i)))))
    if found := [i for i in varied[:4] if folders_holding(table.column(i), description)]:
        most = len(set(table.column(found[0])))  # labels 1, 2, ... may happen to be the names of files too
        return sorted(i for i in found if i == found[0] or (len(set(table.column(i))) > 0.7 * most and table.width > 2))
    first = next(iter(varied), 0)
    key = table.titles[first] if table.titles and table.titles[first] else f"c{first + 1}"
    template = os.path.abspath(table.path.parent / f"FOLDER/{{{key}}}.jpg")
    lines = {"images": (template, f"where the image of a row is; {{{key}}} is such as {table.sample[0][first]!r}")}
    raise description.incomplete("no column names image files in its folder or near it", lines)


def find_columns(table: Table, images: list[int]) -> Columns:
    description = table.description
    label, camera = _described(table)
    filtered = set(map(table.find, description.where))
    free = [i for i in table.used_columns() if i not in (*images, label, camera)]
    free = [i for i in free if i not in filtered or len(free) == 1 or _role(table, i) == "label"]
    paths = [path.replace("\\", "/") for path in table.column(images[0])] if images else []
    free = [i for i in free if not is_image_name(table.sample[0][i]) or table.width == 2]
    named, folders = [parse_name(path, description.name_pattern) for path in paths], list(map(os.path.dirname, paths))
    folders = folders if all(folders) and _could_be_labels(folders) else []  # if they may be the identities
    identities, cameras = zip(*named, strict=True) if named else ((), ())

    values = {i: {cell.lower() for cell in table.column(i)} - {""} for i in free}
    splits = [i for i in free if _role(table, i) == "split" or (values[i] and values[i] <= PARTS)]
    if free == splits and not (folders and values[free[0]] <= PARTS if free else True) and not any(identities):
        splits = []  # the only column is the label, whatever it is called
    split = next((i for i in splits if any(table.column(i))), None)
    if camera is None:
        by_values = (i for i in free if not table.titles and len(free) > 1 and _equals(table.column(i), cameras))
        by_values = (i for i in by_values if not _equals(table.column(i), identities))
        camera = next((i for i in free if _role(table, i) == "camera"), next(by_values, None))
    free = [i for i in free if i not in (camera, *splits) and _role(table, i) != "measure"]
    if not description.label and not (description.name_pattern and any(identities)):
        label = _label_column(table, free, images, identities, folders, camera)
        if label is not None and folders and _crosses(table.column(label), folders):
            way_out = f'if the folders are the identities, pass a .toml with path and label = "{FOLDER}"'
            table.notes.append(f"{table.path}: the labels of {table.name(label)} cut across the folders; {way_out}")
    is_settled = any(_role(table, i) == "split" or set(map(str.lower, table.column(i))) <= PARTS for i in filtered)
    return Columns(label, camera, None if is_settled else split)


def part_for(table: Table, column: int, values: set[str], training: bool) -> set[str] | None:
    """The values of the split column whose rows count. None means all, which is noted."""
    title = plain_title(table.titles[column]) if table.titles else ""
    if len(values) == 2 and values <= {"0", "1", "false", "true"} and re.search("train|test|val", title):
        return {"1", "true"} if ("train" in title) == training else {"0", "false"}
    for words in (TRAINING[:3], TRAINING) if training else (VALIDATION, TEST):
        if chosen := values & set(words):
            return chosen
    if len(values) > 1 or values & PARTS:
        example = f'where = {{ {table.key(column)} = "{min(values)}" }}'
        table.notes.append(
            f"{table.path}: all rows are used, though {table.name(column)} calls them "
            f"{' or '.join(sorted(values)[:6])}; to choose, pass a .toml with path and {example}"
        )
    return None


def _label_column(
    table: Table,
    free: list[int],
    images: list[int],
    identities: tuple[str | None, ...],
    folders: list[str],
    camera: int | None,
) -> int | None:
    candidates = [i for i in free if _could_be_labels(table.column(i))]
    titles = [plain_title(title) for title in table.titles] or [""] * table.width
    titled = [i for i in free if _role(table, i) == "label"]
    # A column called id or name often numbers the rows, or names the images.
    titled = [
        i
        for i in titled
        if titles[i] not in ("id", "name") or i in candidates or (free == [i] and not _counts_rows(table.column(i)))
    ]
    preferred = [i for title in LABELS for i in titled if titles[i] == title] or titled[: len(titled) == 1]
    as_named = [i for i in candidates if _equals(table.column(i), identities)]
    if table.path.suffix == ".lst" and not table.titles and table.width > 2 and images == [table.width - 1]:
        preferred = [1]  # MXNet's: number, label, path
    if folders and all(_counts_rows(table.column(i)) for i in free):
        return None
    if len(table.used_columns()) - len(images) == 1 and free:
        return free[0]
    if chosen := preferred or (as_named if len(as_named) == 1 else []):
        if others := [table.name(i) for i in candidates if i != chosen[0]]:
            table.notes.append(
                f"{table.path}: the labels are {table.name(chosen[0])}, and not {' or '.join(others[:5])}; "
                "to choose another, pass a .toml with path and label"
            )
        return chosen[0]
    # Without titles, only the first column may be taken for the rows' numbers.
    distinct = [
        i for i in free if i and all(map(str.isalnum, cells := table.column(i))) and len(set(cells)) == len(cells)
    ]
    if len(candidates) == 1 and not any(map(role_of, table.titles)) and not distinct:
        return candidates[0]
    if images and not candidates and (all(identities) or (table.width == 1 and "/" in table.sample[0][0])):
        return None

    def about(i: int) -> str:
        return f"{table.key(i)!r} has {', '.join(map(repr, list(dict.fromkeys(table.column(i)))[:3]))}"

    choices = sorted(candidates or free or range(table.width), key=lambda i: -len(set(table.column(i))))
    choices.sort(key=lambda i: not _equals(table.column(i), tuple(folders)))
    likeliest = (
        FOLDER
        if folders and all(_crosses(table.column(i), folders) or i in images for i in choices)
        else table.key(choices[0])
    )
    hint = f"the identity: column {'; '.join(map(about, choices[:6]))}" + f'; or "{FOLDER}"' * bool(folders)
    lines = {"label": (likeliest, hint)}
    if camera is not None:
        lines["camera"] = table.key(camera), ""
    error = table.description.incomplete(f"it does not say which of {table.width} columns is the label", lines)
    if camera is None and len(choices) > 1:
        error.add_note(f"# camera = {table.key(choices[1])!r}  # if a column holds the camera")
    raise error


def _described(table: Table) -> tuple[int | None, int | None]:
    """The label's column and the camera's, where the description names them."""
    label, camera = table.description.label, table.description.camera
    is_folder = label == FOLDER and FOLDER not in map(plain_title, table.titles)
    return table.find(label) if label and not is_folder else None, table.find(camera) if camera else None


def _crosses(cells: list[str], folders: list[str]) -> bool:
    """Whether a label lies in several folders, and a folder also holds several labels."""
    return len(set(zip(cells, folders, strict=True))) > max(len(set(cells)), len(set(folders)))


def _role(table: Table, column: int) -> str | None:
    return role_of(table.titles[column]) if table.titles else None


def _could_be_labels(cells: list[str]) -> bool:
    """Labels repeat, differ, and are no fractions."""
    cells = [cell for cell in cells if cell]
    has_fractions = any(is_number(cell) and re.search(r"[.,]\d*[1-9]\d*$", cell) for cell in cells)
    return 1 < len(set(cells)) < len(cells) and not has_fractions


def _counts_rows(cells: list[str]) -> bool:
    return all(map(str.isdecimal, cells)) and all(int(b) == int(a) + 1 for a, b in pairwise(cells[:1000]))


def _equals(cells: list[str], named: tuple[str | None, ...]) -> bool:
    """Whether the column groups the images as their file names do."""
    return bool(named) and all(named) and not disagreement(cells, named)
