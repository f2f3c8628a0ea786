"""A score on images that the weights were trained on flatters them."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from utils.errors import UserError
from utils.messages import note, warn

from .identities import Identities, compare
from .images import ImageFiles
from .sets import Labelled, Pairs, QueryGallery, ValidationSet, image_checksums, number_classes

MOST_OVERLAP = 0.01  # of the queries; public sets have a few copies


def require_unseen(
    sets: Mapping[str, ValidationSet], trained: Sequence[Identities], allow_overlap: bool, shared_names: str | None
) -> None:
    for name, data in sets.items() if trained else ():
        checksums = image_checksums(data.images)
        is_trained = np.any([each.have(checksums) for each in trained], axis=0)
        queries = is_trained[: data.num_queries] if isinstance(data, QueryGallery) else is_trained
        count = min(len(queries), round(queries.sum() / min(each.share for each in trained)))
        example = data.images.name(int(queries.argmax()))
        cause = f"{count:,} of the {len(queries):,} queries of the validation set {name} are training images"
        if count <= MOST_OVERLAP * len(queries):
            if count:
                note(f"{cause}, such as {example}")
            if not (isinstance(data, QueryGallery) and is_trained[data.num_queries :].all()):  # a closed set
                _note_shared_identities(name, data, trained, shared_names)
        elif allow_overlap:
            warn(f"{cause}, such as {example}, so its scores are too high")
        else:
            way_out = "name other images with --val_path, or pass --allow_overlap if this is meant"
            raise UserError(f"{cause}, such as {example}, so its scores would be too high: {way_out}")


def _note_shared_identities(
    name: str, data: ValidationSet, trained: Sequence[Identities], shared_names: str | None
) -> None:
    if isinstance(data, Pairs) and isinstance(data.images, ImageFiles):
        folders = (os.path.basename(os.path.dirname(path)) for path in data.images.paths)
        data = Labelled(data.images, *number_classes(folder or "(no folder)" for folder in folders))
    if isinstance(data, QueryGallery) and data.class_names:
        data = Labelled(data.images, data.identities + 1, ["(junk)", *data.class_names])
    if isinstance(data, Labelled) and (shared := np.any(compare(data, trained, shared_names), axis=0)).any():
        note(
            f"{shared.sum():,} identities of the validation set {name} share a name or an image with training, such as "
            f"{str(data.class_names[int(shared.argmax())])!r}; if they are the same, its scores are too high"
        )
