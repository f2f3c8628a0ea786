"""Images that are cropped from photos by boxes, or aligned by landmarks."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from .alignment import SIZE, cut
from .checksums import checksum
from .images import ImageFiles, scale_of
from .jpeg import Size
from .sets import DataError

# Large odd numbers that hash a box's four sides. Stored checksums depend on them.
_SCATTER = np.array([0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F, 0x369DEA0F31A53F85])


@dataclass
class CroppedImages:
    """Two boxes on one photo are two images, so a box counts in the keys and the checksums."""

    photos: ImageFiles
    boxes: np.ndarray  # int32 [N, 4] of x1, y1, x2 and y2 in the upright photo; zeros for all of it
    landmarks: np.ndarray | None = None  # float32 [N, 5, 2]; NaN for an image that has none
    _last: tuple[str, Image.Image] | None = field(default=None, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.photos)

    def name(self, index: int) -> str:
        return self.photos.name(index)

    def keys(self) -> np.ndarray:
        return self.photos.keys() ^ (self.boxes @ _SCATTER).astype(np.uint32)[:, None]

    def checksums(self) -> np.ndarray:
        whole = self.photos.checksums()
        return np.where(whole == 0, 0, whole ^ (self.boxes @ _SCATTER))

    def checksum(self, index: int) -> int:
        return checksum(self.photos.read(index)) ^ int((self.boxes[index : index + 1] @ _SCATTER)[0])

    def face(self, index: int) -> np.ndarray | None:
        """The image's landmarks, if it has any."""
        return None if self.landmarks is None or np.isnan(self.landmarks[index, 0, 0]) else self.landmarks[index]

    def photo(self, index: int) -> Image.Image:
        """The whole of it. The last one is kept, since a table usually lists a photo's boxes in a row."""
        if (last := self._last) is None or last[0] != self.name(index):
            last = self._last = self.name(index), self.photos.load(index)
        return last[1]

    def load(self, index: int, resized_to: Size | None = None) -> Image.Image:
        """The aligned face; or else the crop, which ends at the photo's edge."""
        if not (box := self.boxes[index]).any():
            return self.photos.load(index)
        photo = self.photo(index)
        x1, y1, x2, y2 = (box * scale_of(photo)).clip(0, photo.size * 2).astype(int).tolist()
        if x1 == x2 or y1 == y2:
            cause = f"its box {box.tolist()} lies outside its {photo.width}x{photo.height} pixels"
            raise DataError(f"{self.name(index)} can't be cropped, because {cause}")
        if (face := self.face(index)) is None:
            return photo.crop((x1, y1, x2, y2))
        try:
            return cut(photo, face * scale_of(photo), max(resized_to or [SIZE]))
        except ValueError as error:
            raise DataError(f"{self.name(index)} can't be aligned, because {error}") from None
