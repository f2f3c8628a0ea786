"""The faces in one photo. A face is a row of `Detector`, and single points are complex numbers x + iy."""

import cmath
import math

import numpy as np
from PIL import Image

from data.alignment import fit_similarity, square_around

from .detector import OVERLAP, Detector

LEAST_SCORE = 0.5
NEARLY = 2 / 3  # another face with this share of the subject's prominence leaves a doubt
_LARGE = 2_500_000  # pixels; a larger photo is searched at half its size
_VIEW, _ROOM = 160, 1.5  # a closer look has this many pixels, and is this many times the face's size
NO_FACE, DOUBTFUL = "shows no face", "shows several faces, and none of them is clearly its subject"


def find_faces(photo: Image.Image, detector: Detector) -> np.ndarray:
    """[n, 15]. A detector sees faces of 10 to 300 pixels, so it searches ever smaller copies of the photo."""
    shrunk = 2 if photo.width * photo.height > _LARGE else 1
    copy, hints = photo.reduce(shrunk), []
    while True:
        hints.append(detector(copy, detector.hint) * ([shrunk] * 14 + [1]))
        if min(copy.size) <= OVERLAP:
            break
        copy, shrunk = copy.reduce(4), 4 * shrunk
    faces = _distinct(np.concatenate(hints))
    for least_score in (LEAST_SCORE / 2, LEAST_SCORE):  # the first look finds the size and the angle for the second
        faces = _distinct(np.concatenate([faces[:0], *(_closer(photo, each, detector, least_score) for each in faces)]))
    return faces


def by_prominence(faces: np.ndarray, frame: np.ndarray) -> tuple[np.ndarray, str]:
    """The faces whose centres lie in a box [4], the largest and most central first; and why none is the subject."""
    centers, sides = (faces[:, :2] + faces[:, 2:4]) / 2, faces[:, 2:4] - faces[:, :2]
    offsets = np.linalg.norm(centers - (frame[:2] + frame[2:]) / 2, axis=1) / np.linalg.norm(frame[2:] - frame[:2])
    prominence = np.sqrt(sides.prod(axis=1)) * (1 - offsets)  # in a corner, a face counts half
    order = np.argsort(-prominence)
    order = order[((frame[:2] <= centers) & (centers <= frame[2:])).all(axis=1)[order]]
    is_doubtful = len(order) > 1 and prominence[order[1]] >= NEARLY * prominence[order[0]]
    return faces[order], DOUBTFUL if is_doubtful else "" if len(order) else NO_FACE


def _closer(photo: Image.Image, face: np.ndarray, detector: Detector, least_score: float) -> np.ndarray:
    """The face [1, 15] as it is found again, upright and at the size that suits the detector; or none [0, 15]."""
    x1, y1, x2, y2 = face[:4].tolist()
    center, size = complex(x1 + x2, y1 + y2) / 2, min(max(x2 - x1, y2 - y1, 1), 2 * max(photo.size))
    shrunk = max(1, int(_ROOM * size / _VIEW))
    patch, corner = square_around(photo, center, _ROOM * size, shrunk)
    angle = -cmath.phase(fit_similarity(face[4:14])[0])
    view = patch.resize((_VIEW, _VIEW), Image.Resampling.BILINEAR)
    found = detector(view.rotate(math.degrees(angle), Image.Resampling.BILINEAR), least_score)
    found[:, :14] -= _VIEW / 2
    found = found[np.abs(found[:, :2] + found[:, 2:4]).max(axis=1) < _VIEW / 3]  # a neighbour is off the centre
    if not len(found):
        return found
    found = found[_overlaps(found, found[found[:, 14].argmax()]) > 0.6]
    points = np.average(found[:, :14], axis=0, weights=found[:, 14]).astype(float).view(complex)  # [7]
    middle, turn = points[:2].mean(), cmath.exp(1j * angle)
    points = np.concatenate([points[:2] + middle * (turn - 1), points[2:] * turn])  # the box moves, and stays upright
    points = (points / _VIEW + 0.5 + 0.5j) * patch.width * shrunk + complex(*corner)
    return np.append(points.view(float), found[:, 14].max())[None]


def _distinct(faces: np.ndarray) -> np.ndarray:
    """Non-maximum suppression. torchvision's would take each worker seconds to import."""
    faces, row = faces[np.argsort(-faces[:, 14], kind="stable")], 0
    while row < len(faces):
        faces = faces[(_overlaps(faces, faces[row]) <= 0.4) | (np.arange(len(faces)) <= row)]
        row += 1
    return faces


def _overlaps(faces: np.ndarray, face: np.ndarray) -> np.ndarray:
    """The boxes' intersection over their union [n]."""
    shared = (np.minimum(faces[:, 2:4], face[2:4]) - np.maximum(faces[:, :2], face[:2])).clip(0).prod(axis=1)
    return shared / ((faces[:, 2:4] - faces[:, :2]).prod(axis=1) + (face[2:4] - face[:2]).prod() - shared + 1e-9)
