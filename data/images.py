"""From an encoded image to pixels that look as a viewer shows them."""

import inspect
import io
import os
import struct
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from hashlib import blake2b
from itertools import chain, filterfalse, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import PIL
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from .checksums import checksum, file_checksums
from .jpeg import Size, draft_side, small_plain_jpeg
from .reading import READING
from .sets import DataError, Images, Names

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 2**26  # that are decoded; a JPEG may have four times as many, since it can be decoded at half its size
_COMMON = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".pgm", ".ppm", ".pbm", ".tif", ".tiff", ".webp", ".gif")
_HEIF = (".heic", ".heif", ".hif")
_RAW = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")  # Pillow would take a preview for the photo
_RARE = (*_HEIF, *_RAW, ".avif", ".jxl", ".jp2", ".j2k", ".jpe", ".mpo", ".pnm", ".qoi", ".pcx", ".tga")
EXTENSIONS = _COMMON + _RARE  # an image that can't be read counts too, so that it is named
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_SCALE = "decoded at"
_LIMIT_LOCK = threading.Lock()  # a worker must not be forked while another thread holds it
os.register_at_fork(before=_LIMIT_LOCK.acquire, after_in_parent=_LIMIT_LOCK.release, after_in_child=_LIMIT_LOCK.release)

LeastScale = Callable[[int], float]  # a photo's longer side -> the share of it that the caller needs
RESAMPLING = Image.Resampling.BICUBIC

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides
if not hasattr(Image.Image, "has_transparency_data"):
    sys.exit(f"error: Pillow {PIL.__version__} is too old, and 10.1 or later is needed: pip install --upgrade pillow")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def image_names(names: Sequence[str]) -> set[str]:
    """Those of images, without a file in a rarer format that has a copy beside it, as 1.dng has in 1.jpg."""
    common = {name for name in names if name.lower().endswith(_COMMON)}
    rare = [] if READING.get().lenient else [name for name in names if name not in common and is_image_name(name)]
    stems = {name.rpartition(".")[0] for name in common} if rare else ()
    return common.union(name for name in rare if name.rpartition(".")[0] not in stems)


def decode(encoded: bytes, name: str, size: Size | None = None, least_scale: LeastScale | None = None) -> Image.Image:
    """Decodes to L or RGB. A large JPEG is decoded faster with the `size` that the caller will resize to.

    With `least_scale`, a JPEG may come out smaller, and `scale_of` then gives the factor.
    """
    if not encoded:
        raise DataError(f"{name} is empty")
    if len(encoded) > MAX_BYTES:
        raise DataError(f"{name} is larger than {MAX_BYTES >> 20} MiB")
    image = small_plain_jpeg(encoded, size) if size else None
    if image is not None:
        return image
    with _naming_damage(name):
        if name.lower().endswith(_RAW):
            raise UnidentifiedImageError
        return _as_it_looks(_open(io.BytesIO(encoded)), size, least_scale)


def _open(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_formats())
    except Image.DecompressionBombError:
        with _raised_limit():
            return Image.open(file, formats=_formats())


@contextmanager
def _raised_limit() -> Iterator[None]:
    """Pillow's own limit is below a phone's photos. It guards the whole program, so it is put back."""
    with _LIMIT_LOCK:  # Pillow refuses an image above twice its limit, and an AVIF above half of it
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, 2 * MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@cache
def _formats() -> list[str]:
    """Those of photos that this Pillow reads. For some others it would run outside programs."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    names = "JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "AVIF", "HEIF", "JXL", "JPEG2000", "QOI", "PCX", "TGA"
    return [name for name in names if name in Image.OPEN]


def load_for_resizing(images: Images, index: int, size: Size | None) -> Image.Image:
    """Loads an image, and passes `size` on only if `images.load` has the argument `resized_to`."""
    load: Any = images.load
    return load(index, resized_to=size) if _takes_size(getattr(load, "__func__", load)) else load(index)


@cache
def _takes_size(load: Callable[..., Image.Image]) -> bool:
    return "resized_to" in inspect.signature(load).parameters


def scale_of(image: Image.Image) -> float:
    """The factor for a box or landmarks, which count in the file's pixels. A huge JPEG is decoded at half its size."""
    return image.info.get(_SCALE, 1)


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        limits = f"{MAX_PIXELS:,} pixels, or {4 * MAX_PIXELS:,} in a JPEG"
        raise DataError(f"{name} has more than {limits}") from None
    except UnidentifiedImageError:
        cause = "must be converted to JPEG or PNG" if name.lower().endswith(_RARE) else "is not an image"
        if name.lower().endswith(_HEIF) and "HEIF" not in _formats():
            cause += ", or needs `pip install pillow-heif`"
        raise DataError(f"{name} {cause}") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged bytes
        raise DataError(f"{name} is damaged ({error})") from None


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation. `ImageOps.exif_transpose` is not used, because it raises on any mistyped tag."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return orientation if orientation in _TURNS else 1
    except (SyntaxError, ValueError, TypeError, struct.error):  # a viewer shows it as it is stored
        return 1


