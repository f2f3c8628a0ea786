"""Decides what each column of a table means, as docs/data.md says, or refuses with a description to complete."""

import operator
import os
from dataclasses import dataclass
from typing import Literal

from utils.errors import UserError

from ...images import is_image_name
from ...reading import READING
from ...sets import Names
from ..description import FOLDER, OWN_TABLE, Description, Lines
from ..file_names import GALLERY, PARTS, QUERY, TEST, TRAINING, VALIDATION, names_a_part, pattern_for
from .cells import JUNK, is_number, numbers_in, to_flag, to_number
from .locate import folders_holding, image_folder
from .table import Table
from .titles import (
    BOX,
    BOXES,
    CAMERAS,
    FLAGS,
    GALLERY_LABELS,
    HARMLESS,
    IMAGES,
    LABELS,
    LANDMARKS,
    MARKS,
    SCOPES,
    SIGHTINGS,
    SPLITS,
    is_listed,
)

Purpose = Literal["training", "validation", "embedding", "the gallery", "the queries", "the strangers"]
NAMED = ("training", "validation", "the gallery")  # the purposes for which every image needs a label
_WORDS = {  # the split's values for each purpose; the first group that the table has counts
    "training": (TRAINING[:3], TRAINING),
    "validation": (VALIDATION, TEST),
    "the gallery": (GALLERY[:1], GALLERY, TRAINING),
    "the queries": (QUERY, VALIDATION, TEST),
}
Where = dict[int, set[str]]  # the values to keep in some columns, in lower case
Doubts = dict[str, Lines]  # each thing that a table leaves open, and the lines that would settle it


@dataclass
class Roles:
    images: list[int]  # two in a list of pairs, and none with a template
    label: int | None  # or the flag of a pair; None if the paths give the identity
    camera: int | None
    sighting: int | None
    landmarks: int | None
    parts: list[Where]  # the rows that count; or the queries, and then the gallery
    scopes: list[int]  # such as the species, within which the labels may be numbered


def image_columns(table: Table) -> list[int]:
    """The columns whose cells have an image's extension, or else name files that exist."""
    description = table.description
    if description.template:
        return []
    columns = [i for i in range(table.width) if i != _described_label(table) and "://" not in table.top[0][i]]
    columns = [i for i in columns if table.titles[i] != "gallery_image"] or [0]  # as our own results have it
    if table.has_extensions:
        found = [i for i in columns if 2 * sum(map(is_image_name, table.column(i))) > len(table.top)]
    else:
        columns.sort(key=lambda i: (table.titles[i] not in IMAGES, table.titles[i] in LABELS, -_variety(table, i)))
        second = [i for i in columns[1:] if table.width > 2 and not is_listed(table.titles[i])][:1]  # of a pair
        found = sorted(i for i in columns[:1] + second if folders_holding(table.column(i), description))
    if not found:
        line = os.path.abspath(table.path.parent / f"FOLDER/{{c{columns[0] + 1}}}.jpg"), _examples(table, columns)
        cause = f"no column names images in its folder or near it (if a second file names them, {OWN_TABLE})"
        raise description.incomplete(cause, {"images": line})
    return found


