"""Who is in a set, in a form that can be stored, and recognised in another set.

An identity is known by its images' content, wherever they lie and whatever they are called. A name counts as well, but
a number does so only where two sets are seen to number alike, because most sets count from 0.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from PIL import Image

from .sets import DataError, Labelled, Names, image_checksums

MOST_CLASSES = 10  # an image in more classes is a placeholder, such as "not found", and shows nobody
_THUMBNAILS, _SIDE = 16, 16
_ALIKE = 0.99  # the correlation of two thumbnails of one picture
_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]  # a class, a known identity, and how many images they share


@dataclass
class Identities:
    names: Names  # [C]
    set_names: Sequence[str] = ()  # as in Labelled
    checksums: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # [M] of their images, ascending
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # [M]
    thumbnails: dict[str, np.ndarray] = field(default_factory=dict)  # of a few classes, to know a resized copy by

    @classmethod
    def of(cls, data: Labelled) -> "Identities":
        names = Names.of(data.class_names)
        few = np.unique(np.linspace(0, len(names) - 1, min(len(names), _THUMBNAILS)).astype(int))
        thumbnails = {names[label]: each for label in few.tolist() for each in _thumbnails(data, label, most=1)}
        return cls(names, data.set_names, *_telling(image_checksums(data.images), data.labels), thumbnails)

    def beyond(self, later: "Identities") -> "Identities | None":
        """What `later` does not repeat, so that a run which is resumed or fine-tuned on one set stores it once."""
        if not np.array_equal(self.names.text, later.names.text) or not len(later.checksums):
            return None if not len(self.checksums) and list(self.names) == list(later.names) else self
        places = np.searchsorted(later.checksums, self.checksums).clip(max=len(later.checksums) - 1)
        rest = later.checksums[places] != self.checksums
        return replace(self, checksums=self.checksums[rest], labels=self.labels[rest]) if rest.any() else None


class Comparison:
    """Of the C classes of a set with identities that are known from before."""

    def __init__(self, data: Labelled, known: Identities) -> None:
        self._data, self._known = data, known
        checksums = image_checksums(data.images)
        self.has_content = len(known.checksums) > 0 and bool(checksums.any())  # otherwise only the names are left
        self._ours, self._theirs, self._counts = _overlaps(checksums, data, known)

    @property
    def sharing(self) -> np.ndarray:
        """[C] which classes have one of the known images."""
        return np.bincount(self._ours, minlength=len(self._data.class_names)) > 0

    @cached_property
    def same(self) -> np.ndarray:
        """[C] the known identity that each class is, or -1. No identity is given twice, and a doubt gives -1."""
        same = self._by_content()
        free = np.ones(len(self._known.names), bool)
        free[same[same >= 0]] = False
        if free.any() and (same < 0).any():
            self._add_by_name(same, free)
        return same

    def doubts(self) -> tuple[np.ndarray, np.ndarray]:
        """[C] which classes may be known ones; and which others have nothing but a known one's number."""
        maybe, same_number = self.sharing, np.zeros(len(self._data.class_names), bool)
        if maybe.all():
            return maybe, same_number
        theirs = set(loosely(own_names(self._known.names, self._known.set_names)))
        their_endings = theirs | {ending for name in theirs if "/" in name for ending in _endings(name)}
        rest = np.flatnonzero(~maybe).tolist()
        names = loosely(own_names((self._data.class_names[label] for label in rest), self._data.set_names))
        for label, name in zip(rest, names, strict=True):
            if name in their_endings or ("/" in name and not theirs.isdisjoint(_endings(name))):
                (same_number if self.has_content and is_number(name) else maybe)[label] = True
        if same_number.any():
            maybe |= self.same >= 0
        return maybe, same_number & ~maybe

    def _by_content(self) -> np.ndarray:
        """The more images a pair shares, the earlier it is matched. Equal names break a tie."""
        ours, theirs, scores = self._ours, self._theirs, 2 * self._counts
        for pair in np.flatnonzero((np.bincount(ours)[ours] > 1) | (np.bincount(theirs)[theirs] > 1)).tolist():
            scores[pair] += str(self._data.class_names[ours[pair]]) == self._known.names[theirs[pair]]
        order = np.argsort(-scores, kind="stable")
        for side in (ours, theirs):
            order = order[np.sort(np.unique(side[order], return_index=True)[1])]
        same = np.full(len(self._data.class_names), -1)
        same[ours[order]] = theirs[order]
        return same

    def _add_by_name(self, same: np.ndarray, free: np.ndarray) -> None:
        data, known = self._data, self._known
        ours, theirs = loosely(data.class_names), loosely(known.names)
        prefixes = self._prefixes(same, ours, theirs)
        by_name = {theirs[number]: number for number in np.flatnonzero(free).tolist()}
        their_own = own_names(by_name, loosely(known.set_names))
        counts = Counter(their_own)
        by_own_name = {own: name for own, name in zip(their_own, by_name, strict=True) if counts[own] == 1}
        left = np.flatnonzero(same < 0).tolist()
        for label in left:
            prefix, last = _split(ours[label])
            if prefix in prefixes:
                same[label] = by_name.pop(prefixes[prefix] + last, -1)
            elif not self.has_content:
                same[label] = by_name.pop(ours[label], -1)
        our_own = own_names((ours[label] for label in left), loosely(data.set_names))
        for label, own in zip(left, our_own, strict=True):
            if same[label] < 0 and not re.search(r"\d", own):  # person07 is a number too
                same[label] = by_name.pop(ours[label] if ours[label] in by_name else by_own_name.get(own, ""), -1)

    def _prefixes(self, same: np.ndarray, ours: list[str], theirs: list[str]) -> dict[str, str]:
        """Where the two sides name alike: from what stands before a name's last part here, to what does so there."""
        votes, voters = Counter[tuple[str, str]](), Counter[str]()
        for label in np.flatnonzero(same >= 0).tolist():
            (prefix, last), (their_prefix, their_last) = _split(ours[label]), _split(theirs[same[label]])
            voters[prefix] += 1
            votes[prefix, their_prefix] += last == their_last
        thumbnails = dict(zip(loosely(self._known.thumbnails), self._known.thumbnails.values(), strict=True))
        pictured = {_split(name)[1]: name for name in thumbnails}
        alike = Counter[tuple[str, str]]()
        for label in np.flatnonzero(same < 0).tolist():
            prefix, last = _split(ours[label])
            if last in pictured and prefix not in voters and len(alike) < 100:
                theirs_now, found = thumbnails[pictured[last]], _thumbnails(self._data, label, most=16)
                alike[prefix, _split(pictured[last])[0]] += any(each @ theirs_now > _ALIKE for each in found)
        by_thumbnails = {prefix: other for (prefix, other), count in alike.items() if count > 1}
        return by_thumbnails | {prefix: other for (prefix, other), n in votes.items() if 2 * n > voters[prefix]}


