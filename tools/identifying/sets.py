"""The three sets of a search: a gallery, which needs names, and queries and strangers, which don't."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from data.columns import Columns
from data.formats.archives import kind_of
from data.formats.description import Description, Lines, describe
from data.formats.file_names import look_into, parse_name
from data.formats.folders import folder_label
from data.formats.ijb import is_ijb
from data.formats.recognize import finish_reading, is_recordio, named_sightings, open_images, open_training_set
from data.formats.reid import read_training_part, reid_layout
from data.formats.tables.cells import JUNK
from data.formats.tables.labelled import read_table_to_search
from data.formats.verification_bin import read_bin
from data.images import ImageFiles, is_image_name
from data.sets import Images, Labelled, Names, camera_column, number_classes
from data.shaping import with_classes
from utils.errors import UserError
from utils.messages import note

_PILE = re.compile(r"(?i)_?(train(ing)?|test|query|un(known|sorted|labell?ed|identified)|others|misc|trash)(.faces)?")


def open_gallery(path: Path, class_depth: int = 1) -> Labelled:
    """Any labelled set, or only the gallery part of a set that has a query and a gallery."""
    description = describe(path)
    place, layout = description.path, _layout(description)
    if place.suffix.lower() == ".bin" or is_ijb(place) or (place.is_file() and is_image_name(place.name)):
        raise UserError(f"{place} gives its images no names: name a folder with a folder for each identity, or a table")
    if layout and (place / layout[2]).exists():
        return finish_reading(read_training_part(place, layout[2], description), description)
    if _is_table(place):
        return finish_reading(read_table_to_search(description, "the gallery"), description)
    if place.is_dir() and not (is_recordio(place) or description.name_pattern):
        _require_names(description)
    data = open_training_set(path, class_depth)
    piles = [name for name in map(str, data.class_names) if _PILE.fullmatch(name)]
    if piles and place.is_dir() and not (is_recordio(place) or description.label or description.name_pattern):
        lines: Lines = {"skip_labels": (description.skip_labels + piles, "or if it is somebody's name, this instead:")}
        lines["# label"] = class_depth, "the level of the folders that are identities"
        raise description.incomplete(f"{piles[0]}/ seems to hold photos of anybody, and not one identity", lines)
    return data


def without_distractors(data: Labelled) -> Labelled:
    """Market-1501 files its false detections under the identity 0000."""
    is_zero = np.array([str(name) == "0" for name in data.class_names])
    files = [os.path.basename(data.images.name(index)) for index in np.flatnonzero(is_zero[data.labels]).tolist()]
    if not (data.numbers_itself and files and all(name.startswith("0000_c") for name in files)):
        return data
    note(f"passed over {len(files):,} distractors, such as {files[0]}")
    return with_classes(data, ~is_zero)


def open_queries(paths: list[Path]) -> tuple[Images, Columns]:
    """Image files, or all the images of one set, or only the queries of a set that has a query and a gallery."""
    if len(paths) == 1 and (paths[0].is_dir() or not is_image_name(paths[0].name)):
        description = describe(paths[0])
        place, layout = description.path, _layout(description)
        if layout and (place / layout[1]).is_dir():
            note(f"{place} has the parts of a re-ID set, so the queries are only those in {layout[1]}/")
            return open_images(paths[0], layout[1])
        if layout and (place / layout[1]).exists():  # MSMT17's list
            found = read_training_part(place, layout[1], description)
        else:
            found = _all_images(paths[0], "the queries", class_depth=1)
        return found.images, named_sightings(found.images, description) | found.columns
    for path in paths:
        if describe(path).path.is_dir() or not is_image_name(path.name):
            raise UserError(f"{path} is no image: name either image files, or one folder or table")
    return ImageFiles("", Names.of(paths)), camera_column(parse_name(path.name)[1] for path in paths)


def open_strangers(path: Path, class_depth: int = 1) -> Labelled:
    """A set of strangers, with any names that it has, by which enrolled or trained ones are recognised."""
    description = describe(path)
    if _layout(description):
        return open_gallery(path, class_depth)
    return finish_reading(_all_images(path, "the strangers", class_depth), description)


def partly_named(images: Images, names: Iterable[str], columns: Columns) -> Labelled:
    """A labelled set in which each image with an empty name is an identity of its own."""
    return Labelled(images, *number_classes(name or f"({index})" for index, name in enumerate(names)), columns)


def _all_images(path: Path, purpose: Literal["the queries", "the strangers"], class_depth: int) -> Labelled:
    description = describe(path)
    place = description.path
    if place.suffix.lower() == ".bin" and place.is_file():
        images = read_bin(place).images
        return partly_named(images, [""] * len(images), Columns())
    if is_recordio(place) or (place.is_file() and kind_of(place)):  # an archive is refused there
        return open_training_set(path)
    if _is_table(place):
        found = read_table_to_search(description, purpose)
        names = ["" if name in JUNK else name for name in map(str, found.class_names)]
        return partly_named(found.images, (names[label] for label in found.labels), found.columns)
    files, columns = open_images(path)
    assert isinstance(files, ImageFiles)
    return partly_named(files, (_name_in(each, description, class_depth) for each in files.paths), columns)


def _layout(description: Description) -> tuple[str, str, str] | None:
    """As `reid_layout`, but two folders with such names as query/ and test/ may also be two among a user's own."""
    place, layout = description.path, reid_layout(description.path, description)
    if not layout or description.query or layout[0].lower() != "train" or (place / layout[0]).exists():
        return layout
    folders, files = look_into(place)
    holds_nothing_else = len(folders) == 2 and not any(map(is_image_name, files))
    return layout if holds_nothing_else and layout[2].lower() == "gallery" else None


def _require_names(description: Description) -> None:
    folders, files = look_into(description.path)
    images = list(filter(is_image_name, files))
    if not (folders or files):
        raise UserError(
            f"{description.path} is empty, so nobody can be named: give each identity a folder of images there"
        )
    if images and not folders and not any(parse_name(name)[0] for name in images):
        hint = f"the name in a file's name: of {images[0]!r}, this takes {images[0].rpartition('.')[0]!r}"
        cause = (
            "if all its images show one identity, put it inside another folder and name that; "
            "otherwise only the files' names can say whom they show"
        )
        raise description.incomplete(cause, {"name_pattern": ("^(?P<identity>.+)[.]", hint)})


def _name_in(path: str, description: Description, class_depth: int) -> str:
    by_folder = folder_label(path, description.label or class_depth)
    by_file = parse_name(path, description.name_pattern)[0]
    return (by_file if description.names_identity else by_folder or by_file) or ""


def _is_table(place: Path) -> bool:
    return not (place.is_dir() or is_recordio(place) or kind_of(place) or is_image_name(place.name))
