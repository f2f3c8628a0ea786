"""What every reader returns.

Indices are flat arrays. A list of Python objects would be copied into each loader worker page by
page, as the worker touches their reference counts.
"""

import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image


class Images(Protocol):
    """Numbered images. It must be picklable, for loader workers."""

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """What to call the image in a message."""

    def load(self, index: int) -> Image.Image:
        """In mode L or RGB, of any size. Raises DataError if it is damaged."""


@dataclass
class Labelled:
    """For training; or for validation, each image against all others."""

    images: Images
    labels: np.ndarray  # [N] indices into class_names
    class_names: "Sequence[str] | Sequence[int] | Names"
    cameras: np.ndarray | None = None  # [N] numbered from 0, and -1 where the data names none
    source: str = ""  # of the labels, for the plan
    across_cameras: bool = False  # in validation, a match must come from another camera
    set_names: Sequence[str] = ()  # if several sets were joined: what stands before a / in the class names

    @property
    def num_cameras(self) -> int:
        return 0 if self.cameras is None else int(self.cameras.max()) + 1


@dataclass
class Pairs:
    images: Images
    pairs: np.ndarray  # [P, 2] indices of images
    same: np.ndarray  # [P]


@dataclass
class QueryGallery:
    images: Images  # the queries, then the gallery
    num_queries: int
    identities: np.ndarray  # [N]; a gallery image of identity -1 is junk
    cameras: np.ndarray  # [N]
    uses_cameras: bool  # False: `cameras` only tells copies of one file from other files
    class_names: "Names | None" = None  # of the identities, where they compare with a training set's


@dataclass
class Templates:
    """Pairs of templates, each of which is several images of one person."""

    images: Images
    weights: np.ndarray  # [N] the detector's scores
    templates: np.ndarray  # [N] numbered from 0
    media: np.ndarray  # [N] the frames of one video share a number
    pairs: np.ndarray  # [P, 2] of templates
    same: np.ndarray  # [P]


ValidationSet = Labelled | Pairs | QueryGallery | Templates


@dataclass
class Names:
    """Strings packed into two arrays."""

    text: np.ndarray  # uint8
    starts: np.ndarray  # [N + 1]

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
        return (self[index] for index in range(len(self)))


def number_classes(labels: Iterable[Any]) -> tuple[np.ndarray, Names]:
    """Indices [N] for labels of any kind, and the classes' names: in numeric order if all are numbers."""
    seen: dict[str, int] = {}
    first_seen = np.fromiter((seen.setdefault(str(label), len(seen)) for label in labels), np.int32)
    numeric = all(name.removeprefix("-").isdecimal() and len(name) < 100 for name in seen)
    names = sorted(seen, key=lambda name: (int(name) if numeric else 0, name))
    return np.argsort([seen[name] for name in names]).astype(np.int32)[first_seen], Names.pack(names)


def number_cameras(names: Sequence[str | None]) -> np.ndarray | None:
    """`Labelled.cameras` for each image's camera name."""
    known = np.array([name is not None for name in names])
    if not known.any():
        return None
    cameras = np.full(len(names), -1, np.int32)
    cameras[known] = number_classes(name for name in names if name is not None)[0]
    return cameras


def image_keys(images: Images) -> np.ndarray:
    """uint32 [N, 2] that tell images apart wherever the set lies: for files, checksums of the folder and the name."""
    return images.keys() if hasattr(images, "keys") else np.zeros((len(images), 2), np.uint32)
