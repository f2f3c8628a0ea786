"""From a decoded image to the uint8 pixels of a batch. Normalising is left to the GPU."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from .images import RESAMPLING

# By name, because a seeded run would change whenever Pillow gained a filter.
_FILTERS = [Image.Resampling[name] for name in ("NEAREST", "LANCZOS", "BILINEAR", "BICUBIC", "BOX", "HAMMING")]


@dataclass
class Augmentation:
    """Resizes and augments an image. The flags of the same names explain the fields, whose defaults only resize."""

    size: tuple[int, int]  # height, width
    flip: float = 0.0
    pad: int = 0
    color_jitter: float = 0.0
    erase: float = 0.0
    affine: float = 0.0
    transform: Callable[[Image.Image], Image.Image] | None = None  # your own, such as one of torchvision's
    auto_augment: float = 0.0
    blackout: float = 0.0
    low_resolution: float = 0.0
    jitter_chance: float = 1.0

    def __call__(self, image: Image.Image, draw: random.Random) -> np.ndarray:  # -> [H, W, 3]
        height, width = self.size
        if image.size != (width, height):
            image = image.resize((width, height), RESAMPLING)
        if self.transform:
            image = self.transform(image.convert("RGB")).resize((width, height), RESAMPLING)
        if self.auto_augment and draw.random() < self.auto_augment:
            image = _auto_augment()(image.convert("RGB"))  # it draws from torch's generator, which the loader seeds
        if self.blackout and draw.random() < self.blackout:
            image = _black_out(image, draw)
        if self.low_resolution and draw.random() < self.low_resolution:
            image = _shrink_and_enlarge(image, draw)
        if self.affine:
            image = _warp(image, self.affine, draw)
        if self.pad:
            left, top = draw.randint(-self.pad, self.pad), draw.randint(-self.pad, self.pad)
            image = image.crop((left, top, left + width, top + height))  # black beyond the edge
        if self.color_jitter and (self.jitter_chance == 1 or draw.random() < self.jitter_chance):
            for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                image = enhancer(image).enhance(1 + draw.uniform(-self.color_jitter, self.color_jitter))
        if draw.random() < self.flip:
            image = ImageOps.mirror(image)
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        pixels = np.ndarray((height, width, 3), np.uint8, rgb.tobytes())
        return _erase(pixels, draw) if draw.random() < self.erase else pixels


@cache
def _auto_augment() -> Callable[[Image.Image], Image.Image]:
    from torchvision.transforms import AutoAugment  # here, because it takes seconds

    return AutoAugment()


def _black_out(image: Image.Image, draw: random.Random) -> Image.Image:
    """Blackens all but a random box of 20% to 100% of the area (Kim et al., 2022)."""
    area, aspect = draw.uniform(0.2, 1), (4 / 3) ** draw.uniform(-1, 1)
    across = min(1, max(area, math.sqrt(area * aspect)))  # the box's share of the width
    width, height = math.ceil(across * image.width), min(image.height, math.ceil(area / across * image.height))
    left, top = draw.randint(0, image.width - width), draw.randint(0, image.height - height)
    black = Image.new(image.mode, image.size)
    black.paste(image.crop((left, top, left + width, top + height)), (left, top))
    return black


def _shrink_and_enlarge(image: Image.Image, draw: random.Random) -> Image.Image:
    """Shrinks by a factor of 0.2 to 1 and enlarges again, each with a random filter (Kim et al., 2022)."""
    factor = draw.uniform(0.2, 1)
    small = image.resize((math.ceil(factor * image.width), math.ceil(factor * image.height)), draw.choice(_FILTERS))
    return small.resize(image.size, draw.choice(_FILTERS))


def _warp(image: Image.Image, strength: float, draw: random.Random) -> Image.Image:
    def around_zero(limit: float) -> float:
        return draw.uniform(-limit, limit) * strength

    turn, shear = math.radians(around_zero(15)), around_zero(0.25)
    stretch_x, stretch_y = math.exp(around_zero(0.2)), math.exp(around_zero(0.2))
    a, b = stretch_x * math.cos(turn), stretch_y * (shear - math.sin(turn))
    d, e = stretch_x * math.sin(turn), stretch_y * math.cos(turn)
    x, y = image.width / 2, image.height / 2  # the warp is about the middle
    c = x - a * x - b * y + around_zero(0.1) * image.width
    f = y - d * x - e * y + around_zero(0.1) * image.height
    background = image.getpixel((0, 0))
    return image.transform(image.size, Image.Transform.AFFINE, (a, b, c, d, e, f), RESAMPLING, fillcolor=background)


def _erase(pixels: np.ndarray, draw: random.Random) -> np.ndarray:
    """Noise over a rectangle of 2% to 40% of the image (Zhong et al., 2020)."""
    height, width, _ = pixels.shape
    area, aspect = draw.uniform(0.02, 0.4) * height * width, math.exp(draw.uniform(-1.2, 1.2))
    rows, columns = min(height, round(math.sqrt(area * aspect))), min(width, round(math.sqrt(area / aspect)))
    top, left = draw.randint(0, height - rows), draw.randint(0, width - columns)
    noise = np.frombuffer(draw.randbytes(rows * columns * 3), np.uint8).reshape(rows, columns, 3)
    pixels = pixels.copy()
    pixels[top : top + rows, left : left + columns] = noise
    return pixels
