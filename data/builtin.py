"""Identities drawn from their number, so that any `--num_classes` trains with no download.

An identity is a few coloured strokes. Each image of it turns, scales, shifts and shakes them, on a
new background and under a stroke that belongs to nobody, so raw pixels tell little.
"""

import cmath
import random
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from .sets import Labelled

_SIZE = 48
_STROKES = 5


@dataclass
class DrawnImages:
    identities: range
    images_each: int

    def __len__(self) -> int:
        return len(self.identities) * self.images_each

    def name(self, index: int) -> str:
        return f"view {index % self.images_each} of built-in identity {self.identities[index // self.images_each]}"

    def checksums(self) -> np.ndarray:
        """A hash of each image's identity and view, the two numbers from which it is drawn."""
        identities = np.arange(self.identities.start, self.identities.stop, dtype=np.int64)
        return ((identities[:, None] << 24) + np.arange(1, self.images_each + 1)).ravel() * 0x1E3779B97F4A7C15

    def load(self, index: int) -> Image.Image:
        identity = random.Random(f"identity {self.identities[index // self.images_each]}")
        view = random.Random(self.name(index))
        pose = cmath.rect(view.uniform(0.33, 0.45) * _SIZE, view.uniform(-0.3, 0.3))  # points are complex numbers
        middle = _SIZE * (0.5 + 0.5j + 0.05 * _point(view))
        image = Image.new("RGB", (_SIZE, _SIZE), _color(view, 0, 110))
        canvas = ImageDraw.Draw(image)
        for source in [identity] * _STROKES + [view]:
            ends = [middle + pose * (_point(source) + 0.08 * _point(view)) for _ in range(2)]
            canvas.line([(end.real, end.imag) for end in ends], _color(source, 60, 256), width=4)
        return image


def builtin_training_set(num_classes: int) -> Labelled:
    return _labelled(DrawnImages(range(num_classes), images_each=max(2, 20_000 // num_classes)))


def builtin_validation_set() -> Labelled:
    """100 identities with negative numbers, so that no training set has them."""
    return _labelled(DrawnImages(range(-100, 0), images_each=4))


def _labelled(images: DrawnImages) -> Labelled:
    labels = np.arange(len(images.identities), dtype=np.int32).repeat(images.images_each)
    return Labelled(images, labels, images.identities, source="built in")


def _point(source: random.Random) -> complex:
    return complex(source.uniform(-1, 1), source.uniform(-1, 1))


def _color(source: random.Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(source.randrange(low, high) for _ in range(3))
