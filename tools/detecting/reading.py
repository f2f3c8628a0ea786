"""Whole photos on their way to the network: as the faces in them, or refused if a face model has no detector."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from data import DamagedImages, DataError, Images, Workers
from data.alignment import cut
from data.formats.ijb import AlignedFaces
from data.images import RESAMPLING, load_for_resizing, scale_of
from data.jpeg import Size
from data.loader import pass_over
from data.shaping import box_of, face_of, photo_of
from utils.errors import UserError
from utils.evaluation.pictures import evenly_spaced

from .detector import Detector
from .faces import NO_FACE, by_prominence, find_faces

# Every face; the subject, if it is clear; or for a score, which needs every image, the first face or the image.
Wanted = Literal["all", "subject", "any"]
LARGEST_CROP = 448  # pixels on the shorter side


@dataclass
class _Cut:
    index: int
    faces: np.ndarray  # [n, 15] in the file's pixels
    pixels: list[np.ndarray]  # [n][H, W, 3]
    doubt: str


@dataclass
class _Cutter(Dataset):
    """Decodes a photo once, in a worker, and cuts out its faces."""

    images: Images
    detector: Detector
    wanted: Wanted
    size: Size

    def __getitem__(self, index: int) -> _Cut | tuple[int, str]:
        try:
            return self._cut(index)
        except DataError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return index, str(error)

    def _cut(self, index: int) -> _Cut:
        if (known := face_of(self.images, index)) is not None:  # a table has its landmarks
            face = np.r_[box_of(self.images, index), known.flatten(), 1]
            return _Cut(index, face[None], [self._resized(load_for_resizing(self.images, index, self.size))], "")
        photo = photo_of(self.images, index)
        frame = np.array(box_of(self.images, index)) * scale_of(photo)
        faces, doubt = by_prominence(find_faces(photo, self.detector), frame if len(frame) else np.r_[0, 0, photo.size])
        if self.wanted == "all":
            doubt = "" if len(faces) else doubt
        else:
            faces = faces[: 0 if doubt and self.wanted == "subject" else 1]
        crops = [cut(photo, face[4:14], max(self.size)) for face in faces]
        if self.wanted == "any" and doubt == NO_FACE:
            crops = [self.images.load(index)]
        faces[:, :14] /= scale_of(photo)
        return _Cut(index, faces, list(map(self._resized, crops)), doubt)

    def _resized(self, crop: Image.Image) -> np.ndarray:
        return np.asarray(crop.resize(self.size[::-1], RESAMPLING).convert("RGB"))


@dataclass
class FaceReader:
    """Takes the place of `plain_batches` in an `Embedder`. A photo's index comes once for each of its faces."""

    detector: Detector
    wanted: Wanted
    faces: array = field(default_factory=lambda: array("f"))  # 15 numbers for each
    doubts: dict[int, str] = field(default_factory=dict)  # NO_FACE or DOUBTFUL, by the photo's index

    @contextmanager
    def __call__(
        self,
        images: Images,
        indices: Iterable[int],
        size: Size,
        batch_size: int,
        workers: Workers,
        damaged: DamagedImages | None,
    ) -> Iterator[Iterator[tuple[Tensor, list[int]]]]:
        def batches() -> Iterator[tuple[Tensor, list[int]]]:
            pixels, read = list[np.ndarray](), list[int]()
            for photo in photos:
                if not isinstance(photo, _Cut):
                    pass_over(photo[0], photo[1], damaged, len(images))
                    continue
                self.faces.frombytes(photo.faces.astype(np.float32).tobytes())
                if photo.doubt:
                    self.doubts[photo.index] = photo.doubt
                pixels, read = pixels + photo.pixels, read + [photo.index] * len(photo.pixels)
                while len(read) >= batch_size:
                    yield torch.from_numpy(np.stack(pixels[:batch_size])), read[:batch_size]
                    pixels, read = pixels[batch_size:], read[batch_size:]
            if read:
                yield torch.from_numpy(np.stack(pixels)), read

        with workers.map(_Cutter(images, self.detector, self.wanted, size), map(int, indices)) as photos:
            yield batches()


def require_crops(images: Images, source: object) -> None:
    """Refuses a set in which most images are too large to be a face alone, by an even sample."""
    are_large = []
    for index in [] if isinstance(images, AlignedFaces) else evenly_spaced(len(images), 31):
        with suppress(DataError):  # it is named when it is embedded
            are_large.append(not box_of(images, index) and min(photo_of(images, index).size) > LARGEST_CROP)
    if 2 * sum(are_large) > len(are_large):
        raise UserError(
            f"{source}: most images are over {LARGEST_CROP} pixels high and wide, like whole photos, and this model "
            "expects crops: pass --detector FILE to find the faces (see docs/photos.md), give boxes in a table, or "
            "pass --detector none if the images are crops"
        )
