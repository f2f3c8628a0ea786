"""A table with an image on each row."""

import os
import re
from array import array
from dataclasses import replace

import numpy as np

from utils.errors import UserError

from ...boxes import CroppedImages
from ...columns import SIGHTINGS, Columns
from ...identities import first_equal, loosely
from ...images import ImageFiles
from ...reading import READING, are_the_same
from ...sets import Column, Labelled, Names, ValidationSet
from ..description import FOLDER, OWN_TABLE, Description
from ..file_names import parse_name, recurring_folders
from ..index_cache import Index, cached_index
from ..joined import stored_facts
from ..query_gallery import query_and_gallery
from .cells import JUNK, cameras_of, classes_of, column_of
from .columns import NAMED, Purpose, find_columns, image_columns, label_from_paths, require_one_part
from .pairs import read_pairs
from .rows import ImagePaths, boxes_of, chosen_rows, landmarks_of
from .table import Table
from .titles import BOX, SCOPES

_HASH = re.compile(r"(?!\d+$)[\da-f-]{12,}")  # such a label can't recur by chance


def read_training_table(description: Description) -> Labelled:
    table = Table(description)
    if read_pairs(table, "training"):
        raise UserError(f"{table.path} holds pairs, not classes: pass it as --val_path")
    labelled = _index(table, "training").labelled_files()
    if not description.label and np.bincount(labelled.labels).max() < 2:
        last = len(labelled.labels) - 1
        cause = f"no class has two images, by {labelled.source} (if the labels are in a second file, {OWN_TABLE})"
        raise description.incomplete(cause, label_from_paths([labelled.images.name(0), labelled.images.name(last)]))
    return replace(labelled, set_names=labelled.set_names or stored_facts(description.path).get("sets", ()))


def read_validation_table(description: Description) -> ValidationSet:
    table = Table(description)
    if pairs := read_pairs(table, "validation"):
        return pairs
    index = _index(table, "validation")
    if index.num_queries:
        return query_and_gallery(table.path, index.labelled_files(), index.num_queries)
    return replace(index.labelled_files(), across_cameras=index.has_camera_column)


def read_table_of_images(description: Description) -> tuple[ImageFiles | CroppedImages, Columns]:
    """Every row that the description's `where` keeps, with a label or without."""
    index = _index(Table(description), "embedding")
    return index.files(), index.columns


def read_table_to_search(description: Description, purpose: Purpose) -> Labelled:
    """A table as a gallery, as queries or as strangers. The last two keep their rows that have no label."""
    table = Table(description)
    if read_pairs(table, "training"):
        raise UserError(f"{table.path} holds pairs: name a folder, or a table with one image on each row")
    return _index(table, purpose).labelled_files()


def _index(table: Table, purpose: Purpose) -> Index:
    if table.description.box is None and BOX in table.titles:
        table.description = replace(table.description, box={"xyxy": BOX})
    description = table.description
    settings = "table", purpose, os.path.abspath(table.path), os.path.abspath(description.folder), description
    shared_names = READING.get().shared_names if set(SCOPES) & set(table.titles) else None
    return cached_index(table.path, (*settings, shared_names), lambda: _scan(table, purpose))