def _as_it_looks(image: Image.Image, size: Size | None = None, least_scale: LeastScale | None = None) -> Image.Image:
    pixels, drafted = image.width * image.height, None
    if pixels > MAX_PIXELS * (4 if isinstance(image, JpegImageFile) else 1):
        raise Image.DecompressionBombError
    if size and min(image.size) >= 2 * draft_side(size):
        drafted = image.draft(None, (draft_side(size), draft_side(size)))  # None, unless it is a JPEG
    elif (scale := min(least_scale(max(image.size)) if least_scale else 1, 0.5 if pixels > MAX_PIXELS else 1)) < 1:
        width = image.width
        if smaller := image.draft(None, (max(1, int(width * scale)), max(1, int(image.height * scale)))):
            image.info[_SCALE] = smaller[1][2] / width
    with _raised_limit() if image.format == "AVIF" and pixels > MAX_PIXELS // 2 else nullcontext():
        image.load()
    orientation = _orientation(image)
    if size and drafted:
        _, box = drafted  # the last row and column of pixels may lie partly outside the picture
        height, width = size[::-1] if orientation >= 5 else size  # 5 to 8 swap the sides
        image = image.convert("L" if image.mode == "L" else "RGB").resize((width, height), RESAMPLING, box)
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if image.mode == "F" and not 1 < np.asarray(image).max() <= 255:  # it would come out black or white
        raise ValueError("its pixels are floats that don't run from 0 to 255, and must be converted to 8 bits")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        return _stretched(np.asarray(image, np.float32))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _stretched(counts: np.ndarray) -> Image.Image:
    """From 16 bits to 8 over the image's own range, since a thermal camera uses only a sliver of them."""
    low, high = (counts.min(), counts.max()) if counts.min() < counts.max() else (0, 2**16 - 1)
    return Image.fromarray(((counts - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8))


@dataclass
class ImageFiles:
    root: str
    paths: Names  # relative to root, or absolute
    cache: Path | None = None  # the file that keeps the checksums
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

    def load(self, index: int, resized_to: Size | None = None) -> Image.Image:
        path = self.name(index)
        return decode(_read(path), path, resized_to)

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

    def checksums(self) -> np.ndarray:
        return np.array([checksum(self.encoded[start:stop].tobytes()) for start, stop in pairwise(self.starts)])

    def load(self, index: int, resized_to: Size | None = None) -> Image.Image:
        return decode(self.encoded[self.starts[index] : self.starts[index + 1]].tobytes(), self.name(index), resized_to)


@dataclass
class GivenImages:
    """Paths and PIL images, as a program passes them. An opened file gives the same pixels as its path."""

    items: Sequence[str | os.PathLike[str] | Image.Image]
    _checksums: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.items)

    def is_a_path(self, index: int) -> bool:
        return not isinstance(self.items[index], Image.Image)

    def checksums(self) -> np.ndarray:
        """The checksum of each path's file, and of each PIL image's pixels, since those may have been edited."""
        if self._checksums is None:
            self._checksums = file_checksums(lambda i: self.name(i) if self.is_a_path(i) else "", len(self), cache=None)
            for index in filterfalse(self.is_a_path, range(len(self))):
                self._checksums[index] = checksum(blake2b(self.load(index).tobytes()).digest())
        return self._checksums

    def name(self, index: int) -> str:
        item = self.items[index]
        return f"image {index} of the list" if isinstance(item, Image.Image) else os.fspath(item)

    def load(self, index: int, resized_to: Size | None = None) -> Image.Image:
        item, name = self.items[index], self.name(index)
        if not isinstance(item, Image.Image):
            return decode(_read(name), name, resized_to)
        file = getattr(item, "fp", None)
        if getattr(item, "tile", None) and (file is None or getattr(file, "closed", False)):
            raise DataError(f"{name} was closed before its pixels were read, as at the end of `with Image.open(...)`")
        if file and isinstance(item, JpegImageFile) and item.tile and not item.decoderconfig and item.tell() == 0:
            with _naming_damage(name):  # reopened, because a draft would shrink the caller's image
                reopened = _open(file)
                reopened.getexif()[ExifTags.Base.Orientation] = _orientation(item)
                return _as_it_looks(reopened, resized_to)
        if item.mode == "I" and item.format is None:  # only in a file does mode I mean 16 bits
            raise DataError(f"{name} has pixels of 32 bits, and must be converted to 8")
        with _naming_damage(name):
            return _as_it_looks(item)


def _read(path: str) -> bytes:
    """A file's bytes. It avoids `open`, which would take a twentieth of the time to load an aligned face."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            length, encoded = os.fstat(file).st_size, b""
            too_large = length > MAX_BYTES
            while len(encoded) < length and not too_large and (more := os.read(file, length - len(encoded))):
                encoded += more
        finally:
            os.close(file)
    except (OSError, ValueError) as error:
        raise DataError(f"{path} can't be read ({getattr(error, 'strerror', error)})") from None
    if too_large:
        raise DataError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    return encoded
