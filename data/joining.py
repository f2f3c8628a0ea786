"""Several sets as one, and several classes as one where they are one identity."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from utils.errors import UserError
from utils.messages import note

from .columns import joined_columns
from .identities import first_equal, groups_of, is_number, loosely, own_names, repeated
from .reading import READING, are_the_same
from .sets import Labelled, Names, QueryGallery, image_checksums
from .shaping import AnySet, JoinedImages


def join_sets(sets: Sequence[Labelled], paths: Sequence[Path]) -> Labelled:
    """A class is then called SET/NAME, after the first set that has its identity. The cameras stay apart."""
    if len(sets) == 1:
        return sets[0]
    prefixes = distinct_names(paths)
    named, sizes = list(zip(prefixes, sets, strict=True)), [len(each.class_names) for each in sets]
    labels = [each.labels + sum(sizes[:number]) for number, each in enumerate(sets)]
    data = Labelled(
        JoinedImages([each.images for each in sets]),
        np.concatenate(labels),
        Names.pack(f"{prefix}/{name}" for prefix, each in named for name in each.class_names),
        joined_columns([each.columns for each in sets], list(map(len, labels)), prefixes),
        "; ".join(f"{each.source} ({prefix})" for prefix, each in named),
        set_names=[*prefixes, *(f"{prefix}/{name}" for prefix, each in named for name in each.set_names)],
        numbers_itself=any(each.numbers_itself for each in sets),
    )
    if READING.get().lenient:
        return data

    namesakes, stays_apart = namesakes_in(sets, paths)
    checksums = np.concatenate([_unique_images(each) for each in sets]) * ~stays_apart[data.labels]
    first = groups_of(data, namesakes.tolist(), checksums)
    return _merged(data, first, "share a name or an image with another set's")


def namesakes_in(sets: Sequence[Labelled], paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """[C] over all the sets: the first class that each is by its name; and which stay apart, as RecordIO's do."""
    names = [name for each in sets for name in own_names(each.class_names, each.set_names)]
    set_of = np.arange(len(sets)).repeat([len(each.class_names) for each in sets])
    stays_apart = np.array([each.numbers_itself for each in sets])[set_of] & list(map(is_number, names))
    if READING.get().shared_names == "same" and stays_apart.any():
        note(f"{paths[set_of[stays_apart.argmax()]]} numbers its identities itself, so they stay apart from others")
    first = first_equal(place if stays_apart[place] else name for place, name in enumerate(loosely(names)))
    if len(shared := np.flatnonzero(set_of[first] != set_of)):
        both = f"{paths[set_of[first[shared[0]]]]} and {paths[set_of[shared[0]]]}"
        if are_the_same(f"{both} both have the name {names[shared[0]]!r} (shared names: {len(shared):,})"):
            return first, stays_apart
    return np.arange(len(names)), stays_apart


def _unique_images(data: Labelled) -> np.ndarray:
    """The checksums, with 0 for an image that its own set repeats. A placeholder must not make a class of several."""
    checksums = image_checksums(data.images)
    return np.where(np.isin(checksums, repeated(checksums)), 0, checksums)


def with_one_spelling(data: AnySet, source: object) -> AnySet:
    """Names such as Ada and ada, or 7 and 007, as one class."""
    if not isinstance(data, Labelled | QueryGallery) or not data.class_names:
        return data
    if READING.get().lenient or READING.get().shared_names == "apart":
        return data
    cause = f"differ from a name in {source} only in letter case, Unicode form or leading zeros"
    return _merged(data, first_equal(loosely(data.class_names)), f"{cause}; --shared_names apart prevents that")


def _merged(data: AnySet, first: np.ndarray, cause: str) -> AnySet:
    """Class c becomes a part of class `first[c]`."""
    assert isinstance(data, Labelled | QueryGallery)
    stays, names = first == np.arange(len(first)), Names.of(data.class_names or ())
    if stays.all():
        return data
    one = int(stays.argmin())
    note(f"{names[one]!r} joins {names[first[one]]!r}, as do all {(~stays).sum():,} that {cause}")
    labels = np.where(data.labels < 0, -1, (np.cumsum(stays, dtype=np.int32) - 1)[first][data.labels])
    field = "labels" if isinstance(data, Labelled) else "identities"
    return replace(data, class_names=names.chosen(stays), **{field: labels})  # type: ignore[arg-type, return-value]


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """Each path's last part, with as many folders before it as tell them all apart."""
    resolved = [path.resolve() for path in paths]
    for path in resolved:
        if resolved.count(path) > 1:
            raise UserError(f"--data_path names {path} twice: name it once")
    parts, depth = [Path(os.path.abspath(path)).parts for path in paths], 1
    while len({each[-depth:] for each in parts}) < len(parts):
        depth += 1
    return ["/".join(each[-depth:]) for each in parts]
