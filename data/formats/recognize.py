"""Recognises what `--data_path` and `--val_path` point at. A new format gets a line here."""

from pathlib import Path

from ..messages import DataError
from ..sets import Labelled, ValidationSet
from .folders import read_folder
from .lfw import is_pairs_file, read_pairs
from .list_files import read_list_file
from .recordio import read_recordio
from .reid import read_query_and_gallery, read_training_part, reid_layout
from .verification_bin import read_bin


def open_training_set(path: Path, class_depth: int = 1) -> Labelled:
    _require(path)
    if path.suffix == ".rec" and path.is_file():
        return read_recordio(path)
    if (path / "train.rec").is_file():
        return read_recordio(path / "train.rec")
    if layout := reid_layout(path):
        return read_training_part(path, layout[0])
    if path.name in ("bounding_box_train", "image_train"):
        return read_training_part(path.parent, path.name)
    if path.is_dir():
        return read_folder(path, class_depth)
    if path.suffix == ".bin":
        raise DataError(f"{path} holds pairs, not classes: pass it as --val_path")
    return read_list_file(path)


def open_validation_set(path: Path, class_depth: int = 1) -> ValidationSet:
    _require(path)
    if path.suffix == ".bin" and path.is_file():
        return read_bin(path)
    if path.suffix.lower() in (".txt", ".csv", ".tsv") and path.is_file() and is_pairs_file(path):
        return read_pairs(path)
    if layout := reid_layout(path):
        return read_query_and_gallery(path, *layout[1:])
    return open_training_set(path, class_depth)


def has_query_and_gallery(path: Path) -> bool:
    layout = reid_layout(path)
    return layout is not None and all((path / part).exists() for part in layout[1:])


def _require(path: Path) -> None:
    try:
        path.stat()
    except OSError as error:
        raise DataError(f"{path} can't be opened ({error.strerror}): check the path") from None