def _scan(table: Table, purpose: Purpose) -> Index:
    columns = find_columns(table, image_columns(table), purpose)
    description, image_paths, image = table.description, ImagePaths(table), next(iter(columns.images), None)
    pattern, kept = description.name_pattern, {key: Column() for key in description.columns}
    text, lengths, labels, cameras = bytearray(), array("q", [0]), Column(), Column()
    boxes, landmarks, sightings, ends = [np.zeros((0, 4), np.int32)], [], Column(), list[int]()
    by_name = names_camera = False
    is_strict = purpose in NAMED and not READING.get().lenient
    scopes = {column: Column() for column in columns.scopes if is_strict}
    uses = [purpose] if len(columns.parts) == 1 else ["the queries", "the gallery"]
    for part, use in zip(columns.parts, uses, strict=True):
        for chunk in chosen_rows(table, part, use, columns.label if purpose in NAMED else None):
            paths, cells = image_paths(chunk, image), chunk[1]
            if not text:
                identities, named_cameras = zip(*(parse_name(path, pattern) for path in paths), strict=True)
                by_name = not description.label and (description.names_identity or all(identities))
                names_camera = any(named_cameras) if pattern else all(named_cameras)
            joined = "".join(paths)
            text += os.fsencode(joined)
            lengths.extend(map(len, paths if joined.isascii() else map(os.fsencode, paths)))  # type: ignore[arg-type]
            if columns.label is not None:
                labels.extend(cells[columns.label])
            else:
                labels.extend(_identity_of(path, by_name, table) if purpose in NAMED else "" for path in paths)
            if columns.camera is not None:
                cameras.extend(cells[columns.camera])
            elif names_camera:
                cameras.extend(parse_name(path, pattern)[1] or "" for path in paths)
            if columns.sighting is not None:
                sightings.extend(None if cell in JUNK else cell for cell in cells[columns.sighting])
            if description.box or columns.landmarks is not None:
                boxes.append(boxes_of(table, chunk))
            if columns.landmarks is not None:
                landmarks.append(landmarks_of(table, chunk, columns.landmarks, boxes[-1]))
            for key, column in kept.items():
                column.extend(cells[table.find(key)])
            for scope, column in scopes.items():
                column.extend(cells[scope])
        ends.append(len(labels))

    source = "the file names" if by_name else "the images' folders"
    if columns.label is not None:
        source = table.name(columns.label)
    elif not by_name and (cause := recurring_folders(labels.distinct())):
        if not description.label:
            line = FOLDER, f"if an image's own folder is its identity; otherwise {OWN_TABLE}"
            raise description.incomplete(cause, {"label": line})
        labels = Column(os.path.basename(folder or "") for folder in labels)
    all_boxes, starts = np.concatenate(boxes), np.frombuffer(lengths, np.int64)
    if whole := np.count_nonzero(~all_boxes.any(axis=1)):
        table.notes.append(f"{table.path}: {whole:,} rows have no box, so their whole photos are used")
    root = os.path.abspath(image_paths.root)
    watched = [os.path.abspath(table.path), *(os.path.join(root, path) for path in image_paths.watched)]
    watched += [] if image_paths.root == table.path.parent else [root]  # beside a table, runs come and go
    set_columns = cameras_of(cameras) | sightings.titled(SIGHTINGS)
    for key, column in kept.items():
        set_columns = set_columns | column_of(str(key), column, table.separator, table.path, table.notes)
    listed = Names(np.frombuffer(text, np.uint8), np.cumsum(starts, out=starts))
    if is_strict and purpose != "the gallery" and description.query is None and not stored_facts(table.path):
        require_one_part(table, columns, listed, purpose)
    set_names: list[str] = []
    for scope, values in scopes.items():
        labels, prefixes = _within(labels, values, table, scope)
        set_names += [*prefixes, *(f"{prefix}/{name}" for prefix in prefixes for name in set_names)]
    return Index(
        listed.starts,
        listed.text,
        *classes_of(labels, table.path, table.notes),
        watched=Names.pack(watched),
        notes=Names.pack(dict.fromkeys(table.notes)),
        columns=set_columns,
        root=root,
        source=f"{source} of {table.path.name}",
        boxes=all_boxes if len(all_boxes) else None,
        landmarks=np.concatenate(landmarks) if landmarks else None,
        num_queries=ends[0] if len(ends) > 1 else 0,
        has_camera_column=columns.camera is not None,
        set_names=set_names,
    )


def _within(labels: Column, values: Column, table: Table, scope: int) -> tuple[Column, list[str]]:
    """The labels, as VALUE/LABEL where two values (such as species) make two individuals of one; and the values."""
    (classes, names), (kinds, texts) = labels.numbered(), values.numbered()
    classes, kinds = first_equal(loosely(names))[classes], first_equal(loosely(texts))[kinds]
    is_given = np.array([text not in JUNK for text in texts])[kinds]
    pairs = np.unique(classes[is_given] << 32 | kinds[is_given])
    recurring = [
        label
        for label in np.flatnonzero(np.bincount(pairs >> 32) > 1).tolist()
        if not (_HASH.fullmatch(names[label]) or names[label] in table.description.skip_labels)
    ]
    if not recurring:
        return labels, []
    under = " and ".join(repr(texts[pair % 2**32]) for pair in pairs[pairs >> 32 == recurring[0]][:2])
    cause = f"{len(recurring):,} labels recur in {table.name(scope)}, such as {names[recurring[0]]!r} under {under}"
    if are_the_same(f"{table.path}: {cause}"):
        return labels, []
    rows = zip(labels, kinds.tolist(), (np.isin(classes, recurring) & is_given).tolist(), strict=True)
    return Column(f"{texts[kind]}/{label}" if recurs else label for label, kind, recurs in rows), list(texts)


def _identity_of(path: str, by_name: bool, table: Table) -> str:
    if not (identity := parse_name(path, table.description.name_pattern)[0] if by_name else os.path.dirname(path)):
        way_out = "add a column of labels, or pass a .toml with path and a name_pattern that fits"
        raise UserError(
            f"{table.path} lists {path}, whose {'name' if by_name else 'path'} gives no identity: {way_out}"
        )
    return identity
