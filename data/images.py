"""From an encoded image to pixels that look as a viewer shows them."""

import io
import os
import struct
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from .checksums import file_checksums
from .sets import DataError, Names

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 64_000_000
EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".pgm", ".ppm", ".pbm", ".tif", ".tiff", ".webp", ".gif")
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF")  # others may start outside programs
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is lower, and an error


def is_image_name(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def decode(encoded: bytes, name: str) -> Image.Image:
    if not encoded:
        raise DataError(f"{name} is empty")
    if len(encoded) > MAX_BYTES:
        raise DataError(f"{name} is larger than {MAX_BYTES >> 20} MiB")
    with _naming_damage(name):
        return _as_it_looks(Image.open(io.BytesIO(encoded), formats=_FORMATS))


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise DataError(f"{name} has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise DataError(f"{name} is not an image") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged bytes
        raise DataError(f"{name} is damaged ({error})") from None


def _upright(image: Image.Image) -> Image.Image:
    """Not `ImageOps.exif_transpose`, which writes all the EXIF anew, and raises on any mistyped tag."""
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # a viewer shows it as it is stored
        return image
    return image if turn is None else image.transpose(turn)


def _as_it_looks(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.load()
    image = _upright(image)
    if image.mode == "F" and not 1 < np.asarray(image).max() <= 255:  # it would come out black or white
        raise ValueError("its pixels are floats that don't run from 0 to 255, and must be converted to 8 bits")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


@dataclass
class ImageFiles:
    root: str
    paths: Names  # relative to root, or absolute
    cache: Path | None = None  # where their checksums may be kept
    _checksums: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, index: int) -> str:
        return os.path.join(self.root, self.paths[index])

    def keys(self) -> np.ndarray:
        text = self.paths.text.tobytes()
        parts = (text[start:stop].rpartition(b"/")[::2] for start, stop in pairwise(self.paths.starts.data))
        return np.fromiter(map(zlib.crc32, chain.from_iterable(parts)), np.uint32).reshape(-1, 2)

    def checksums(self) -> np.ndarray:
        if self._checksums is None:
            self._checksums = file_checksums(self.name, len(self), self.cache)
        return self._checksums

    def load(self, index: int) -> Image.Image:
        return decode(self.read(index), self.name(index))

    def read(self, index: int) -> bytes:
        return _read(self.name(index))


@dataclass
class EncodedImages:
    """Images held in memory, end to end."""

    source: str
    encoded: np.ndarray  # uint8
    starts: np.ndarray  # [N + 1]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def name(self, index: int) -> str:
        return f"image {index} of {self.source}"

    def load(self, index: int) -> Image.Image:
        return decode(self.encoded[self.starts[index] : self.starts[index + 1]].tobytes(), self.name(index))


@dataclass
class GivenImages:
    """Paths and PIL images, as a program passes them. An opened file gives the same pixels as its path."""

    items: Sequence[str | os.PathLike[str] | Image.Image]

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        item = self.items[index]
        return f"image {index} of the list" if isinstance(item, Image.Image) else os.fspath(item)

    def load(self, index: int) -> Image.Image:
        item, name = self.items[index], self.name(index)
        if not isinstance(item, Image.Image):
            return decode(_read(name), name)
        if getattr(item, "tile", None) and getattr(item, "fp", None) is None:
            raise DataError(f"{name} was closed before its pixels were read, as at the end of `with Image.open(...)`")
        if item.mode == "I" and item.format is None:  # which is taken for 16 bits only in a file
            raise DataError(f"{name} has pixels of 32 bits, and must be converted to 8")
        with _naming_damage(name):
            return _as_it_looks(item)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
            encoded = b"" if too_large else file.read()
    except (OSError, ValueError) as error:
        raise DataError(f"{path} can't be read ({getattr(error, 'strerror', error)})") from None
    if too_large:
        raise DataError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    return encoded
