"""Re-identification data sets, which bring their own query and gallery."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from utils.errors import UserError
from utils.messages import note

from ..images import ImageFiles
from ..sets import Labelled, Names, QueryGallery, camera_column, number_classes
from .description import FOLDER, Description
from .file_names import MARKET, disagreement, list_folder, parse_name, pattern_for, recurring_folders
from .folders import WHICH_FOLDERS, find_images, folder_label
from .query_gallery import JUNK, query_and_gallery
from .tables.labelled import read_training_table

LAYOUTS = [  # training, query, gallery
    ("bounding_box_train", "query", "bounding_box_test"),  # Market-1501
    ("image_train", "image_query", "image_test"),  # VeRi-776
    ("list_train.txt", "list_query.txt", "list_gallery.txt"),  # MSMT17
    ("train", "query", "gallery"),
    ("train", "probe", "gallery"),
    ("train", "query", "test"),  # LTCC
]


class Shot(NamedTuple):
    path: str  # from the set's root
    identity: str
    camera: str | None


def reid_layout(root: Path, described: Description | None = None) -> tuple[str, str, str] | None:
    """The names of a re-ID root's training, query and gallery parts, or None if `root` is no such root."""
    if not (os.path.isdir(root) and os.access(root, os.R_OK)):
        return None
    parts = {part for layout in LAYOUTS for part in layout}
    names = [entry.name for entry in list_folder(root) if entry.name.lower() in parts]
    entries = {name.lower(): name for name in sorted(names)}
    if described and isinstance(described.query, str) and isinstance(described.gallery, str):
        train = next((entries[layout[0]] for layout in LAYOUTS if layout[0] in entries), "train")
        return train, described.query, described.gallery
    for train, query, gallery in LAYOUTS:
        if (query in entries and gallery in entries) or (train != "train" and train in entries):
            return entries.get(train, train), entries.get(query, query), entries.get(gallery, gallery)
    return None


def read_training_part(root: Path, part: str, description: Description) -> Labelled:
    if not (root / part).exists():
        raise UserError(f"{root} has no {part} to train on: pass it as --val_path, and name the training images apart")
    everything, source = _read_part(root, part, description)
    shots = [shot for shot in everything if shot.identity != JUNK]
    if len(shots) < len(everything):
        note(f"{root / part}: passed over {len(everything) - len(shots):,} junk images, of identity -1")
    return _labelled(root, shots, source)


def read_query_and_gallery(description: Description, query_part: str, gallery_part: str) -> QueryGallery:
    root = description.path
    parts = [_read_part(root, part, description)[0] for part in (query_part, gallery_part)]
    if len({"/" in part[0].path.partition("/")[2] for part in parts}) > 1:  # a folder 0007/ is the files' 7
        parts = [[s._replace(identity=s.identity.lstrip("0") or "0") for s in part] for part in parts]
    found = query_and_gallery(root, _labelled(root, parts[0] + parts[1]), len(parts[0]))
    # MSMT17 numbers its training and its test identities apart, so their names say nothing of an overlap.
    return replace(found, class_names=None) if query_part.endswith(".txt") else found


def _labelled(root: Path, shots: list[Shot], source: str = "") -> Labelled:
    images = ImageFiles(str(root), Names.pack(shot.path for shot in shots))
    cameras = camera_column(shot.camera for shot in shots)
    return Labelled(images, *number_classes(shot.identity for shot in shots), cameras, source, numbers_itself=True)


def _read_part(root: Path, part: str, description: Description) -> tuple[list[Shot], str]:
    """The images of one part, and a phrase that says where their identities come from."""
    if part.endswith(".txt"):
        return _read_msmt17_list(root, part), part
    pattern, label = description.name_pattern, description.label
    paths = list(find_images(root / part).paths)
    folders = [folder_label(path, label or 1) for path in paths]
    identities, cameras = zip(*(parse_name(path, pattern) for path in paths), strict=True)
    if not (label or description.names_identity) and (cause := recurring_folders(set(map(os.path.dirname, paths)))):
        raise description.incomplete(f"in {part}/, {cause}", {"label": WHICH_FOLDERS})
    # Where folders and names agree, Market's names spell the identity, and otherwise the folders do.
    by_name = bool(pattern) or any(MARKET.match(name) and "_c" in name for name in map(os.path.basename, paths))
    by_name = by_name and not label
    has_folders = all(folders) and len(set(folders)) > 1
    if not (pattern or label) and has_folders and (cause := disagreement(folders, identities)):
        may_number_shots = len(set(zip(folders, identities, strict=True))) == len(paths)
        by_name = by_name and not (may_number_shots and disagreement(folders, cameras))
        way_out = f'to choose, pass a .toml with path, and name_pattern or label = "{FOLDER}"'
        note(f"{root / part}: {cause}, and the {'names' if by_name else 'folders'} are believed; {way_out}")
    shots = []
    for path, folder, named, camera in zip(paths, folders, identities, cameras, strict=True):
        if description.names_identity and named is None:
            raise UserError(f"{root / part / path} does not match the name_pattern: change one of them")
        if not (identity := (named or folder) if by_name else (folder or named)):
            cause = f"{part}/{path} lies in no identity's folder, and is not named ID_cCAMERA..."
            raise description.incomplete(cause, {"name_pattern": pattern_for(path)})
        shots.append(Shot(f"{part}/{path}", identity, camera))
    return shots, f"the {'file' if (by_name and any(identities)) or not any(folders) else 'folder'} names in {part}/"


def _read_msmt17_list(root: Path, part: str) -> list[Shot]:
    split = "train" if part.lower() == "list_train.txt" else "test"
    folder = next((name for name in (split, f"mask_{split}_v2") if (root / name).is_dir()), None)
    if folder is None:
        raise UserError(f"{root} has no folder {split}/ or mask_{split}_v2/ for the images of {part}: unpack it there")
    listed, shots = read_training_table(Description(root / part, images=folder, label=2)), []
    for index, label in enumerate(listed.labels):
        path = os.path.relpath(listed.images.name(index), root)
        fields = os.path.basename(path).split("_")
        shots.append(Shot(path, str(listed.class_names[label]), fields[2] if len(fields) > 3 else None))
    return shots
