"""Queries and a gallery as one validation set."""

import os
from pathlib import Path

import numpy as np

from utils.messages import note

from ..sets import Images, Labelled, Names, QueryGallery, number_classes
from ..shaping import box_of

JUNK = "-1"


def query_and_gallery(source: Path, both: Labelled, num_queries: int) -> QueryGallery:
    """A validation set in which the first `num_queries` images of `both` search the rest."""
    is_junk = np.array([name == JUNK for name in both.class_names])
    identities, cameras = np.where(is_junk[both.labels], -1, both.labels), both.cameras
    uses_cameras = cameras is not None and bool(0 <= cameras.min() < cameras.max())
    if cameras is None or not uses_cameras:
        cause = "all images come from one camera"
        if cameras is None or cameras.min() < 0:
            cause = "not every row or file name gives a camera"
        note(f"{source}: {cause}, so matches count from any camera, unlike in papers on re-identifying people")
        cameras = number_classes(_fingerprint(both.images, index) for index in range(len(identities)))[0]
    names = Names.of(both.class_names)
    return QueryGallery(both.images, num_queries, identities, cameras, uses_cameras, names, both.columns)


def _fingerprint(images: Images, index: int) -> tuple:
    """A key that is equal for a query and its own copy in the gallery."""
    path = images.name(index)
    return os.path.basename(path), os.path.getsize(path) if os.path.exists(path) else -1, *box_of(images, index)
