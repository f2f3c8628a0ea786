"""Who is who.

Two classes are one identity if they share an image, or if their names are equal apart from letter case, Unicode form
and leading zeros. Most sets count from 0, so an equal number in another set leaves a doubt. `shared_names` settles it:
with "same" such a number counts as a name, and with "apart" no name counts between sets.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from .sets import Labelled, Names, image_checksums

MOST_CLASSES = 10  # an image in more classes is a placeholder, such as "not found", and shows nobody
_ZEROS = re.compile(r"((?:^|/)[^\d/]*)0+(?=\d)")  # of the first number only, since 1.05 is not 1.5


@dataclass
class Identities:
    """Who is in a set, in a form that can be stored."""

    names: Names  # [C]
    set_names: Sequence[str] = ()  # as in Labelled
    checksums: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # [M] of their images, ascending
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # [M]
    share: float = 1.0  # of their images, if `checksums` are a random sample

    @classmethod
    def of(cls, data: Labelled) -> "Identities":
        return cls(Names.of(data.class_names), data.set_names, *_telling(image_checksums(data.images), data.labels))

    @classmethod
    def nameless(cls, checksums: np.ndarray, share: float = 1.0) -> "Identities":
        """As an export stores them."""
        return cls(Names.pack([""]), (), checksums, np.zeros(len(checksums), np.int32), share)

    def have(self, checksums: np.ndarray) -> np.ndarray:
        """[N] which of those images are theirs."""
        return self.checksums.searchsorted(checksums, "right") > self.checksums.searchsorted(checksums)

    def beyond(self, later: "Identities") -> "Identities | None":
        """What `later` does not repeat, so that a run which is resumed or fine-tuned on one set stores it once."""
        if not np.array_equal(self.names.text, later.names.text):
            return self
        rest = ~later.have(self.checksums)
        return replace(self, checksums=self.checksums[rest], labels=self.labels[rest]) if rest.any() else None


class Known(NamedTuple):
    """Which of a set's classes are known identities. These are masks [C], and no class is in two."""

    by_image: np.ndarray
    by_name: np.ndarray
    in_doubt: np.ndarray  # they have only a known one's number


def compare(data: Labelled, known: Sequence[Identities], shared_names: str | None = None) -> Known:
    by_image, by_name, is_doubtful = np.zeros((3, len(data.class_names)), bool)
    for each in known:
        by_image[_shared_images(data, each)[0]] = True
    if shared_names != "apart" and known and not by_image.all():
        theirs = {name for each in known for name in _keys(each.names, each.set_names)}
        for label, name in enumerate(_keys(data.class_names, data.set_names)):
            if name in theirs:
                (by_name if shared_names or not is_number(name) else is_doubtful)[label] = True
    return Known(by_image, by_name & ~by_image, is_doubtful & ~by_image)


def match(data: Labelled, known: Identities, shared_names: str | None = None) -> np.ndarray:
    """[C] the known identity that each class is, or -1. None is given twice, so the surest pairs come first."""
    ours, theirs, counts = _shared_images(data, known)
    scores = 2 * counts
    for pair in np.flatnonzero((np.bincount(ours)[ours] > 1) | (np.bincount(theirs)[theirs] > 1)).tolist():
        scores[pair] += str(data.class_names[ours[pair]]) == known.names[theirs[pair]]  # which breaks a tie
    order = np.argsort(-scores, kind="stable")
    for side in (ours, theirs):
        order = order[np.sort(np.unique(side[order], return_index=True)[1])]
    same = np.full(len(data.class_names), -1)
    same[ours[order]] = theirs[order]

    for our_sets, their_sets in (((), ()), (data.set_names, known.set_names)):  # first with their sets' names in front
        if shared_names == "apart" or np.count_nonzero(same >= 0) == min(len(same), len(known.names)):
            break
        names, taken = _keys(known.names, their_sets), set(same.tolist())
        uses = Counter(names)
        free = {name: number for number, name in enumerate(names) if uses[name] == 1 and number not in taken}
        for label, name in enumerate(_keys(data.class_names, our_sets)):
            if same[label] < 0 and (shared_names or not is_number(name)):
                same[label] = free.pop(name, -1)
    return same


