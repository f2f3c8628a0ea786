"""The pictures inside a page. The page lays the original over each, where the browser can read its file."""

import base64
import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from data import DataError, Images
from data.images import scale_of
from data.shaping import photo_of
from utils.messages import progress

LARGEST, SMALLEST, IN_FULL = 1000, 192, 40  # pixels on the longer side; after the first 40 pictures, they shrink
_MARGIN = 0.3  # around a box, of its longer side


class Picture(NamedTuple):
    images: Images
    place: int  # in `images`
    box: Sequence[int] = ()  # x1, y1, x2 and y2; zeros or nothing for the whole photo

    def key(self) -> tuple[str, tuple[int, ...]]:
        return self.images.name(self.place), tuple(map(int, self.box)) if any(self.box) else ()


def draw(pictures: Sequence[Picture]) -> list[dict[str, Any]]:
    """What page.js needs of each. A photo is decoded once, however many boxes it has."""
    ranks: dict[str, list[int]] = {}
    for rank, picture in enumerate(pictures):
        ranks.setdefault(picture.key()[0], []).append(rank)

    def of_one_photo(name: str) -> dict[int, dict[str, Any]]:
        def least_scale(longer_side: int) -> float:
            boxes = {rank: pictures[rank].key()[1] or (0, 0, longer_side, 0) for rank in ranks[name]}
            return max(_side(rank) / max(x2 - x1, y2 - y1, 1) for rank, (x1, y1, x2, y2) in boxes.items())

        first = pictures[ranks[name][0]]
        try:
            photo = photo_of(first.images, first.place, least_scale)
        except DataError as error:  # it has changed since it was embedded
            return {rank: {"name": str(error)} for rank in ranks[name]}
        source = {"name": name, "file": os.path.isfile(name) and Path(name).absolute().as_uri()}
        return {rank: source | _part(photo, pictures[rank].key()[1], rank) for rank in ranks[name]}

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        photos = progress(pool.map(of_one_photo, ranks), total=len(ranks), desc="drawing the page", unit=" photos")
        drawn = {rank: each for photo in photos for rank, each in photo.items()}
    return [drawn[rank] for rank in range(len(pictures))]


def _side(rank: int) -> float:
    return max(SMALLEST, LARGEST * min(1, IN_FULL / (rank + 1)) ** 0.5)


def _part(photo: Image.Image, box: tuple[int, ...], rank: int) -> dict[str, Any]:
    """The box with its surroundings, as a JPEG; and where these lie in the photo."""
    whole = np.r_[0, 0, photo.size]
    inner = np.array(box) * scale_of(photo) if box else whole
    margin = _MARGIN * (inner[2:] - inner[:2]).max() * np.array([-1, -1, 1, 1])
    part = (inner + margin).round().clip(0, photo.size * 2).astype(int)
    part = part if (part[:2] < part[2:]).all() else whole
    image, jpeg = photo.crop(part.tolist()), io.BytesIO()
    image.thumbnail((_side(rank),) * 2)
    image.save(jpeg, "JPEG", quality=85)
    places = {"whole": whole.tolist(), "part": part.tolist(), "box": (box and inner.tolist()) or None}
    return places | {"jpeg": base64.b64encode(jpeg.getvalue()).decode()}
