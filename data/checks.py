"""Signs that a set has been misread, or that validation would flatter the model."""

import filecmp
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .identities import Comparison, Identities
from .sets import Images, Labelled, Pairs, QueryGallery, Templates, ValidationSet, image_keys

_MOST_COMPARED = 100_000  # files


def describe_labels(data: Labelled) -> str:
    counts, last = np.bincount(data.labels), len(data.class_names) - 1
    examples = ", ".join(repr(str(data.class_names[i])) for i in sorted({0, min(1, last), last // 2, last}))
    sizes = f"{counts.min():,} images at least, {np.median(counts):,g} at the median and {counts.max():,} at most"
    return f"{data.source or 'the set'}, such as {examples}; a class has {sizes}"


def label_warnings(data: Labelled) -> Iterator[str]:
    counts = np.bincount(data.labels)
    if (singles := np.count_nonzero(counts == 1)) >= 0.8 * len(counts):
        yield f"{singles:,} of the {len(counts):,} classes have one image: are the labels row numbers or file names?"
    largest, share = int(counts.argmax()), counts.max() / counts.sum()
    times = counts.max() / np.median(np.delete(counts, largest)) if len(counts) > 1 else 1
    if (share >= 0.2 and times >= 2.5) or (share >= 0.05 and times >= 20):
        yield (
            f"the label {str(data.class_names[largest])!r} holds {share:.0%} of the images; "
            "if it means unidentified, drop it with skip_labels in a .toml"
        )


def queries_without_match(data: Labelled | QueryGallery) -> tuple[int, int]:
    """The number of queries with no gallery image of their identity from another camera, and of all queries."""
    if isinstance(data, Labelled):
        identities, cameras, queries, gallery = data.labels, data.ranking_cameras(), slice(None), slice(None)
    else:
        identities, cameras, gallery = data.identities, data.cameras, slice(data.num_queries, None)
        queries = np.flatnonzero(identities[: data.num_queries] >= 0)  # type: ignore[assignment]
    cameras = np.arange(len(identities)) if cameras is None else cameras
    views = identities.astype(np.int64) * (int(cameras.max()) + 1) + cameras

    def in_the_gallery(keys: np.ndarray) -> np.ndarray:
        ascending = np.sort(keys[gallery])
        return ascending.searchsorted(keys[queries], "right") - ascending.searchsorted(keys[queries])

    matches = in_the_gallery(identities) - in_the_gallery(views)
    return int(np.count_nonzero(matches == 0)), len(matches)


def overlap_warnings(train: Labelled, name: str, validation: ValidationSet) -> Iterator[str]:
    if isinstance(validation, Templates):  # its files and its numbers say nothing of who is shown
        return
    images = _shared_images(train.images, validation.images)
    if isinstance(validation, QueryGallery):
        gallery = range(validation.num_queries, len(validation.images))
        if images and images == list(map(validation.images.name, gallery)):  # a closed set, which is meant to be so
            return
    if images:
        yield (
            f"{len(images):,} images of the validation set {name} are also trained on, such as {images[0]}, "
            "so its scores will be too high"
        )
    yield from identity_warnings(train.class_names, name, validation)


def identity_warnings(trained: Iterable[object], name: str, validation: ValidationSet) -> Iterator[str]:
    if isinstance(validation, Templates):
        return
    if isinstance(validation, Pairs):
        paths = map(validation.images.name, range(len(validation.images)))
        theirs = {os.path.basename(os.path.dirname(path)) for path in paths}
    else:
        theirs = set(map(str, validation.class_names or ()))
    if shared := [each for each in map(str, trained) if each in theirs]:
        yield (
            f"training and the validation set {name} share the names of {len(shared):,} identities, such as "
            f"{shared[0]!r}; if they are the same individuals, its scores will be too high"
        )


def seen_warnings(trained: Sequence[Identities], name: str, validation: ValidationSet) -> Iterator[str]:
    """Warns of validation identities whose images were trained on. Pairs and templates name no identities."""
    if isinstance(validation, QueryGallery):
        identities = validation.identities + 1  # junk is class 0
        validation = Labelled(validation.images, identities, range(int(identities.max()) + 1))
    if not isinstance(validation, Labelled):
        return
    if seen := np.count_nonzero(np.any([Comparison(validation, each).sharing for each in trained], axis=0)):
        cause = f"the weights were trained on images of {seen:,} identities of the validation set {name}"
        yield f"{cause}, so its scores will be too high"


def _shared_images(train: Images, validation: Images) -> list[str]:
    """The validation images that are training images, or copies of those under the same name."""
    ours, theirs = image_keys(train), image_keys(validation)
    suspects = np.flatnonzero(np.isin(ours[:, 1], theirs[:, 1]) & (ours[:, 1] != 0))
    if len(suspects) > _MOST_COMPARED:  # names such as 1.jpg, so their folders must be equal too
        suspects = suspects[np.isin(ours[suspects, 0], theirs[:, 0])][:_MOST_COMPARED]
    alike: dict[tuple[str, int], list[str]] = {}
    for path in map(train.name, suspects.tolist()):
        alike.setdefault(_name_and_size(path), []).append(path)

    def is_shared(path: str) -> bool:
        # Of many uncompressed files with one name and size, only that in a folder of the same name is read.
        others, folder = alike.get(_name_and_size(path), []), os.path.basename(os.path.dirname(path))
        others = others if len(others) < 4 else [o for o in others if os.path.basename(os.path.dirname(o)) == folder]
        return any(
            o == path or (os.access(o, os.R_OK) and os.access(path, os.R_OK) and filecmp.cmp(o, path, False))
            for o in others
        )

    return list(filter(is_shared, map(validation.name, range(len(validation))))) if alike else []


def _name_and_size(path: str) -> tuple[str, int]:
    """A file's name and size. A record is no file, so it gives its whole name and -1."""
    return (os.path.basename(path), os.path.getsize(path)) if os.path.isfile(path) else (path, -1)
