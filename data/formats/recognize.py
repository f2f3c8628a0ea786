"""Recognises what `--data_path` and `--val_path` point at. A new format gets a line here."""

import os
import re
from pathlib import Path

from utils.errors import UserError

from ..boxes import CroppedImages
from ..checks import queries_without_match
from ..columns import SIGHTINGS, Columns
from ..images import ImageFiles, is_image_name
from ..joining import with_one_spelling
from ..sets import Column, Images, Labelled, QueryGallery, ValidationSet, camera_column
from ..shaping import AnySet, parts_of, without_labels
from .archives import kind_of, require_packed
from .description import Description, describe
from .file_names import parse_name
from .folders import find_images, read_folder
from .ijb import is_ijb, read_ijb
from .recordio import read_recordio
from .reid import read_query_and_gallery, read_training_part, reid_layout
from .several_sets import require_one_set
from .tables.columns import closed_set_lines
from .tables.labelled import read_table_of_images, read_training_table, read_validation_table
from .verification_bin import read_bin

_KEYS_OF_FOLDERS = "skip_labels", "name_pattern", "label", "query", "gallery"


def open_training_set(path: Path, class_depth: int = 1) -> Labelled:
    description = describe(path)
    return finish_reading(_read_labelled(description, class_depth), description)


def open_validation_set(path: Path, class_depth: int = 1) -> ValidationSet:
    description = describe(path)
    found = finish_reading(_read_validation_set(description, class_depth), description)
    if isinstance(found, Labelled | QueryGallery):
        _require_matches(found, description)
    return found


def open_images(path: Path, inside: str = "") -> tuple[ImageFiles | CroppedImages, Columns]:
    """Images that need no labels: all under a folder or its subfolder `inside`, or all that a table lists."""
    description = describe(path)
    place = description.path
    images: ImageFiles | CroppedImages
    if place.is_dir():
        description.allow_only("a folder", *_KEYS_OF_FOLDERS)
        images = find_images(place / inside)
        columns = camera_column(parse_name(name, description.name_pattern)[1] for name in images.paths)
    elif place.suffix.lower() in (".rec", ".bin") or is_image_name(place.name) or kind_of(place):
        raise UserError(f"{place} is neither a folder nor a table: name a folder of images, or a table that lists them")
    else:
        images, columns = read_table_of_images(description)
    columns.source = os.path.abspath(path)
    return images, columns | named_sightings(images, description)


def finish_reading(found: AnySet, description: Description) -> AnySet:
    """Applies `skip_labels`, joins names that are spelt in two ways, and records the set's path for messages."""
    path = description.file or description.path
    found = with_one_spelling(without_labels(found, description.skip_labels, path), path)
    found.columns = found.columns | named_sightings(found.images, description)
    found.columns.source = os.path.abspath(path)
    return found


def named_sightings(images: Images, description: Description) -> Columns:
    """Their column, if a name_pattern takes the sightings from the files' names."""
    if "(?P<sighting>" not in (pattern := description.name_pattern or "") or description.sighting:
        return Columns()
    matches = (re.search(pattern, os.path.basename(images.name(index))) for index in range(len(images)))
    if not (columns := Column(match and (match["sighting"] or None) for match in matches).titled(SIGHTINGS)):
        cause = f"name_pattern finds a sighting in no file's name, such as {os.path.basename(images.name(0))!r}"
        raise UserError(f"{description.file}: {cause}; correct it")
    return columns


def has_query_and_gallery(path: Path) -> bool:
    description = describe(path)
    if description.query is not None:
        return True
    layout = reid_layout(description.path)
    return layout is not None and all((description.path / part).exists() for part in layout[1:])


def is_recordio(path: Path) -> bool:
    return (path.suffix.lower() == ".rec" and path.is_file()) or (path / "train.rec").is_file()


def _require_matches(found: Labelled | QueryGallery, description: Description) -> None:
    without, count = queries_without_match(found)
    if count and 2 * without <= count:
        return
    cause = f"{without:,} of its {count:,} queries have no match, so its scores would mean little"
    is_table = description.path.is_file() and isinstance(parts_of(found.images)[0], ImageFiles | CroppedImages)
    if is_table and isinstance(found, Labelled) and (lines := closed_set_lines(description)):
        raise description.incomplete(f"{cause}, unless they search the training rows", lines)
    way_out = (
        "check its labels, cameras and sightings, or say with query and gallery in a .toml which images search which"
    )
    raise UserError(f"{description.path}: {cause}; {way_out}")


def _read_labelled(description: Description, class_depth: int) -> Labelled:
    path = description.path
    if is_recordio(path):
        description.allow_only("RecordIO", "skip_labels")
        return read_recordio(path if path.is_file() else path / "train.rec")
    if not (description.name_pattern and path.is_dir()):
        require_packed(path)
    if is_ijb(path):
        raise UserError(f"{path} holds IJB's pairs of templates, not classes: pass it as --val_path")
    if path.is_dir():
        description.allow_only("a folder", *_KEYS_OF_FOLDERS)
        if layout := reid_layout(path, description):
            return read_training_part(path, layout[0], description)
        if path.name in ("bounding_box_train", "image_train"):
            return read_training_part(path.parent, path.name, description)
        require_one_set(description, class_depth)
        return read_folder(description, class_depth)
    if path.suffix.lower() == ".bin":
        raise UserError(f"{path} holds pairs, not classes: pass it as --val_path")
    return read_training_table(description)


def _read_validation_set(description: Description, class_depth: int) -> ValidationSet:
    path = description.path
    if path.suffix.lower() == ".bin" and path.is_file():
        description.allow_only("a .bin of pairs")
        return read_bin(path)
    if is_ijb(path):
        description.allow_only("an IJB root")
        return read_ijb(path)
    if layout := reid_layout(path, description):
        description.allow_only("a folder", *_KEYS_OF_FOLDERS)
        return read_query_and_gallery(description, *layout[1:])
    if path.is_dir() or path.suffix.lower() == ".rec":
        return _read_labelled(description, class_depth)
    require_packed(path)
    return read_validation_table(description)
