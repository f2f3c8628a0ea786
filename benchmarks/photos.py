"""Finding faces in large photos, beside Pillow's decoding and OpenCV's FaceDetectorYN. It needs opencv-python-headless.

Portraits are pasted into photos of 12 million pixels: six in each, 60 to 700 pixels high, turned by up to 20 degrees,
with every EXIF orientation. With --checkpoint, that model names them, and also the portraits themselves.
"""

import argparse
import io
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from data.alignment import cut, fit_similarity
from data.images import decode
from embed import load_model
from tools.detecting.detector import Detector
from tools.detecting.faces import LEAST_SCORE, find_faces

WIDTH, HEIGHT = 4000, 3000
_TO_STORED = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 2, 6, 4)), strict=True))  # by EXIF orientation


class Photo(NamedTuple):
    jpeg: bytes
    portraits: list[Path]
    places: np.ndarray  # [6, 3] of each portrait's centre and height


def photos_of(portraits: list[Path], backgrounds: list[Path]) -> Iterator[Photo]:
    draw = np.random.default_rng(0)
    for number, six in enumerate(draw.permutation(len(portraits))[: len(portraits) // 6 * 6].reshape(-1, 6)):
        photo = Image.open(backgrounds[number % len(backgrounds)]).convert("RGB").resize((WIDTH, HEIGHT))
        places = []
        for cell, index in enumerate(six):
            face = Image.open(portraits[index]).convert("RGBA")
            height = round(math.exp(draw.uniform(math.log(60), math.log(700))))
            face = face.resize((height * face.width // face.height, height))
            face = face.rotate(draw.uniform(-20, 20), Image.Resampling.BICUBIC, expand=True)
            x, y = (np.array([cell % 3 / 3 + 1 / 6, cell // 3 / 2 + 1 / 4]) + draw.uniform(-0.05, 0.05, 2)) * photo.size
            photo.paste(face, (round(x - face.width / 2), round(y - face.height / 2)), face)
            places.append((x, y, height))
        grain = draw.standard_normal((HEIGHT, WIDTH, 1), np.float32) * 3  # a sensor's, so that the file has 2 to 3 MB
        photo, exif = Image.fromarray((np.asarray(photo) + grain).clip(0, 255).astype(np.uint8)), Image.Exif()
        exif[0x0112] = orientation = 1 + number % 8
        stored = photo.transpose(_TO_STORED[orientation]) if orientation > 1 else photo
        stored.save(file := io.BytesIO(), "JPEG", quality=92, exif=exif)
        yield Photo(file.getvalue(), [portraits[index] for index in six], np.array(places))


def hits(photo: Photo, boxes: np.ndarray) -> np.ndarray:
    """[6, n] whether a box is centred on a portrait."""
    offsets = (boxes[:, :2] + boxes[:, 2:4]) / 2 - photo.places[:, None, :2]
    return np.linalg.norm(offsets, axis=2) < photo.places[:, 2:] / 2


def ours(detector: Detector, jpeg: bytes) -> np.ndarray:
    photo = decode(jpeg, "the photo")
    faces = find_faces(photo, detector)
    for face in faces:
        cut(photo, face[4:14])
    return faces


def pillow(jpeg: bytes) -> None:
    Image.open(io.BytesIO(jpeg)).load()


def opencv_faces(theirs: Any, bgr: np.ndarray) -> np.ndarray:
    theirs.setInputSize(bgr.shape[1::-1])
    faces = theirs.detect(bgr)[1]
    faces = np.zeros((0, 15)) if faces is None else faces
    faces[:, 2:4] += faces[:, :2]
    return faces


def opencv(theirs: Any, shrunk: int, jpeg: bytes) -> np.ndarray:
    """One pass, and the least work for the alignment."""
    import cv2

    photo: Any = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    faces = shrunk * opencv_faces(theirs, cv2.resize(photo, None, None, 1 / shrunk, 1 / shrunk, cv2.INTER_AREA))
    for factor, shift in map(fit_similarity, faces[:, 4:14]):
        matrix = [[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]]
        cv2.warpAffine(photo, np.array(matrix), (112, 112))
    return faces


def compare_decodings(detector: Detector, theirs: Any, images: list[Image.Image]) -> None:
    """For each of OpenCV's faces, how far our decoding of the same pass lies from it."""
    gaps = []
    for image in images:
        own = detector(image, LEAST_SCORE)
        for face in opencv_faces(theirs, np.ascontiguousarray(np.asarray(image.convert("RGB"))[..., ::-1])):
            gaps.append(np.abs(own[:, :14] - face[:14]).max(axis=1).min(initial=np.inf))
    print(f"on the same input, {len(gaps):,} faces differ from OpenCV's by at most {max(gaps):.4f} pixels")


def race(contenders: dict[str, Callable[[bytes], np.ndarray | None]], photos: list[Photo]) -> None:
    seconds, counts = ({name: [] for name in contenders} for _ in range(2))  # type: ignore[var-annotated]
    for photo in photos:
        for name, job in contenders.items():
            began, faces = time.perf_counter(), job(photo.jpeg)
            seconds[name].append(time.perf_counter() - began)
            if faces is not None:
                found = hits(photo, faces)
                counts[name].append([(found.sum(1) == 1).sum(), (found.sum(1) > 1).sum(), (~found.any(0)).sum()])
    print(f"| {len(photos)} photos | ms a photo | found once | found twice | other boxes |\n|---|--:|--:|--:|--:|")
    for name in contenders:
        once, twice, others = np.reshape(counts[name], (-1, 3)).sum(0)
        cells = f"{once / 6 / len(photos):.1%} | {twice} | {others}" if counts[name] else " | | "
        print(f"| {name} | {1000 * np.mean(seconds[name]):.0f} | {cells} |")


def name_them(checkpoint: str, detector: str, portraits: list[Path], photos: list[Photo]) -> None:
    """The portraits that are found are queries, as they were pasted and as they are. None is matched with itself."""
    model, names = load_model(checkpoint, detector=detector), np.array([path.parent.name for path in portraits])
    originals, own, pasted = model.embed(portraits), [], []
    with tempfile.NamedTemporaryFile(suffix=".jpg") as file:
        for photo in photos:
            Path(file.name).write_bytes(photo.jpeg)
            faces = model.embed_faces([file.name])
            for portrait, face in np.argwhere(hits(photo, faces.boxes)):
                own.append(portraits.index(photo.portraits[portrait]))
                pasted.append(faces.embeddings[face])
    turns = np.array([np.sum(names[:index] == name) for index, name in enumerate(names)])
    for title, queries in (("as they are", originals[own]), ("as pasted", np.stack(pasted))):
        cosines, right = queries @ originals.T, list[bool]()
        cosines[np.arange(len(own)), own] = -np.inf
        for turn in np.unique(turns):  # each person's first portrait is enrolled, then the second, and so on
            right += list((names[turns == turn][cosines[:, turns == turn].argmax(1)] == names[own])[turns[own] != turn])
        of_all = np.mean(names[cosines.argmax(1)] == names[own])
        print(f"named rightly {title}: {of_all:.1%} with all other portraits enrolled, {np.mean(right):.1%} with one")


def main() -> None:
    import cv2

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detector", required=True, help="YuNet's ONNX file")
    parser.add_argument("--portraits", type=Path, required=True, help="a folder for each person, such as ORL's")
    parser.add_argument("--backgrounds", type=Path, nargs="+", required=True, help="photos without faces")
    parser.add_argument("--checkpoint", help="a model that was trained on other people")
    args = parser.parse_args()
    portraits = sorted(args.portraits.glob("*/*"))
    photos, detector = list(photos_of(portraits, args.backgrounds)), Detector(args.detector)
    cv2.setNumThreads(1)
    create = partial(cv2.FaceDetectorYN.create, args.detector, "", (32, 32), LEAST_SCORE**0.5, 0.4)  # it takes a root

    small = [decode(photo.jpeg, "the photo").reduce(7) for photo in photos]  # one tile
    compare_decodings(detector, create(), [*map(Image.open, portraits), *small])
    contenders: dict[str, Any] = {"ours": partial(ours, detector), "Pillow's decoding alone": pillow}
    race(contenders | {f"OpenCV at 1/{n} of the size": partial(opencv, create(), n) for n in (1, 2, 4)}, photos)
    if args.checkpoint:
        name_them(args.checkpoint, args.detector, portraits, photos)


if __name__ == "__main__":
    main()
