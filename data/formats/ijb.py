"""IJB-B and IJB-C as InsightFace hands them around: loose_crop/, and three tables in meta/."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from utils.errors import UserError

from ..alignment import align
from ..images import ImageFiles
from ..sets import DataError, Names, Templates

_TABLES = {
    "name_5pts_score": (
        "an image, five landmarks and a score",
        [("name", object), ("points", "f8", 10), ("score", "f4")],
    ),
    "face_tid_mid": ("an image, its template and its media", [("name", object), ("template", "i8"), ("media", "i8")]),
    "template_pair_label": ("two templates, and 1 or 0", [("templates", "i4", 2), ("same", "i1")]),
}


@dataclass
class AlignedFaces:
    loose: ImageFiles
    landmarks: np.ndarray  # [N, 5, 2]

    def __len__(self) -> int:
        return len(self.loose)

    def name(self, index: int) -> str:
        return self.loose.name(index)

    def checksums(self) -> np.ndarray:
        return self.loose.checksums()

    def load(self, index: int) -> Image.Image:
        try:
            return align(self.loose.load(index), self.landmarks[index])
        except ValueError as error:
            raise DataError(f"{self.name(index)} can't be aligned, because {error}") from None


def is_ijb(root: Path) -> bool:
    return any(root.glob("meta/ijb[bc]_*.txt"))


def read_ijb(root: Path) -> Templates:
    prefixes = sorted({path.name[:4] for path in root.glob("meta/ijb[bc]_*.txt")})
    if len(prefixes) > 1:
        raise UserError(f"{root / 'meta'} has the tables of both IJB-B and IJB-C: give each set a root of its own")
    paths = [root / "meta" / f"{prefixes[0]}_{name}.txt" for name in _TABLES]
    faces, members, pairs = (_read(path, *layout) for path, layout in zip(paths, _TABLES.values(), strict=True))
    if not np.array_equal(faces["name"], members["name"]):
        raise UserError(f"{paths[0]} and {paths[1].name} don't list the same images in the same order: copy them again")
    ids, templates = np.unique(members["template"], return_inverse=True)
    numbers = np.searchsorted(ids, pairs["templates"]).clip(max=len(ids) - 1).astype(np.int32)
    if len(unknown := pairs["templates"][ids[numbers] != pairs["templates"]]):
        raise UserError(
            f"{paths[2]} names template {unknown[0]}, which has no image in {paths[1].name}: copy both again"
        )
    if np.unique(pairs["same"]).tolist() != [0, 1]:
        raise UserError(f"{paths[2]}: its third column must have both 1 and 0, and nothing else; copy it again")
    images = AlignedFaces(
        ImageFiles(str(root / "loose_crop"), Names.pack(faces["name"])), faces["points"].reshape(-1, 5, 2)
    )
    return Templates(images, faces["score"].copy(), templates, members["media"].copy(), numbers, pairs["same"] == 1)


def _read(path: Path, meaning: str, columns: Any) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):  # that it is empty
            return np.loadtxt(path, columns, comments=None, ndmin=1, encoding="utf-8-sig")
    except OSError:
        raise UserError(f"{path} is missing or can't be read: copy it from the set's meta/") from None
    except (ValueError, UserWarning) as error:
        cause = str(error).split(";")[0]
        raise UserError(f"{path}: each line must be {meaning}, split by spaces ({cause}); copy it again") from None
