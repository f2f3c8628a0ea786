"""Embedded images with their names, as a gallery keeps its own and its strangers'."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np
from PIL import Image

from data import DataError, Images, Labelled, image_checksums
from data.boxes import CroppedImages
from data.columns import SIGHTINGS
from data.formats.recordio import Records
from data.images import GivenImages, ImageFiles
from data.sets import Names, number_classes
from data.shaping import innermost
from tools.loading.model import Embeddings

_TEXTS = ("names", "files", "sightings")


@dataclass(frozen=True)
class Rows:
    """A row for each embedded image. As `Images`, it loads each one's whole photo, to show it on a page."""

    vectors: np.ndarray  # float32 [N, D] of unit length
    names: np.ndarray  # [N] of str
    content: np.ndarray  # [N] checksums, and 0 where that is unknown
    files: np.ndarray  # [N] of str: absolute paths, and empty for an image that had no file
    offsets: np.ndarray  # [N] of a record in its file, and -1 for a whole file
    boxes: np.ndarray  # [N, 4], and zeros for a whole photo
    sightings: np.ndarray  # [N] of str, and empty where the set names none
    cosines: np.ndarray  # float32 [N] each one's best as a stranger to the gallery, and NaN until it has searched

    @classmethod
    def of(cls, found: Embeddings, data: Labelled) -> "Rows":
        indices = found.indices
        files, offsets = np.empty(len(indices), object), np.empty(len(indices), np.int64)
        for row, index in enumerate(indices.tolist()):
            files[row], offsets[row] = _place_of(data.images, index)
        names = np.array(list(map(str, data.class_names)), object)[data.labels[indices]]
        sightings = np.array([data.columns.name_at(SIGHTINGS, index) or "" for index in indices.tolist()], object)
        content, cosines = image_checksums(data.images)[indices], np.full(len(indices), np.nan, np.float32)
        return cls(found.embeddings, names, content, files, offsets, found.boxes, sightings, cosines)

    @classmethod
    def none(cls, feature_dim: int) -> "Rows":
        texts, numbers, boxes = np.zeros(0, object), np.zeros(0, np.int64), np.zeros((0, 4), np.int32)
        vectors = np.zeros((0, feature_dim), np.float32)
        return cls(vectors, texts, numbers, texts, numbers, boxes, texts, vectors[:, 0])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str) -> "Rows":
        count = len(arrays[prefix + "content"])  # format 1 lacks the next two
        columns = {"sightings": np.full(count, "", object), "cosines": np.full(count, np.nan, np.float32)}
        for name in (each.name for each in fields(cls) if each.name not in columns or prefix + each.name in arrays):
            columns[name] = arrays[prefix + name]
            if name in _TEXTS:
                columns[name] = np.array(list(Names(columns[name], arrays[f"{prefix}{name}_starts"])), object)
        if len(set(map(len, columns.values()))) > 1:
            raise ValueError("its arrays differ in length")
        return cls(**columns)

    def arrays(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays to save. Text lies end to end, because an array of objects would be a pickle."""
        arrays = {prefix + name: column for name, column in vars(self).items()}
        for name in _TEXTS:
            packed = Names.pack(arrays[prefix + name])
            arrays[prefix + name], arrays[f"{prefix}{name}_starts"] = packed.text, packed.starts
        return arrays

    def chosen(self, rows: np.ndarray) -> "Rows":
        return Rows(*(column[rows] for column in vars(self).values()))

    def joined(self, other: "Rows", places: np.ndarray) -> "Rows":
        """These rows and then the others, each put at its place [N + M], in a single copy."""
        columns = []
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            columns.append(np.empty_like(ours, shape=(len(places), *ours.shape[1:])))
            columns[-1][places[: len(ours)]], columns[-1][places[len(ours) :]] = ours, theirs
        return Rows(*columns)

    def labelled(self) -> Labelled:
        return Labelled(self, *number_classes(self.names))

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self._source(index).name(0) if self.files[index] else "an image that had no file"

    def checksums(self) -> np.ndarray:
        """Large files may share a checksum and yet differ, as their vectors show. Those count for nobody."""
        order = np.flatnonzero(self.content)
        order = order[np.argsort(self.content[order])]
        repeats = np.flatnonzero(np.diff(self.content[order]) == 0)
        one, other = order[repeats], order[repeats + 1]
        are_two_faces = (self.boxes[one] != self.boxes[other]).any(axis=1)
        differing = self.content[one[~(are_two_faces | are_one_image(self.chosen(one), self.chosen(other)))]]
        return np.where(np.isin(self.content, differing), 0, self.content)

    def load(self, index: int) -> Image.Image:
        return self._source(index).load(0)

    def read(self, index: int) -> bytes:
        return self._source(index).read(0)

    def _source(self, index: int) -> Records | ImageFiles:
        """A set that holds only the image at `index`."""
        if not self.files[index]:
            raise DataError("its image had no file")
        if self.offsets[index] >= 0:
            return Records(self.files[index], self.offsets[[index]], self.content[[index]])
        return ImageFiles("", Names.pack([self.files[index]]))


def are_one_image(rows: Rows, others: Rows) -> np.ndarray:
    """For equal checksums. Another device moves a vector a little, and another precision as far as an edit does."""
    are_one_file = (rows.files == others.files) & (rows.offsets == others.offsets)
    return np.linalg.norm(rows.vectors - others.vectors, axis=-1) < np.where(are_one_file, 0.05, 1e-3)


def _place_of(images: Images, index: int) -> tuple[str, int]:
    images, index = innermost(images, index)
    if isinstance(images, Records):
        return os.path.abspath(images.path), images.offsets[index]
    is_a_file = isinstance(images, ImageFiles | CroppedImages)
    if is_a_file or (isinstance(images, GivenImages) and images.is_a_path(index)):
        return os.path.abspath(images.name(index)), -1
    return "", -1
