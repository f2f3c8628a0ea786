"""Re-identification data sets, which bring their own query and gallery."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..images import ImageFiles
from ..messages import DataError, note
from ..sets import Labelled, Names, QueryGallery, number_cameras, number_classes
from .folders import find_images
from .list_files import entries

LAYOUTS = [  # training, query, gallery
    ("bounding_box_train", "query", "bounding_box_test"),  # Market-1501
    ("image_train", "image_query", "image_test"),  # VeRi-776
    ("list_train.txt", "list_query.txt", "list_gallery.txt"),  # MSMT17
    ("train", "query", "gallery"),
]
JUNK = "-1"
_ID_AND_CAMERA = re.compile(r"(-1|\d+)_c(\d+)")


class _Shot(NamedTuple):
    path: str  # from the root
    identity: str
    camera: str | None


def reid_layout(root: Path) -> tuple[str, str, str] | None:
    """The layout whose query and gallery are there, or whose training part is and has a telling name."""
    for train, query, gallery in LAYOUTS:
        if ((root / query).exists() and (root / gallery).exists()) or (train != "train" and (root / train).exists()):
            return train, query, gallery
    return None


def read_training_part(root: Path, part: str) -> Labelled:
    everything = _read_part(root, part)
    shots = [shot for shot in everything if shot.identity != JUNK]
    if len(shots) < len(everything):
        note(f"{root / part}: passed over {len(everything) - len(shots):,} junk images, of identity -1")
    images = ImageFiles(str(root), Names.pack(shot.path for shot in shots))
    return Labelled(
        images, *number_classes(shot.identity for shot in shots), number_cameras([shot.camera for shot in shots])
    )


def read_query_and_gallery(root: Path, query_part: str, gallery_part: str) -> QueryGallery:
    queries = _read_part(root, query_part)
    shots = queries + _read_part(root, gallery_part)
    identities, _ = number_classes(shot.identity for shot in shots)
    identities[[shot.identity == JUNK for shot in shots]] = -1
    cameras: list[object] = [shot.camera for shot in shots]
    uses_cameras = None not in cameras and len(set(cameras)) > 1
    if not uses_cameras:
        cause = "not every file name gives a camera" if None in cameras else "all images come from one camera"
        note(f"{root}: {cause}, so matches count from any camera, and the scores are not comparable with papers'")
        cameras = [_fingerprint(root / shot.path) for shot in shots]
    images = ImageFiles(str(root), Names.pack(shot.path for shot in shots))
    return QueryGallery(images, len(queries), identities, np.asarray(number_classes(cameras)[0]), uses_cameras)


def _fingerprint(path: Path) -> tuple[str, int]:
    """Equal for a query and its own copy in the gallery."""
    return path.name, path.stat().st_size if path.exists() else -1


def _read_part(root: Path, part: str) -> list[_Shot]:
    if part.endswith(".txt"):
        return _read_msmt17_list(root, part)
    shots = []
    for path in find_images(root / part).paths:
        if match := _ID_AND_CAMERA.match(os.path.basename(path)):
            shots.append(_Shot(f"{part}/{path}", str(int(match[1])), str(int(match[2]))))
        elif "/" in path:
            shots.append(_Shot(f"{part}/{path}", path.split("/")[0], None))
        else:
            raise DataError(f"{root / part / path} has no identity: name it ID_cCAMERA..., or put it in a folder ID/")
    return shots


def _read_msmt17_list(root: Path, part: str) -> list[_Shot]:
    split = "train" if part == "list_train.txt" else "test"
    folder = next((name for name in (split, f"mask_{split}_v2") if (root / name).is_dir()), None)
    if folder is None:
        raise DataError(f"{root} has no folder {split}/ or mask_{split}_v2/ for the images of {part}: unpack it there")
    shots = []
    for path, identity in entries(root / part):
        fields = os.path.basename(path).split("_")
        shots.append(_Shot(f"{folder}/{path}", identity, fields[2] if len(fields) > 3 else None))
    if not shots:
        raise DataError(f"{root / part} lists no images: copy it again")
    return shots
