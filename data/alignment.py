"""The standard 112x112 face crop, from five landmarks. Points are complex numbers x + iy here."""

import math

import numpy as np
from PIL import Image

from .images import RESAMPLING, scale_of

SIZE = 112
_JITTER = 4  # pixels by which a detector may misplace an aligned face
# The eye on the image's left, the other eye, the nose and the mouth's corners. Whole numbers are pixels' centres.
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)


def align(image: Image.Image, landmarks: np.ndarray, side: int = SIZE) -> Image.Image:
    """The crop of an L or RGB image. Raises ValueError if `landmarks` [5, 2] can't be a face in that image."""
    landmarks = np.asarray(landmarks) * scale_of(image)
    factor, shift = fit_similarity(landmarks)
    if not 0 < abs(factor) < SIZE:
        raise ValueError("its landmarks are not five separate points")
    if not all(0 <= mean < side for mean, side in zip(np.mean(landmarks, axis=0), image.size, strict=True)):
        raise ValueError(f"its landmarks lie outside its {image.width}x{image.height} pixels")

    # Pillow repeats an image's edge where OpenCV blends it with black, so the image gets a black border.
    bordered = image.crop((-1, -1, image.width + 1, image.height + 1))
    half = 0.5 + 0.5j  # Pillow's whole numbers are pixels' corners
    step, origin = SIZE / side / factor, (-half - shift) / factor + half + (1 + 1j)
    to_source = step.real, -step.imag, origin.real, step.imag, step.real, origin.imag
    bands = []
    for band in bordered.split():  # as floats, because Pillow rounds bytes down
        warped = band.convert("F").transform((side, side), Image.Transform.AFFINE, to_source, Image.Resampling.BILINEAR)
        bands.append(Image.fromarray(np.asarray(warped).round().astype(np.uint8)))
    return Image.merge(image.mode, bands)


def cut(photo: Image.Image, landmarks: np.ndarray, side: int = SIZE) -> Image.Image:
    """The aligned face. A warp samples at points, so a large face is warped at twice that side, and then shrunk."""
    factor, shift = fit_similarity(landmarks)
    if photo.size == (SIZE, SIZE) and np.abs((factor - 1) * (TEMPLATE @ [1, 1j]) + shift).mean() < _JITTER:
        return photo.resize((side, side), RESAMPLING)  # it is aligned already, and a second warp would only blur it
    extent = SIZE / abs(factor)  # the crop's side in the photo
    warped = min(max(side, round(extent)), 2 * side)
    shrunk = max(1, int(extent / warped / 2))
    patch, corner = square_around(photo, (SIZE * (0.5 + 0.5j) - shift) / factor, 1.5 * extent + 4, shrunk)
    whole = patch.width * shrunk
    width = round(whole * min(1, warped / extent))
    landmarks = (landmarks.reshape(5, 2) - corner + 0.5) * width / whole - 0.5
    return align(patch.resize((width, width), RESAMPLING), landmarks, warped).resize((side, side), RESAMPLING)


def square_around(photo: Image.Image, center: complex, side: float, shrunk: int) -> tuple[Image.Image, np.ndarray]:
    """That part of the photo, `shrunk` times smaller and black beyond the edge; and its upper left corner there."""
    corner = np.round((np.array([center.real, center.imag]) - side / 2) / shrunk).astype(int) * shrunk
    patch = Image.new(photo.mode, (math.ceil(side / shrunk),) * 2)
    inside = np.r_[corner, corner + patch.width * shrunk].clip(0, photo.size * 2)
    if (inside[:2] < inside[2:]).all():
        patch.paste(photo.reduce(shrunk, tuple(inside.tolist())), tuple(((inside[:2] - corner) // shrunk).tolist()))
    return patch, corner


def fit_similarity(landmarks: np.ndarray) -> tuple[complex, complex]:
    """The least-squares `factor * point + shift` onto the template. The factor is 0 where there is none."""
    points, targets = _complex(landmarks), _complex(TEMPLATE)
    if not np.isfinite(points).all() or (points == points[0]).all():
        return 0, 0
    centered = points - points.mean()
    factor = np.vdot(centered, targets) / np.vdot(centered, centered)
    return complex(factor), complex(targets.mean() - factor * points.mean())


def misfit(landmarks: np.ndarray) -> float:
    """How far the aligned landmarks lie from the template: the root mean square, in the crop's pixels."""
    factor, shift = fit_similarity(landmarks)
    return float(np.linalg.norm(factor * _complex(landmarks) + shift - _complex(TEMPLATE)) / np.sqrt(len(TEMPLATE)))


def _complex(points: np.ndarray) -> np.ndarray:
    x, y = np.asarray(points, np.float64).reshape(5, 2).T
    return x + 1j * y