def find_columns(table: Table, images: list[int], purpose: Purpose) -> Roles:
    description, doubts = table.description, Doubts()
    label, named, box = _described_label(table), set(map(table.find, description.named_columns())), _box(table)
    free = [i for i in range(table.width) if i not in (*images, label) and (table.titles[i] or any(table.column(i)))]
    cameras = [table.find(description.camera)] if description.camera else _titled(table, free, CAMERAS)
    sightings = [table.find(description.sighting)] if description.sighting else _titled(table, free, SIGHTINGS)
    landmarks = _titled(table, free, [LANDMARKS]) if description.box in (None, {"xyxy": BOX}) else []
    if READING.get().lenient:
        sightings = landmarks = []
    marks = _titled(table, free, MARKS["query"] + MARKS["gallery"])
    taken = *cameras, *sightings, *marks, *box.values()
    rest = [i for i in free if i not in taken and table.titles[i] not in (*CAMERAS, *SIGHTINGS, LANDMARKS)]
    parts = [_where(table, description.where)]

    if description.box is None and (sides := box or _box_by_numbers(table, [i for i in rest if i not in named])):
        offer = {} if len(images) == 2 else {side: table.key(i) for side, i in sides.items()}
        hint = "docs/data.md#boxes has the other forms; with box = {}, the whole photos are used"
        doubts["it has boxes" if box else "four columns of numbers could be a box"] = {"box": (offer, hint)}
    if purpose in ("embedding", "the queries"):
        label = None  # so that rows without a label stay
    elif purpose == "the strangers" and not description.label:
        label = next(iter(_titled(table, rest, GALLERY_LABELS)), None)
    elif not (description.label or description.names_identity):
        label = _label(table, images, rest, named, doubts, GALLERY_LABELS if purpose == "the gallery" else LABELS)
    if purpose in _WORDS:
        for key, found in (("camera", cameras), ("sighting", sightings)):
            if len(found) > 1:
                doubts[f"several columns could be the {key}"] = {key: (table.key(found[0]), _examples(table, found))}
        if description.query is None and not named.issuperset(marks):
            doubts["it marks queries or a gallery"] = {part: _marked(table, marks, part) for part in MARKS}
        parts = _parts(table, [i for i in rest if _is_split(table, i)], purpose, doubts)
    if len(images) > 1 and not (len(images) == 2 and label is not None and _has_flags(table, label)):
        column = (_titled(table, images, IMAGES) or images)[0]
        template = os.path.abspath(image_folder(table.column(column), description, []) / f"{{c{column + 1}}}")
        lines: Lines = {"images": (template, f"which column to load; {_examples(table, images)}")}
        lines |= {} if label is None else {"label": (table.key(label), "the identity")}
        but = ", and none says by 1 or 0 whether a pair matches" if purpose in ("training", "validation") else ""
        doubts[f"{len(images)} columns name images{but}"] = lines
    if doubts:
        lines = {key: line for each in reversed(doubts.values()) for key, line in each.items()}
        raise description.incomplete(", and ".join(doubts), lines)
    camera, sighting, points = (each[0] if len(each) == 1 else None for each in (cameras, sightings, landmarks))
    return Roles(images, label, camera, sighting, points, parts, _titled(table, free, SCOPES))


def closed_set_lines(description: Description) -> Lines:
    """A description's lines that let test rows search training rows, if the table has both."""
    table = Table(description)
    for column in (i for i in range(table.width) if _is_split(table, i)):
        values, key = _values(table, column), table.key(column)
        if (queries := _first_of(values, VALIDATION, TEST)) and (gallery := _first_of(values, TRAINING)):
            return {"query": ({key: queries}, "the rows that search"), "gallery": ({key: gallery}, "those searched")}
    return {}


