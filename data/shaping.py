"""Views of a set's images, leaving out classes and adding flipped ones. No image is copied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from utils.errors import UserError
from utils.messages import note

from .boxes import CroppedImages
from .images import LeastScale, as_png, decode, load_for_resizing
from .jpeg import Size
from .sets import Images, Labelled, Names, QueryGallery, ValidationSet, image_checksums, image_keys

AnySet = TypeVar("AnySet", Labelled, ValidationSet)

_FLIPS = {
    "": None,
    " (mirrored)": Image.Transpose.FLIP_LEFT_RIGHT,
    " (upside down)": Image.Transpose.FLIP_TOP_BOTTOM,
    " (turned around)": Image.Transpose.ROTATE_180,
}


@dataclass
class ChosenImages:
    images: Images
    indices: np.ndarray  # [N] into `images`

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.images.name(int(self.indices[index]))

    def keys(self) -> np.ndarray:
        return image_keys(self.images)[self.indices]

    def checksums(self) -> np.ndarray:
        return image_checksums(self.images)[self.indices]

    def load(self, index: int, resized_to: Size | None = None) -> Image.Image:
        return load_for_resizing(self.images, int(self.indices[index]), resized_to)


@dataclass
class JoinedImages:
    parts: list[Images]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def name(self, index: int) -> str:
        part, index = self.find(index)
        return part.name(index)

    def keys(self) -> np.ndarray:
        return np.concatenate([image_keys(part) for part in self.parts])

    def checksums(self) -> np.ndarray:
        return np.concatenate([image_checksums(part) for part in self.parts])

    def load(self, index: int, resized_to: Size | None = None) -> Image.Image:
        part, index = self.find(index)
        return load_for_resizing(part, index, resized_to)

    def find(self, index: int) -> tuple[Images, int]:
        for part in self.parts:
            if index < len(part):
                return part, index
            index -= len(part)
        raise IndexError(index)


def innermost(images: Images, index: int) -> tuple[Images, int]:
    """The files or records behind a shaped set's image, and its index there."""
    if isinstance(images, ChosenImages):
        return innermost(images.images, int(images.indices[index]))
    return innermost(*images.find(index)) if isinstance(images, JoinedImages) else (images, index)


def parts_of(images: Images) -> list[Images]:
    """All the files and records behind a shaped set."""
    if isinstance(images, ChosenImages):
        return parts_of(images.images)
    return [part for each in images.parts for part in parts_of(each)] if isinstance(images, JoinedImages) else [images]


def has_boxes(images: Images) -> bool:
    return any(isinstance(part, CroppedImages) for part in parts_of(images))


def box_of(images: Images, index: int) -> list[int]:
    """An image's box as x1, y1, x2 and y2, or an empty list if it is a whole photo."""
    images, index = innermost(images, index)
    return images.boxes[index].tolist() if isinstance(images, CroppedImages) and images.boxes[index].any() else []


def face_of(images: Images, index: int) -> np.ndarray | None:
    """The landmarks [5, 2] that a table gives an image, if any."""
    images, index = innermost(images, index)
    return images.face(index) if isinstance(images, CroppedImages) else None


def photo_of(images: Images, index: int, least_scale: LeastScale | None = None) -> Image.Image:
    """The image, or the whole photo if it is a box in one. `least_scale` is as for `decode`."""
    images, index = innermost(images, index)
    photos = images.photos if isinstance(images, CroppedImages) else images
    if least_scale and hasattr(photos, "read"):
        return decode(photos.read(index), photos.name(index), least_scale=least_scale)
    return images.photo(index) if isinstance(images, CroppedImages) else images.load(index)


def encoded_image(images: Images, index: int) -> bytes:
    """The bytes of an image's file or record, or a PNG of any other image, such as a crop."""
    images, index = innermost(images, index)
    return images.read(index) if hasattr(images, "read") else as_png(images.load(index))


def with_images(data: Labelled, indices: np.ndarray) -> Labelled:
    images = ChosenImages(data.images, indices)
    return replace(data, images=images, labels=data.labels[indices], columns=data.columns.rows(indices))


def with_classes(data: Labelled, wanted: np.ndarray) -> Labelled:
    """The set with only the classes in the mask `wanted` [C], in their order."""
    data = with_images(data, np.flatnonzero(wanted[data.labels]))
    labels = (np.cumsum(wanted, dtype=np.int32) - 1)[data.labels]
    return replace(data, labels=labels, class_names=Names.of(data.class_names).chosen(wanted))


def without_labels(data: AnySet, labels: Sequence[str], source: Path) -> AnySet:
    """Drops the images of a description's `skip_labels`. In a gallery, they become junk instead."""
    if not labels or not isinstance(data, Labelled | QueryGallery):
        return data
    names = list(map(str, data.class_names or ()))
    skipped = np.array([name in labels for name in names], bool)
    if absent := set(labels) - set(names):
        note(f"{source}: no image has the label {min(absent)!r} of skip_labels")
    if not skipped.any():
        return data
    if skipped.all():
        raise UserError(f"{source}: skip_labels leaves no image: shorten it")
    if isinstance(data, QueryGallery):
        return replace(data, identities=np.where(skipped[data.identities], -1, data.identities))  # type: ignore[return-value]
    note(f"{source}: passed over the {np.count_nonzero(skipped[data.labels]):,} images of skip_labels")
    return with_classes(data, ~skipped)


def without_small_classes(data: Labelled, min_images: int) -> Labelled:
    counts = np.bincount(data.labels, minlength=len(data.class_names))
    small = counts < min_images
    if not small.any():
        return data
    if np.count_nonzero(~small) < 2:
        raise UserError(f"--min_images {min_images} leaves fewer than two classes, of at most {counts.max()}: lower it")
    note(f"--min_images {min_images} drops {small.sum():,} classes, with {counts[small].sum():,} images")
    return with_classes(data, ~small)


@dataclass
class _FlippedImages:
    originals: Images

    def __len__(self) -> int:
        return len(_FLIPS) * len(self.originals)

    def name(self, index: int) -> str:
        return self.originals.name(index % len(self.originals))

    def keys(self) -> np.ndarray:
        return np.tile(image_keys(self.originals), (len(_FLIPS), 1))

    def load(self, index: int, resized_to: Size | None = None) -> Image.Image:
        copy, original = divmod(index, len(self.originals))
        image, flip = load_for_resizing(self.originals, original, resized_to), list(_FLIPS.values())[copy]
        return image if flip is None else image.transpose(flip)


def with_flipped_classes(data: Labelled) -> Labelled:
    """Three more classes out of each, for data such as handwriting, where a flipped image shows something else."""
    labels = np.concatenate([data.labels + copy * len(data.class_names) for copy in range(len(_FLIPS))])
    names = Names.pack(f"{name}{suffix}" for suffix in _FLIPS for name in data.class_names)
    columns = data.columns.map(lambda values: np.tile(values, len(_FLIPS)))
    return Labelled(_FlippedImages(data.images), labels, names, columns, data.source)
