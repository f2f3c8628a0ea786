"""From a decoded image to the uint8 pixels of a batch. Normalising is left to the GPU."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

RESAMPLING = Image.Resampling.BICUBIC


@dataclass
class Augmentation:
    """With the defaults it only resizes, as evaluation does. The flags of the same names explain each."""

    size: tuple[int, int]  # height, width
    flip: float = 0.0
    pad: int = 0
    color_jitter: float = 0.0
    erase: float = 0.0
    affine: float = 0.0
    transform: Callable[[Image.Image], Image.Image] | None = None  # your own, such as one of torchvision's

    def __call__(self, image: Image.Image, draw: random.Random) -> np.ndarray:  # -> [H, W, 3]
        height, width = self.size
        if image.size != (width, height):
            image = image.resize((width, height), RESAMPLING)
        if self.transform:
            image = self.transform(image.convert("RGB"))
            if not isinstance(image, Image.Image):
                raise TypeError("the transform must return a PIL image: leave out ToTensor and Normalize")
            image = image.resize((width, height), RESAMPLING)
        if self.affine:
            image = _warp(image, self.affine, draw)
        if self.pad:
            left, top = draw.randint(-self.pad, self.pad), draw.randint(-self.pad, self.pad)
            image = image.crop((left, top, left + width, top + height))  # black beyond the edge
        if self.color_jitter:
            for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                image = enhancer(image).enhance(1 + draw.uniform(-self.color_jitter, self.color_jitter))
        if draw.random() < self.flip:
            image = ImageOps.mirror(image)
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        return _erase(pixels, draw) if draw.random() < self.erase else pixels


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