def linked_classes(data: Labelled) -> np.ndarray:
    """[C] a number that is the same for classes which share an image, directly or through others."""
    checksums = image_checksums(data.images)
    ascending = np.sort(checksums)
    rows = _probably_among(checksums, ascending[1:][ascending[1:] == ascending[:-1]])
    checksums, labels = _telling(checksums[rows], data.labels[rows])
    repeats = np.flatnonzero(checksums[1:] == checksums[:-1])
    one, other, groups = labels[repeats], labels[repeats + 1], np.arange(len(data.class_names))
    while (groups[one] != groups[other]).any():
        lowest = np.minimum(groups[one], groups[other])
        np.minimum.at(groups, one, lowest)
        np.minimum.at(groups, other, lowest)
        groups = groups[groups]
    return groups


def own_names(names: Iterable[object], set_names: Sequence[str]) -> list[str]:
    """Without the name of their set in front."""
    if not set_names:
        return list(map(str, names))
    prefix = re.compile("|".join(f"^{re.escape(name)}/" for name in sorted(set_names, key=len, reverse=True)))
    return [prefix.sub("", str(name)) for name in names]


def loosely(names: Iterable[object]) -> list[str]:
    """Without what copies of a set often differ in: letter case, leading zeros, and macOS's way of storing accents."""
    folded = (unicodedata.normalize("NFC", str(name)).casefold() for name in names)
    return [_ZEROS.sub("", name) if "0" in name else name for name in folded]


def is_number(name: str) -> bool:
    return name.rpartition("/")[2].isdecimal()


def _split(name: str) -> tuple[str, str]:
    cut = name.rfind("/") + 1
    return name[:cut], name[cut:]


def _endings(name: str) -> list[str]:
    """Of a/b/c: b/c and c. A packed set or an audit's list keeps the names of joined sets inside its own."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]


def _overlaps(checksums: np.ndarray, data: Labelled, known: Identities) -> _Pairs:
    """As `_pairs`, but a class whose first and last images are one identity's is taken to be wholly that identity."""
    labels, count = data.labels, len(data.class_names)
    if len(known.checksums) < len(checksums) // 4:  # then it saves no time
        return _pairs(checksums, labels, known)
    ends = np.zeros((2, count), np.int64)
    ends[0][labels[::-1]], ends[1][labels] = checksums[::-1], checksums
    ours, theirs, shared = _pairs(ends.ravel(), np.tile(np.arange(count), 2), known)
    is_clear = (shared == 2) & (np.bincount(ours)[ours] == 1) & (np.bincount(theirs)[theirs] == 1)
    ours, theirs, is_open = ours[is_clear], theirs[is_clear], np.ones(count, bool)
    is_open[ours] = False
    rows = is_open[labels]
    more_ours, more_theirs, shared = _pairs(checksums[rows], labels[rows], known)
    sizes = np.bincount(labels, minlength=count)[ours]
    return np.append(ours, more_ours), np.append(theirs, more_theirs), np.append(sizes, shared)


def _pairs(checksums: np.ndarray, labels: np.ndarray, known: Identities) -> _Pairs:
    if len(known.checksums) < 4 * len(checksums):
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


def _thumbnails(data: Labelled, label: int, most: int) -> list[np.ndarray]:
    """Of that class's first images: grey, with a mean of 0 and a length of 1."""
    found = []
    for index in np.flatnonzero(data.labels == label)[:most].tolist():
        try:
            small = data.images.load(index).convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
        except DataError:  # training names it
            continue
        pixels = np.asarray(small, np.float32).ravel()
        centred = pixels - pixels.mean()
        found.append(centred / max(float(np.linalg.norm(centred)), 1.0))
    return found
