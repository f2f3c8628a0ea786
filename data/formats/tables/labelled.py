"""A table with an image and its label on each row."""

import os
from array import array
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from utils.errors import UserError
from utils.messages import note

from ...sets import Column, Labelled, Names, ValidationSet
from ..description import Description
from ..file_names import GALLERY, QUERY, parse_name
from ..index_cache import Index, cached_index
from ..joined import joined_set_names
from ..query_gallery import Shot, query_and_gallery
from .columns import FOLDER, Columns, find_columns, image_columns, part_for
from .labels import JUNK, cameras_of, classes_of
from .pairs import read_lfw_pairs, read_pairs
from .rows import ImagePaths, chosen_rows
from .table import Table


def read_training_table(description: Description, root: Path | None = None) -> Labelled:
    """`root` is the images' folder, if the caller knows it."""

    def scan() -> Index:
        table = Table(description)
        images = [] if (lfw := read_lfw_pairs(table)) else image_columns(table)
        if lfw or read_pairs(table, images):
            raise UserError(f"{table.path} holds pairs, not classes: pass it as --val_path")
        columns = find_columns(table, images)
        return _scan(table, images, columns, _rows_to_keep(table, columns, _parts(table, columns), training=True), root)

    return replace(_cached(description, ("training", root), scan), set_names=joined_set_names(description.path))


def read_validation_table(description: Description) -> ValidationSet:
    table = Table(description)
    images = [] if (lfw := read_lfw_pairs(table)) else image_columns(table)
    if pairs := lfw or read_pairs(table, images):
        for message in table.notes:
            note(message)
        return pairs
    columns = find_columns(table, images)
    parts = _parts(table, columns)
    if parts & set(QUERY) and parts & set(GALLERY):
        return _query_and_gallery(table, images, columns, parts)
    keep = _rows_to_keep(table, columns, parts, training=False)
    labelled = _cached(description, "validation", lambda: _scan(table, images, columns, keep))
    return replace(labelled, across_cameras=columns.camera is not None)


def shots_of(labelled: Labelled) -> list[Shot]:
    names = list(map(str, labelled.class_names))
    cameras = np.full(len(labelled.labels), -1) if labelled.cameras is None else labelled.cameras
    return [
        Shot(os.path.abspath(labelled.images.name(i)), names[label], None if camera < 0 else str(camera))
        for i, (label, camera) in enumerate(zip(labelled.labels, cameras, strict=True))
    ]


def _query_and_gallery(table: Table, images: list[int], columns: Columns, parts: set[str]) -> ValidationSet:
    """Read together, so that both parts number their cameras alike; then once more for the queries alone."""
    assert columns.split is not None
    gallery = next(word for word in GALLERY if word in parts)
    both = _labelled(_scan(table, images, columns, {columns.split: {*QUERY, gallery}}))
    for message in table.notes:
        note(message)
    rows = chosen_rows(table, {columns.split: {*QUERY, gallery}}, columns.label, _junk(table, columns))
    is_query = [cell.lower() in QUERY for _, cells in rows for cell in cells[columns.split]]
    shots = list(zip(shots_of(both), is_query, strict=True))
    if not any(is_query) or all(is_query):
        raise UserError(f"{table.path}: its {gallery if any(is_query) else 'query'} rows have no labels: add them")
    return query_and_gallery(table.path, [s for s, query in shots if query], [s for s, query in shots if not query])


def _parts(table: Table, columns: Columns) -> set[str]:
    """The split column's values in the whole file, since a small part may be missing from the sample."""
    if columns.split is None:
        return set()
    return {cell.lower() for _, cells in table.chunks() for cell in set(cells[columns.split])}


def _rows_to_keep(table: Table, columns: Columns, parts: set[str], training: bool) -> dict[int, set[str]]:
    if columns.split is None:
        return {}
    part = part_for(table, columns.split, parts, training)
    return {columns.split: part} if part else {}


def _junk(table: Table, columns: Columns) -> frozenset[str]:
    """Among other negative labels, or beside 1 alone, -1 is one more label."""
    labels = set() if columns.label is None else set(table.column(columns.label)) - {"-1"}
    is_label = labels == {"1"} or any(label[:1] == "-" and label[1:].isdecimal() for label in labels)
    return JUNK - {"-1"} if is_label else JUNK


def _cached(description: Description, purpose: object, scan: Callable[[], Index]) -> Labelled:
    settings = "table", purpose, os.path.abspath(description.path), os.path.abspath(description.folder), description
    return _labelled(cached_index(description.path, settings, scan))


def _labelled(index: Index) -> Labelled:
    return index.labelled_files(index.root)


def _scan(
    table: Table, images: list[int], columns: Columns, keep: dict[int, set[str]], root: Path | None = None
) -> Index:
    pattern, image = table.description.name_pattern, next(iter(images), 0)
    image_paths = ImagePaths(table, [image], root)
    named = [parse_name(path, pattern) for path in image_paths.sample]
    names_identity, names_camera = ((any if pattern else all)(side) for side in zip(*named, strict=True))
    names_identity &= table.description.label != FOLDER
    if columns.label is None and not names_identity and image_paths.sample[0].count("/") > 1:
        table.notes.append(
            f"{table.path}: an image's class is its whole folder, such as {os.path.dirname(image_paths.sample[0])}"
        )
    if len(images) > 1:
        table.notes.append(f"{table.path}: the images are {table.name(image)}, and not {table.name(images[1])}")

    text, lengths, labels, cameras = bytearray(), array("q", [0]), Column(), Column()
    for chunk in chosen_rows(table, keep, columns.label, _junk(table, columns)):
        paths, cells = image_paths(chunk, image), chunk[1]
        joined = "".join(paths)
        text += os.fsencode(joined)
        lengths.extend(map(len, paths if joined.isascii() else map(os.fsencode, paths)))  # type: ignore[arg-type]
        if columns.label is not None:
            labels.extend(cells[columns.label])
        else:
            labels.extend(_identity_of(path, pattern, names_identity, table) for path in paths)
        if columns.camera is not None:
            cameras.extend(cells[columns.camera])
        elif names_camera:
            cameras.extend(parse_name(path, pattern)[1] or "" for path in paths)

    starts = np.frombuffer(lengths, np.int64)
    source = "the file names" if names_identity else "the images' folders"
    source = source if columns.label is None else table.name(columns.label)
    watched = [table.path, image_paths.root] if image_paths.root != table.path.parent else [table.path]
    return Index(
        np.cumsum(starts, out=starts),
        np.frombuffer(text, np.uint8),
        *classes_of(labels, table.path, table.notes),
        watched=Names.pack(map(os.path.abspath, watched)),
        notes=Names.pack(table.notes),
        cameras=cameras_of(cameras) if columns.camera is not None or names_camera else None,
        root=os.path.abspath(image_paths.root),
        source=f"{source} of {table.path.name}",
    )


def _identity_of(path: str, pattern: str | None, by_name: bool, table: Table) -> str:
    if not (identity := parse_name(path, pattern)[0] if by_name else os.path.dirname(path)):
        raise UserError(f"{table.path} lists {path}, whose name gives no identity: add a column of labels")
    return identity
