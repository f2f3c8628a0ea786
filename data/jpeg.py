"""Decoding JPEGs quickly: small ones without opening them, and large ones at a fraction of their size."""

import struct
from functools import lru_cache

from PIL import Image

Size = tuple[int, int]  # height, width

_DRAFT_MARGIN = 1.4  # a JPEG is decoded at 1/2, 1/4 or 1/8 of its size if that leaves this many times the wanted size
_FRAMES = (0xC0, 0xC2)  # JPEG's markers for a baseline and a progressive frame
_HARMLESS = (0xC4, 0xDB, 0xDD, 0xE0, 0xFE)  # for tables, JFIF and comments, none of which can turn the image
_START_OF_PIXELS, _LONGEST_HEADER = b"\xff\xda", 4096


def draft_side(size: Size) -> int:
    """The least side to decode a JPEG at. It holds for both sides, since EXIF may turn the image."""
    return round(_DRAFT_MARGIN * max(size))


def small_plain_jpeg(encoded: bytes, size: Size) -> Image.Image | None:
    """Decodes a small, ordinary JPEG, and gives None for any other image or a damaged one.

    It avoids `Image.open`, which takes a third of the time for an aligned face.
    """
    frame = _plain_frame(encoded[: encoded.find(_START_OF_PIXELS, 0, _LONGEST_HEADER) + 2])
    if frame is None or max(frame[1]) >= 2 * draft_side(size):
        return None
    image = Image.new(*frame, color=None)
    try:
        image.frombytes(encoded, "jpeg", image.mode, "")
    except ValueError:
        return None
    return image


@lru_cache(maxsize=64)  # most sets' images all have one header
def _plain_frame(header: bytes) -> tuple[str, tuple[int, int]] | None:
    """The mode, width and height, if that JPEG header has no segment that could turn the image or mark its colours."""
    place, frames = 2, []
    while place + 4 <= len(header):
        start, marker, length = struct.unpack_from(">BBH", header, place)
        if start != 0xFF or length < 2 or marker not in _FRAMES + _HARMLESS:
            return None
        if marker in _FRAMES:
            frames.append(header[place + 4 : place + 2 + length][:6])
        place += 2 + length
    if not header.startswith(b"\xff\xd8") or header[place:] != _START_OF_PIXELS or list(map(len, frames)) != [6]:
        return None
    bits, height, width, channels = struct.unpack(">BHHB", frames[0])
    mode = {1: "L", 3: "RGB"}.get(channels)
    return (mode, (width, height)) if bits == 8 and mode and width and height else None
