"""--hold_out: choosing identities that no training has seen."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np

from utils.errors import UserError
from utils.messages import note

from .identities import Identities, Known, compare, first_equal, groups_of, loosely, own_names
from .reading import READING
from .sets import Labelled, distinct_in_each, image_checksums, sightings_in
from .shaping import encoded_image, with_classes, with_images


@dataclass
class Split:
    train: Labelled
    held_out: Labelled
    set_aside: list[str]  # the classes that are in neither, because they may be held-out identities once more

    @classmethod
    def of(cls, data: Labelled, held: np.ndarray, out: np.ndarray) -> "Split":
        """Splits by two masks [C]: the classes that are validated on, and those that are kept from training."""
        aside = [str(data.class_names[label]) for label in np.flatnonzero(out & ~held).tolist()]
        held_out = replace(with_classes(data, held), across_cameras=True)
        return cls(with_classes(data, ~(out | held)), held_out if READING.get().lenient else _once(held_out), aside)


def _once(data: Labelled) -> Labelled:
    """Without further copies of an image in its class, as joined sets bring them. Each would be a perfect match."""
    checksums = image_checksums(data.images)
    firsts = first_equal(zip(data.labels.tolist(), checksums.tolist(), strict=True))
    suspects = np.flatnonzero((firsts != np.arange(len(firsts))) & (checksums != 0)).tolist()
    copies = [i for i in suspects if encoded_image(data.images, i) == encoded_image(data.images, int(firsts[i]))]
    if not copies:
        return data
    note(f"{len(copies):,} held-out images are copies, and aren't scored, such as {data.images.name(copies[0])}")
    return with_images(data, np.setdiff1d(np.arange(len(firsts)), copies))


def hold_out(data: Labelled, count: int, trained: Sequence[Identities] = (), shared_names: str | None = None) -> Split:
    """Takes `count` identities out of training, and avoids those in `trained`, which the weights have seen."""
    sizes = np.bincount(data.labels, minlength=len(data.class_names))
    if (sightings := sightings_in(data.columns)) is not None:  # a score needs a match from another one
        sizes = distinct_in_each(data.labels, sightings)
    usable, what = np.flatnonzero(sizes > 1), "images" if sightings is None else "sightings"
    if not 2 <= count <= (most := len(usable) - 2):
        cause = f"{len(usable):,} of the {len(sizes):,} identities have two {what} or more, and training needs two such"
        raise UserError(f"--hold_out {count}: {cause}; " + (f"choose from 2 to {most:,}" if most > 1 else "drop it"))

    # Of the classes that may be one identity, one is held out, and the others are set aside.
    groups = groups_of(data, loosely(own_names(data.class_names, () if shared_names == "apart" else data.set_names)))
    known = compare(data, trained, shared_names)
    seen = np.isin(groups, groups[np.any(known, axis=0)])
    order = by_name_hash(data, usable[~seen[usable]])
    order = order[np.argsort(np.bincount(groups)[groups[order]], kind="stable")]  # the clearest cases first
    order = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    if len(order) < count:
        raise _too_few(data, count, len(order), known)
    held, out = np.isin(np.arange(len(sizes)), order[:count]), np.isin(groups, groups[order[:count]])
    if np.count_nonzero(~out[usable]) < 2:
        cause = "fewer than two classes of several images share no image and no name with those, and training needs two"
        raise UserError(f"--hold_out {count}: {cause}; lower it, or list each image once")
    split = Split.of(data, held, out)
    if split.set_aside:
        note(
            f"--hold_out also keeps {len(split.set_aside):,} classes from training, such as {split.set_aside[0]!r}, "
            "because they share images or a name with held-out ones"
        )
    return split


def by_name_hash(data: Labelled, labels: np.ndarray) -> np.ndarray:
    """`labels` in the order in which classes are held out, which is the same for all seeds."""
    names = own_names(data.class_names, data.set_names)
    digests = b"".join(blake2b(os.fsencode(names[label]), digest_size=8).digest() for label in labels.tolist())
    return labels[np.argsort(np.frombuffer(digests, ">u8"), kind="stable")]


def _too_few(data: Labelled, count: int, left: int, known: Known) -> UserError:
    lower, seen = f"lower it to {left:,}, " if left > 1 else "", np.any(known, axis=0)
    if not seen.any():
        cause = f"so many classes share images or names that only {left:,} identities are left"
        return UserError(f"--hold_out {count}: {cause}; {lower}list each image once, or use --val_path in its place")
    if not known.by_image[seen].all() or data.set_names:
        lower += "pass --shared_names apart if equal names or numbers are different individuals, "
    return UserError(
        f"--hold_out {count}: the weights of --pretrained have seen {np.count_nonzero(seen):,} of these identities, by "
        f"their images or their names, such as {str(data.class_names[int(seen.argmax())])!r}, which leaves {left:,} to "
        f"validate on; {lower}add unseen identities (an audit keeps the held-out ones with --keep_unknown), or use "
        "--val_path in its place"
    )
