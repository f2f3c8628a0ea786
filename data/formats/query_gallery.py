"""Queries and a gallery as one validation set."""

import os
from pathlib import Path
from typing import NamedTuple

from utils.messages import note

from ..images import ImageFiles
from ..sets import Names, QueryGallery, number_classes

JUNK = "-1"


class Shot(NamedTuple):
    path: str  # from the set's root, or absolute
    identity: str
    camera: str | None


def query_and_gallery(source: Path, queries: list[Shot], gallery: list[Shot]) -> QueryGallery:
    shots = queries + gallery
    identities, names = number_classes(shot.identity for shot in shots)
    identities[[shot.identity == JUNK for shot in shots]] = -1
    images = ImageFiles(str(source if source.is_dir() else source.parent), Names.pack(shot.path for shot in shots))
    cameras: list[object] = [shot.camera for shot in shots]
    uses_cameras = None not in cameras and len(set(cameras)) > 1
    if not uses_cameras:
        cause = "not every file name gives a camera" if None in cameras else "all images come from one camera"
        note(f"{source}: {cause}, so matches count from any camera, and the scores are not comparable with papers'")
        cameras = [_fingerprint(images.name(index)) for index in range(len(shots))]
    return QueryGallery(images, len(queries), identities, number_classes(cameras)[0], uses_cameras, names)


def _fingerprint(path: str) -> tuple[str, int]:
    """Equal for a query and its own copy in the gallery."""
    return os.path.basename(path), os.path.getsize(path) if os.path.exists(path) else -1