def require_one_part(table: Table, roles: Roles, paths: Names, purpose: Purpose) -> None:
    """Refuses rows that lie in folders such as train/ and test/, unless a split or the description has chosen them."""
    if not roles.images or any(i in roles.images or _is_split(table, i) for where in roles.parts for i in where):
        return
    parts: dict[str, set[str]] = {}  # by the folder that holds them
    for index in range(0, len(paths), 1 + len(paths) // 10_000):
        folders = paths[index].split("/")[:-1]
        for depth in (depth for depth, folder in enumerate(folders) if any(map(names_a_part, folder.split("_")))):
            parts.setdefault("".join(f"{folder}/" for folder in folders[:depth]), set()).add(folders[depth])
    parts = {parent: names for parent, names in parts.items() if len(names) > 1 and "train" in "/".join(names).lower()}
    if names := sorted(set().union(*parts.values())):
        words = ("train",) if purpose == "training" else ("val", "test", "")
        word = next(word for word in words if any(word in name.lower() for name in names))
        parents = {parent if len(parts) == 1 or not parent else "*/" for parent in parts}
        rows = [f"{parent}{name}/*" for parent in sorted(parents) for name in names if word in name.lower()]
        line = table.description.where | {str(table.key(roles.images[0])): rows}, f"the rows for {purpose}"
        cause = f"its images lie in {' and '.join(f'{name}/' for name in names[:6])}, and no column is a split"
        raise table.description.incomplete(cause, {"where": line})


def label_from_paths(paths: list[str]) -> Lines:
    """A description's line that takes the label from the paths, for a table with no column of labels."""
    if paths and len({os.path.dirname(path.replace("\\", "/")) for path in paths}) == 1:
        return {"name_pattern": pattern_for(paths[0])}
    return {"label": (FOLDER, "each image's folder, or a column's title or number")}


def _label(
    table: Table, images: list[int], columns: list[int], named: set[int], doubts: Doubts, labels: list[str]
) -> int | None:
    """The label's column: the only one whose meaning is otherwise unknown. If that is unclear, it adds to `doubts`."""
    is_pairs, has_titles = len(images) == 2, any(table.titles)
    wanted = FLAGS if is_pairs else labels
    rest = [i for i in columns if table.titles[i] not in SPLITS and not _is_harmless(table, i)]
    if not (is_pairs or _titled(table, images, IMAGES)):  # then an image_id may be what names the images
        rest += [i for i in _titled(table, columns, IMAGES) if i not in rest]
    rest = [i for i in rest if i not in named or table.titles[i] in wanted] or rest
    if len(rest) == 1 and not _is_split(table, rest[0]) and (table.titles[rest[0]] in wanted or not has_titles):
        return rest[0]
    if is_pairs and not columns:
        raise UserError(f"{table.path} has two images on each line: add a third column, 1 if they show one identity")
    if not has_titles and not columns:
        return None
    if not has_titles and len(columns) == 2 and table.path.suffix.lower() == ".lst":
        is_numbered = table.top[0][0].isdecimal() and _variety(table, 0) == len(table.top)
        if images == [2] and is_numbered:  # MXNet's: number, label, path
            return 1
        if images == [1] and set(table.column(0)) == {"1"}:  # InsightFace's: 1, path, label
            return 2

    def likelihood(i: int) -> tuple[bool, ...]:
        return is_pairs and _has_flags(table, i), _variety(table, i) < len(table.top), table.titles[i] in wanted

    choices = [i for i in rest if not _is_split(table, i)]
    choices.sort(key=lambda i: (likelihood(i), _variety(table, i)), reverse=True)
    meaning = "the column that is 1 for one identity" if is_pairs else f'the identity, or "{FOLDER}"'
    lines: Lines = {"label": (table.key(choices[0]), f"{meaning}; {_examples(table, choices)}")} if choices else {}
    if len(choices) > 1 and not is_pairs:
        lines["# camera"] = table.key(choices[1]), "if a column is the camera"
        lines["# where"] = {table.key(choices[-1]): table.column(choices[-1])[0]}, "if only some rows count"
    cause = f"{' or '.join(map(table.name, choices[:4]))} could be the label" if choices else "no column is the label"
    cause += "".join(f", and {table.name(i)} could be the split" for i in rest if i not in choices)
    cause += " (a name with spaces needs quotes)" if table.separator == " " and not has_titles else ""
    doubts[cause] = lines or label_from_paths(table.column(images[0]) if images else [])
    return next(iter(choices), None)


def _parts(table: Table, splits: list[int], purpose: Purpose, doubts: Doubts) -> list[Where]:
    """The filters for the rows that `purpose` uses, from the description and from any split that it doesn't mention."""
    description = table.description
    where, query = _where(table, description.where), _where(table, description.query)
    gallery = _where(table, description.gallery)
    searches = description.query is not None and purpose != "training"
    if not (searches or splits or where):
        splits = list(query)  # or the queries would be trained on
    is_settled = any(i in where or (searches and (i in query or i in gallery)) for i in splits)
    values = {} if is_settled else {i: found for i in splits if any(found := _values(table, i))}
    if values:
        split, words = next(iter(values.items()))
        is_clear = len(values) == 1 and set(words) <= PARTS | set(map(str.lower, JUNK))
        queries, searched = _first_of(words, QUERY), _first_of(words, GALLERY[:1], GALLERY)
        if is_clear and queries and searched and purpose == "validation" and not searches:
            return [where | {split: set(queries)}, where | {split: set(searched)}]
        part = _first_of(words, *_WORDS["validation" if searches else purpose])
        if not (is_clear and part):
            hint = f"keep the values for {purpose}, and delete the others; {_examples(table, list(values))}"
            line = description.where | {str(table.key(split)): words[:30]}, hint
            doubts[f"{table.name(split)} does not say which rows are for {purpose}"] = {"where": line}
        where[split] = set(part)
    if not searches:
        return [where]
    wanted = {"the queries": [query], "the gallery": [gallery]}.get(purpose, [query, gallery])
    return [where | rows for rows in wanted]


def _box(table: Table) -> dict[str, int]:
    """The box's columns by side, found by their titles, or as one column with four numbers in each cell."""
    titles = [title.replace("_", "") for title in table.titles]
    if {"box", "cosine"} <= set(titles):  # as our own results have them
        return {"xyxy": titles.index("box")}
    for sides, spellings in BOXES.items():
        for endings in map(str.split, spellings):
            for prefix in (title.removesuffix(endings[0]) for title in titles if title.endswith(endings[0])):
                if all(prefix + ending in titles for ending in endings):
                    return {side: titles.index(prefix + end) for side, end in zip(sides.split(), endings, strict=True)}
    for i in range(table.width):
        cells = [numbers_in(cell) for cell in set(table.column(i)) - JUNK]
        if cells and all(len(cell) == 4 and all(map(is_number, cell)) for cell in cells):
            return {"xyxy" if "xyxy" in titles[i] else "xywh": i}
    return {}


def _box_by_numbers(table: Table, columns: list[int]) -> dict[str, int]:
    """Four adjacent columns of numbers that could be a box, although their titles don't say so."""
    numbers = {i: [to_number(cell, table.separator) for cell in table.column(i) if cell not in JUNK] for i in columns}
    sides = {i for i in columns if sum(numbers[i]) >= 0 and table.titles[i] not in (*LABELS, *IMAGES, "index")}
    for first in sorted(sides, reverse=True):
        if sides.issuperset(four := range(first, first + 4)) and min(max(numbers[i], default=0) for i in four[2:]) > 1:
            has_corners = all(all(map(operator.lt, numbers[i], numbers[i + 2])) for i in four[:2])
            return dict(zip(("x1", "y1", "x2", "y2") if has_corners else "xywh", four, strict=True))
    return {}


def _marked(table: Table, marks: list[int], part: str) -> tuple[object, str]:
    """A description's `query` or `gallery`, from a column such as is_query. Unmarked rows are the other part."""
    own = _titled(table, marks, MARKS[part])
    column = (own or marks)[0]
    values = [value for value in _values(table, column) if bool(to_flag(value)) == bool(own)]
    return {table.key(column): values}, "its rows"


def _is_split(table: Table, column: int) -> bool:
    values = {cell.lower() for cell in table.column(column)} - {""}
    return table.titles[column] in SPLITS or (bool(values) and values <= PARTS)


def _is_harmless(table: Table, column: int) -> bool:
    is_row_name = column == 0 and not table.titles[0] and any(table.titles)  # as pandas and R write it
    return (is_row_name or table.titles[column] in HARMLESS) and not _is_split(table, column)


def _has_flags(table: Table, column: int) -> bool:
    """Whether nearly all cells of a column are flags. The few others are refused later, with their line."""
    return list(map(to_flag, table.column(column))).count(None) <= 1 + len(table.top) // 10


def _described_label(table: Table) -> int | None:
    label = table.description.label
    return None if not label or (label == FOLDER and FOLDER not in table.titles) else table.find(label)


def _where(table: Table, rows: object) -> Where:
    items = rows.items() if isinstance(rows, dict) else ()
    return {table.find(key): {value.lower() for value in values} for key, values in items}


def _values(table: Table, column: int) -> list[str]:
    """A column's different values over all rows, in lower case."""
    return sorted({cell.lower() for _, cells in table.chunks() for cell in set(cells[column])})


def _first_of(values: list[str], *choices: tuple[str, ...]) -> list[str]:
    """The values that are in the first group of `choices` which has any of them."""
    return next(filter(None, ([value for value in values if value in words] for words in choices)), [])


def _titled(table: Table, columns: list[int], titles: list[str]) -> list[int]:
    return [i for i in columns if table.titles[i] in titles]


def _variety(table: Table, column: int) -> int:
    return len(set(table.column(column)))


def _examples(table: Table, columns: list[int]) -> str:
    examples = {i: [cell[:30] for cell in dict.fromkeys(table.column(i))][:3] for i in columns[:8]}
    return "; ".join(f"{table.name(i)} has {', '.join(map(repr, cells))}" for i, cells in examples.items())
