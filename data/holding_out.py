"""--hold_out: choosing identities that no training has seen."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np

from utils.errors import UserError
from utils.messages import note, warn

from .identities import Comparison, Identities, is_number, linked_classes, loosely, own_names
from .sets import Labelled
from .shaping import with_classes


@dataclass
class Split:
    train: Labelled
    held_out: Labelled
    set_aside: list[str]  # the classes that are in neither, because they may be held-out identities once more

    @classmethod
    def of(cls, data: Labelled, held: np.ndarray, out: np.ndarray) -> "Split":
        """Splits by two masks [C]: the classes that are validated on, and those that are kept from training."""
        aside = [str(data.class_names[label]) for label in np.flatnonzero(out & ~held).tolist()]
        return cls(with_classes(data, ~(out | held)), replace(with_classes(data, held), across_cameras=True), aside)


def hold_out(data: Labelled, count: int, trained: Sequence[Identities] = ()) -> Split:
    """Takes `count` identities out of training, and avoids those in `trained`, which the weights have seen."""
    sizes = np.bincount(data.labels, minlength=len(data.class_names))
    usable = np.flatnonzero(sizes > 1)
    most = min(len(usable), len(sizes) - 2)
    if not 2 <= count <= most:
        cause = (
            f"the data has {len(sizes):,} identities, {len(usable):,} with two images or more, and training needs two"
        )
        raise UserError(f"--hold_out {count}: {cause}; " + (f"choose from 2 to {most:,}" if most > 1 else "drop it"))

    groups = linked_classes(data)  # [C] classes that share an image are one identity
    seen, same_number = seen_classes(data, trained)
    seen = np.isin(groups, groups[seen])
    order = by_name_hash(data, usable[~seen[usable]])
    order = order[np.lexsort([np.bincount(groups)[groups[order]], same_number[order]])]  # the clearest cases first
    order = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    names = loosely(own_names(data.class_names, data.set_names)) if data.set_names else []  # one set has no namesakes
    order = _one_of_each_name(names, order) if names else order
    if len(order) < count:
        raise _too_few(data, count, len(order), seen)
    held = np.zeros(len(sizes), bool)
    held[order[:count]] = True

    namesakes = _namesakes(names, held) if names else held
    out = np.isin(groups, groups[held | (namesakes & ~seen)])
    if np.count_nonzero(~out) < 2:
        cause = "the classes that share no image and no name with those are fewer than the two that training needs"
        raise UserError(f"--hold_out {count}: {cause}; lower it, or list each image once")
    split = Split.of(data, held, out)
    if split.set_aside:
        note(
            f"--hold_out also keeps {len(split.set_aside):,} classes from training, such as {split.set_aside[0]!r}, "
            "because they share images or a name with held-out ones"
        )
    if doubtful := np.count_nonzero(held & same_number):
        warn(
            f"{doubtful:,} held-out identities have numbers that --pretrained was trained on, but no image of its "
            "sets, so they are taken for others; if they are the same individuals, the scores will be too high"
        )
    return split


def seen_classes(data: Labelled, trained: Sequence[Identities]) -> tuple[np.ndarray, np.ndarray]:
    """[C] which classes may have been trained on; and which have nothing but the number of one that was."""
    seen, same_number = np.zeros((2, len(data.class_names)), bool)
    for known in trained:
        maybe, numbered = Comparison(data, known).doubts()
        seen, same_number = seen | maybe, same_number | numbered
    return seen, same_number


def by_name_hash(data: Labelled, labels: np.ndarray) -> np.ndarray:
    """`labels` in the order in which classes are held out, which is the same for all seeds."""
    names = own_names(data.class_names, data.set_names)
    digests = b"".join(blake2b(os.fsencode(names[label]), digest_size=8).digest() for label in labels.tolist())
    return labels[np.argsort(np.frombuffer(digests, ">u8"), kind="stable")]


def _one_of_each_name(names: list[str], labels: np.ndarray) -> np.ndarray:
    """One individual under two labels would be scored as their own impostor. Sets share numbers by chance, though."""
    first: dict[object, int] = {}
    for label in labels.tolist():
        first.setdefault(label if is_number(names[label]) else names[label], label)
    return np.fromiter(first.values(), np.int64)


def _namesakes(names: list[str], held: np.ndarray) -> np.ndarray:
    """[C] which classes have a held-out one's name, in whichever of the joined sets."""
    taken = {names[label] for label in np.flatnonzero(held).tolist()}
    return np.array([name in taken for name in names])


def _too_few(data: Labelled, count: int, left: int, seen: np.ndarray) -> UserError:
    lower = f"lower it to {left:,}, " if left > 1 else ""
    if not seen.any():
        cause = f"so many classes share images or names that only {left:,} identities are left"
        return UserError(f"--hold_out {count}: {cause}; {lower}list each image once, or use --val_path in its place")
    example = str(data.class_names[int(seen.argmax())])
    return UserError(
        f"--hold_out {count}: the weights of --pretrained have seen {np.count_nonzero(seen):,} of these identities, by "
        f"their images or their names, such as {example!r}, which leaves {left:,} to validate on; {lower}add unseen "
        "identities (an audit keeps the held-out ones with --keep_unknown), or use --val_path in its place"
    )
