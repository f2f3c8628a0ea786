"""What every reader returns, and how its labels become class numbers.

Indices are flat arrays. A list of Python objects would be copied into each loader worker page by
page, as the worker touches their reference counts.
"""

import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

import numpy as np
from PIL import Image

from utils.errors import UserError

from .columns import CAMERAS, SIGHTINGS, Columns


class DataError(UserError):
    """One image can't be read. Unlike any other error, training names it and goes on."""


class Images(Protocol):
    """Numbered images. It must be picklable, for loader workers."""

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """What to call the image in a message."""

    def load(self, index: int) -> Image.Image:
        """In mode L or RGB, of any size. Raises DataError if it is damaged. See also `load_for_resizing`."""


@dataclass
class Labelled:
    """Images with classes. As a validation set, each image is ranked against all others."""

    images: Images
    labels: np.ndarray  # [N] indices into class_names
    class_names: "Sequence[str] | Sequence[int] | Names"
    columns: Columns = field(default_factory=Columns)
    source: str = ""  # of the labels, for the plan
    across_cameras: bool = False  # in validation, a match must come from another camera
    set_names: Sequence[str] = ()  # if several sets were joined: what stands before a / in the class names
    numbers_itself: bool = False  # as RecordIO does, so that its class 7 is nobody in another set

    @property
    def cameras(self) -> np.ndarray | None:
        """[N] numbered from 0, and -1 where the data names none."""
        return self.columns.get(CAMERAS)

    @property
    def num_cameras(self) -> int:
        return len(self.columns.names.get(CAMERAS, ()))

    def ranking_cameras(self) -> np.ndarray | None:
        """The cameras that a match must differ in. None unless all images have one, and some identity has two."""
        if not self.across_cameras or self.cameras is None or self.cameras.min() < 0:
            return None
        views = len(np.unique(self.labels.astype(np.int64) * self.num_cameras + self.cameras))
        return self.cameras if views > len(np.unique(self.labels)) else None


@dataclass
class Pairs:
    images: Images
    pairs: np.ndarray  # [P, 2] indices of images
    same: np.ndarray  # [P]
    columns: Columns = field(default_factory=Columns)


@dataclass
class QueryGallery:
    images: Images  # the queries, then the gallery
    num_queries: int
    identities: np.ndarray  # [N]; a gallery image of identity -1 is junk
    cameras: np.ndarray  # [N]
    uses_cameras: bool  # False: `cameras` only tells copies of one file from other files
    class_names: "Names | None" = None  # of the identities, where they compare with a training set's
    columns: Columns = field(default_factory=Columns)

    @property
    def labels(self) -> np.ndarray:
        """The identities, under the name that they have in `Labelled`, so that a metric can take either."""
        return self.identities


@dataclass
class Templates:
    """Pairs of templates, each of which is several images of one person."""

    images: Images
    weights: np.ndarray  # [N] the detector's scores
    templates: np.ndarray  # [N] numbered from 0
    media: np.ndarray  # [N] the frames of one video share a number
    pairs: np.ndarray  # [P, 2] of templates
    same: np.ndarray  # [P]
    columns: Columns = field(default_factory=Columns)


ValidationSet = Labelled | Pairs | QueryGallery | Templates


@dataclass
class Names:
    """Strings packed into two arrays."""

    text: np.ndarray  # uint8
    starts: np.ndarray  # [N + 1]

    @classmethod
    def of(cls, names: "Iterable[object] | Names") -> "Names":
        return names if isinstance(names, Names) else cls.pack(map(str, names))

    @classmethod
    def pack(cls, names: Iterable[str]) -> "Names":
        text, starts = bytearray(), array("q", [0])
        for name in names:
            text += os.fsencode(name)
            starts.append(len(text))
        return cls(np.frombuffer(text, np.uint8), np.frombuffer(starts, np.int64))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self.text[self.starts[index] : self.starts[index + 1]].tobytes())

    def __iter__(self) -> Iterator[str]:
        text = self.text.tobytes()
        if text.isascii():  # then one decoding serves all
            decoded = text.decode()
            return (decoded[start:stop] for start, stop in pairwise(self.starts.data))
        return (os.fsdecode(text[start:stop]) for start, stop in pairwise(self.starts.data))

    def chosen(self, wanted: np.ndarray) -> "Names":
        """The names for which the mask `wanted` [N] is true."""
        lengths = np.diff(self.starts)
        return Names(self.text[wanted.repeat(lengths)], np.concatenate([[0], lengths[wanted].cumsum()]))


class _Numbering(dict[str | None, int]):
    """A text that is looked up for the first time gets the next number."""

    def __missing__(self, text: str | None) -> int:
        self[text] = number = len(self)
        return number


class Column:
    """A text for each image, such as its label or its camera, at four bytes an image. None means unknown."""

    def __init__(self, texts: Iterable[str | None] = ()) -> None:
        self._seen = _Numbering()
        self._rows = array("i")
        self.extend(texts)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str | None]:
        return map(list(self._seen).__getitem__, self._rows)

    def extend(self, texts: Iterable[str | None]) -> None:
        self._rows.extend(map(self._seen.__getitem__, texts))

    def distinct(self) -> list[str]:
        """The different texts, in the order in which they first appear."""
        return [text for text in self._seen if text is not None]

    def numbered(self, respelt: Mapping[str, str | None] | None = None) -> tuple[np.ndarray, Names]:
        """Each image's number [N], which is -1 if it is unknown; and the numbers' names.

        The names are in numeric order if all are numbers. `respelt` gives some texts other names.
        """
        respelt = respelt or {}
        spellings = [None if text is None else respelt.get(text, text) for text in self._seen]
        names = sorted({name for name in spellings if name is not None})
        if all(name.removeprefix("-").isdecimal() and len(name) < 100 for name in names):
            names.sort(key=int)
        number_of: dict[str | None, int] = {name: number for number, name in enumerate(names)}
        numbers = np.array([number_of.get(name, -1) for name in spellings], np.int32)
        return numbers[np.frombuffer(self._rows, np.int32)], Names.pack(names)

    def titled(self, title: str, respelt: Mapping[str, str | None] | None = None) -> Columns:
        """The texts as `Columns` with one title, or with none if no image has a text."""
        numbers, names = self.numbered(respelt)
        return Columns({title: numbers}, {title: list(names)}) if len(names) else Columns()


def number_classes(labels: Iterable[object]) -> tuple[np.ndarray, Names]:
    """Indices [N] for labels of any kind, and the classes' names."""
    return Column(map(str, labels)).numbered()


def camera_column(names: Iterable[str | None]) -> Columns:
    """The cameras' column, from the name of each image's camera."""
    return Column(names).titled(CAMERAS)


def sightings_in(columns: Columns) -> np.ndarray | None:
    """[N] numbers, if the set names sightings. An image that has none is a sighting of its own."""
    if (named := columns.get(SIGHTINGS)) is None:
        return None
    return np.where(named < 0, named.max() + 1 + np.arange(len(named)), named)


def distinct_in_each(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each key, such as a class, how many different values its images have, such as sightings."""
    return np.bincount(np.unique(keys.astype(np.int64) << 32 | values) >> 32)


def image_keys(images: Images) -> np.ndarray:
    """uint32 [N, 2] that tell images apart wherever the set lies: for files, checksums of the folder and the name."""
    return images.keys() if hasattr(images, "keys") else np.zeros((len(images), 2), np.uint32)


def image_checksums(images: Images) -> np.ndarray:
    """int64 [N] of each image's content, and 0 where that is unknown."""
    return images.checksums() if hasattr(images, "checksums") else np.zeros(len(images), np.int64)
