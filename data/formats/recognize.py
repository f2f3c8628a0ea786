"""Recognises what `--data_path` and `--val_path` point at. A new format gets a line here."""

from pathlib import Path

from utils.errors import UserError

from ..sets import Labelled, ValidationSet
from ..shaping import without_labels
from .archives import require_packed
from .description import Description, describe
from .folders import read_folder
from .ijb import is_ijb, read_ijb
from .recordio import read_recordio
from .reid import read_query_and_gallery, read_training_part, reid_layout
from .several_sets import require_one_set
from .tables.labelled import read_training_table, read_validation_table
from .verification_bin import read_bin


def open_training_set(path: Path, class_depth: int = 1) -> Labelled:
    description = describe(path)
    return without_labels(_read_labelled(description, class_depth), description.skip_labels, path)


def open_validation_set(path: Path, class_depth: int = 1) -> ValidationSet:
    description = describe(path)
    return without_labels(_read_validation_set(description, class_depth), description.skip_labels, path)


def has_query_and_gallery(path: Path) -> bool:
    root = describe(path).path
    layout = reid_layout(root)
    return layout is not None and all((root / part).exists() for part in layout[1:])


def _read_labelled(description: Description, class_depth: int) -> Labelled:
    path = description.path
    if (path.suffix.lower() == ".rec" and path.is_file()) or (path / "train.rec").is_file():
        description.allow_only("RecordIO", "skip_labels")
        return read_recordio(path if path.is_file() else path / "train.rec")
    if not (description.name_pattern and path.is_dir()):
        require_packed(path)
    if is_ijb(path):
        raise UserError(f"{path} holds IJB's pairs of templates, not classes: pass it as --val_path")
    if path.is_dir():
        description.allow_only("a folder", "skip_labels", "name_pattern")
        if layout := reid_layout(path):
            return read_training_part(path, layout[0], description.name_pattern)
        if path.name in ("bounding_box_train", "image_train"):
            return read_training_part(path.parent, path.name, description.name_pattern)
        require_one_set(description, class_depth)
        return read_folder(path, class_depth, description.name_pattern)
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
    if layout := reid_layout(path):
        description.allow_only("a folder", "skip_labels", "name_pattern")
        return read_query_and_gallery(path, *layout[1:], description.name_pattern)
    if path.is_dir() or path.suffix.lower() == ".rec":
        return _read_labelled(description, class_depth)
    require_packed(path)
    return read_validation_table(description)