def groups_of(data: Labelled, names: Iterable[object], checksums: np.ndarray | None = None) -> np.ndarray:
    """[C] the first class that is one identity with each, by images or by equal `names`, also through other classes."""
    checksums = image_checksums(data.images) if checksums is None else checksums
    rows = _probably_among(checksums, repeated(checksums))
    checksums, labels = _telling(checksums[rows], data.labels[rows])
    repeats, groups = np.flatnonzero(checksums[1:] == checksums[:-1]), first_equal(names)
    one, other = np.append(labels[repeats], np.arange(len(groups))), np.append(labels[repeats + 1], groups)
    return connected(len(groups), one, other)


def connected(count: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """[count] the lowest node that each can reach, along the edges between `one` [E] and `other` [E]."""
    groups = np.arange(count)
    while (groups[one] != groups[other]).any():
        lowest = np.minimum(groups[one], groups[other])
        np.minimum.at(groups, one, lowest)
        np.minimum.at(groups, other, lowest)
        groups = groups[groups]
    return groups


def repeated(checksums: np.ndarray) -> np.ndarray:
    """Those that occur more than once."""
    ascending = np.sort(checksums)
    return ascending[1:][ascending[1:] == ascending[:-1]]


def first_equal(names: Iterable[object]) -> np.ndarray:
    """[C] the place at which each name first appears."""
    first: dict[object, int] = {}
    return np.fromiter((first.setdefault(name, place) for place, name in enumerate(names)), np.int64)


def own_names(names: Iterable[object], set_names: Sequence[str]) -> list[str]:
    """Without the name of their set in front."""
    if not set_names:
        return list(map(str, names))
    prefix = re.compile("|".join(f"^{re.escape(name)}/" for name in sorted(set_names, key=len, reverse=True)))
    return [prefix.sub("", str(name)) for name in names]


def loosely(names: Iterable[object]) -> list[str]:
    """Without letter case, leading zeros, and such differences of form as macOS's way of storing accents."""
    folded = (unicodedata.normalize("NFKC", str(name)).casefold() for name in names)
    before_zeros = itemgetter(1)  # several times as fast as a template
    return [_ZEROS.sub(before_zeros, name) if "0" in name else name for name in folded]


def is_number(name: str) -> bool:
    return name.rpartition("/")[2].isdecimal()


def _keys(names: Iterable[object], set_names: Sequence[str]) -> list[str]:
    return loosely(own_names(names, set_names))


def _shared_images(data: Labelled, known: Identities) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pair that shares images: the class, the known identity, and how many they are."""
    checksums, labels = image_checksums(data.images), data.labels
    if len(known.checksums) < len(checksums):
        rows = _probably_among(checksums, known.checksums)
        checksums, labels = checksums[rows], labels[rows]
    checksums, labels = _telling(checksums, labels)
    places, found = np.searchsorted(known.checksums, checksums), [np.zeros(0, np.int64)]
    while len(places) and len(known.checksums):  # once for each identity that has the same image
        hits = (places < len(known.checksums)) & (known.checksums.take(places, mode="clip") == checksums)
        checksums, labels, places = checksums[hits], labels[hits], places[hits]
        found.append(labels.astype(np.int64) << 32 | known.labels[places])
        places += 1
    pairs, counts = np.unique(np.concatenate(found), return_counts=True)
    return pairs >> 32, pairs & (2**32 - 1), counts


def _probably_among(checksums: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The places of all the wanted ones, and of a few others. Unlike np.isin, it sorts nothing."""
    if not len(wanted):
        return np.zeros(0, np.int64)
    table = np.zeros(2 ** max(20, len(wanted).bit_length() + 2), bool)
    table[wanted & (len(table) - 1)] = True
    return np.flatnonzero(table[checksums & (len(table) - 1)])


def _telling(checksums: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In ascending order, and each image once for each of its classes. Unread images and placeholders go."""
    order = np.flatnonzero(checksums)
    order = order[np.argsort(checksums[order])]
    checksums, labels = checksums[order], labels[order].astype(np.int32, copy=False)
    repeats = np.flatnonzero(checksums[1:] == checksums[:-1])
    if not len(repeats):
        return checksums, labels
    stays = np.ones(len(checksums), bool)
    stays[repeats] = stays[repeats + 1] = False
    copies = np.flatnonzero(~stays)
    image = np.unique(checksums[copies], return_inverse=True)[1]
    first = np.unique(image << 32 | labels[copies], return_index=True)[1]  # of an image's copies in each class
    stays[copies[first[np.bincount(image[first])[image[first]] <= MOST_CLASSES]]] = True
    return checksums[stays], labels[stays]
