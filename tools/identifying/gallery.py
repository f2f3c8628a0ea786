"""Known identities, and who a new image is."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data import DamagedImages, Identities, Labelled, image_checksums
from data.checksums import WINDOW
from data.identities import groups_of, loosely
from data.joining import with_one_spelling
from data.reading import READING
from data.sets import number_classes
from tools.identifying.sets import partly_named
from tools.loading.model import ImageList, Model
from utils.errors import UserError, if_out_of_memory
from utils.evaluation.embedding import to_unit_length
from utils.messages import listed, note, warn
from utils.options import COSINE, Limit

from .calibration import Calibration, Threshold
from .enrolled import Enrolled
from .gallery_file import Saved, read_gallery, require_gallery_file, write_gallery
from .rows import Rows, are_one_image

RATE = Limit("above 0 and below 1, such as 0.01 for 1% of strangers", lambda value: 0 < value < 1)


class Match(NamedTuple):
    name: str | None  # None for a stranger
    cosine: float  # with the nearest image of the gallery
    candidates: list[tuple[str, float]]  # different identities and their cosines, best first


class Gallery:
    """Known identities to search. A refused call changes nothing. Further keywords are the model's inputs.

    Threads may share one. They embed side by side, and take turns at the rest.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.calibration = model, Calibration(model)
        self._threshold: Threshold | None = None
        self._versions: dict[Path, list[int]] = {}  # of the files that it was loaded from or saved as
        self._lock = threading.RLock()
        self._enrolled = Enrolled(Rows.none(model.feature_dim), model.devices)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Model) -> "Gallery":
        """Reads a saved gallery, and refuses a model that embeds otherwise than the one which made it."""
        gallery = cls(model)
        saved, gallery._versions[Path(path).resolve()] = read_gallery(Path(path), model)
        gallery._enrolled = Enrolled(saved.rows, model.devices)
        gallery.calibration, gallery._threshold = saved.calibration, saved.threshold
        return gallery

    def save(self, path: str | os.PathLike[str]) -> None:
        """It replaces only the gallery that this one was loaded from or saved as, if nobody has changed that since."""
        with self._lock:
            require_gallery_file(Path(path), [self.model.checkpoint], self._versions)
            saved = Saved(self.rows, self.calibration, self._threshold)
            self._versions[Path(path).resolve()] = write_gallery(Path(path), saved, self._versions)

    @property
    def rows(self) -> Rows:
        return self._enrolled.rows

    @property
    def names(self) -> list[str]:
        return sorted(self._enrolled.names)

    def add(self, images: ImageList, names: str | Iterable[str], **inputs: Any) -> None:
        """Enrols images, with a name for each or one for all. A name that is enrolled already gets more images."""
        given, columns = self.model.given(images, inputs)
        names = [names] * len(given) if isinstance(names, str) else list(names)
        if len(names) != len(given):
            raise UserError(f"add got {len(given):,} images and {len(names):,} names: give a name for each image")
        for name in names:
            if not isinstance(name, str) or not name.strip():
                raise UserError(f"{name!r} can't be a name: give text that is not empty, such as str(number)")
        self.add_set(with_one_spelling(Labelled(given, *number_classes(names), columns), "the list"))

    def add_set(self, data: Labelled, damaged: DamagedImages | None = None) -> dict[int, str]:
        """Enrols a set. Damaged images go into `damaged`, and it returns the photos that have no clear subject.

        Without `damaged`, both are errors.
        """
        with self._lock:
            given = list(map(str, data.class_names))
            data = replace(data, class_names=(names := self.as_enrolled(given)))
            if respelt := [f"{one!r} as {other!r}" for one, other in zip(given, names, strict=True) if one != other]:
                note(f"these are spelt as they are enrolled: {listed(respelt, 3)}")
            unsure = self._not_surely_enrolled(data)
        found = self.model.embed_set(data.images, data.columns, damaged, unsure, wanted="subject")
        rows = Rows.of(found, data)
        with self._lock:
            if any(repeats := [self._has(rows, row) for row in range(len(rows))]):
                rows = rows.chosen(~np.array(repeats))
            if known := len(data.labels) - len(unsure) + len(found.indices) - len(rows):
                note(f"{known:,} of {len(data.labels):,} images are enrolled under their names already")
            if len(rows):
                self.add_rows(rows)
        return found.passed_over

    def add_rows(self, rows: Rows) -> None:
        """Enrols images that are embedded already."""
        with self._lock:
            are_new = self._enrolled.numbers and set(rows.names) - self._enrolled.numbers.keys()
            if are_new and self.calibration.unseen and not self.calibration.are_given:
                note("as --unseen said of the others, the new identities are taken for ones that training never saw")
            self._keep(Enrolled(self.rows, self.model.devices, rows), changed=rows)
            self._warn_of_twins(set(rows.names))

    def remove(self, *names: str) -> None:
        """Takes identities out, also from among the strangers."""
        with self._lock:
            gone, known = set(self.as_enrolled(list(names))), self._enrolled.names
            if absent := gone.difference(known):
                example = f", such as {known[0]!r}" if known else ""
                cause = f"nobody in the gallery is called {min(absent)!r}"
                raise UserError(f"{cause}: spell the name as it was enrolled{example}")
            if READING.get().shared_names != "apart":  # an earlier release enrolled each spelling by itself
                plain = set(loosely(gone))
                gone = {name for name, key in zip(known, loosely(known), strict=True) if key in plain}
            is_gone = np.array([name in gone for name in self.rows.names], bool)
            theirs = replace(self.rows, content=self.rows.checksums()).chosen(is_gone)
            self.calibration.forget(Identities.of(theirs.labelled()))
            self._keep(Enrolled(self.rows.chosen(~is_gone), self.model.devices), changed=theirs)

    def calibrate(self, fpir: float, strangers: ImageList | None = None, unseen: bool = False, **inputs: Any) -> None:
        """Sets the threshold that this share of strangers pass, now and after every change to the gallery."""
        data = None
        if strangers is not None:
            given, columns = self.model.given(strangers, inputs)
            folders = [
                os.path.dirname(os.path.abspath(given.name(i))) if given.is_a_path(i) else "" for i in range(len(given))
            ]
            are_identities = len(set(folders)) > 1
            data = partly_named(given, (os.path.basename(each) if are_identities else "" for each in folders), columns)
        with self._lock:
            self.calibrate_with(self.recalibrated(fpir, data, unseen))

    def recalibrated(self, fpir: float, strangers: Labelled | None, unseen: bool) -> Calibration:
        """A copy of the calibration with these settings. Without `strangers`, the earlier ones serve."""
        RATE.require("fpir", fpir)
        calibration = replace(self.calibration, fpir=float(fpir), unseen=unseen or self.calibration.unseen)
        return calibration if strangers is None else replace(calibration, are_given=True, strangers=strangers)

    def calibrate_with(self, calibration: Calibration) -> None:
        with self._searching() as enrolled:
            self._threshold = calibration.threshold(enrolled)
            self.calibration = calibration

    @property
    def threshold(self) -> float | None:
        """A query gets a name if its cosine is above this. It is None until it has been calibrated, or set by hand."""
        return threshold.cosine if (threshold := self.current_threshold()) else None

    @threshold.setter
    def threshold(self, cosine: float) -> None:
        COSINE.require("threshold", float(cosine))
        with self._lock:
            self._threshold, self.calibration.fpir = Threshold(float(cosine), "it was set by hand"), None

    @property
    def basis(self) -> str:
        """Where the threshold comes from, in words."""
        return threshold.basis if (threshold := self.current_threshold()) else "none has been set"

    def current_threshold(self) -> Threshold | None:
        with self._lock:
            if self._threshold is None and self.calibration.fpir is not None:
                self.calibrate_with(self.calibration)
            return self._threshold

    def identify(self, images: ImageList, k: int = 5, **inputs: Any) -> list[Match]:
        """A `Match` for each image, in their order."""
        return self.match(self.model.embed(images, **inputs), k)

    def match(self, embeddings: np.ndarray, k: int = 5) -> list[Match]:
        """A `Match` for each of the `embeddings` [n, D], with up to k candidates."""
        vectors = to_unit_length(torch.tensor(embeddings, dtype=torch.float32))
        with self._searching() as enrolled:
            if (threshold := self.threshold) is None:
                raise UserError("the gallery has no threshold for strangers: call calibrate, or set its threshold")
            cosines, classes = enrolled.search.nearest(vectors, min(k, len(enrolled.names)))
        matches, names = [], enrolled.names
        for row_cosines, row_classes in zip(cosines.clamp(-1, 1).tolist(), classes.tolist(), strict=True):
            candidates = [(names[number], cosine) for number, cosine in zip(row_classes, row_cosines, strict=True)]
            name, cosine = candidates[0]
            matches.append(Match(name if cosine > threshold else None, cosine, candidates))
        return matches

    def nearest_rows(self, name: str, vector: np.ndarray) -> list[int]:
        """The rows of the named identity's images, the nearest to the vector first."""
        own = self._enrolled.rows_of(name)
        return (own.start + np.argsort(-(self.rows.vectors[own] @ vector), kind="stable")).tolist()

    def _keep(self, enrolled: Enrolled, changed: Rows) -> None:
        """`changed` are the rows that were added or removed."""
        if not len(changed):
            return
        with if_out_of_memory(f"the {len(changed):,} changed vectors don't fit into the GPUs' free memory"):
            self.calibration.follow(self._enrolled, enrolled, changed)
        self._enrolled = enrolled
        if self.calibration.fpir is not None:  # a stranger gets one try for each image, so the rate has moved
            self._threshold = None

    @contextmanager
    def _searching(self) -> Iterator[Enrolled]:
        cause = f"the gallery's {len(self.rows):,} vectors don't fit into the GPUs' free memory"
        with if_out_of_memory(cause), self._lock:
            if not self._enrolled.names:
                raise UserError("the gallery is empty, so nobody can be named: add identities to it")
            yield self._enrolled

    def as_enrolled(self, names: list[str]) -> list[str]:
        """Each name, or the enrolled one that differs from it only in letter case, Unicode form or leading zeros."""
        if READING.get().shared_names == "apart" or all(name in self._enrolled.numbers for name in names):
            return names
        enrolled = dict(zip(loosely(self._enrolled.names), self._enrolled.names, strict=True))
        spelt = zip(names, loosely(names), strict=True)
        return [name if name in self._enrolled.numbers else enrolled.get(plain, name) for name, plain in spelt]

    def _not_surely_enrolled(self, data: Labelled) -> np.ndarray:
        """The indices of the images to embed. Only of a small file is the checksum proof that it is enrolled."""
        checksums, is_unsure = image_checksums(data.images), np.ones(len(data.labels), bool)
        for index in np.flatnonzero(np.isin(checksums, self.rows.content) & (checksums != 0)).tolist():
            if checksums[index] in self.rows.content[self._enrolled.rows_of(str(data.class_names[data.labels[index]]))]:
                path = data.images.name(index)
                is_unsure[index] = not os.path.isfile(path) or os.path.getsize(path) > WINDOW
        return np.flatnonzero(is_unsure)

    def _has(self, rows: Rows, row: int) -> bool:
        """Whether that image is enrolled under its name, so that a grown folder can be added again."""
        if rows.names[row] not in self._enrolled.numbers:
            return False
        own = self._enrolled.rows_of(rows.names[row])
        alike = own.start + np.flatnonzero(self.rows.content[own] == rows.content[row])
        return bool(are_one_image(self.rows.chosen(alike), rows.chosen(np.array([row]))).any())

    def _warn_of_twins(self, names: set[str]) -> None:
        """Warns if one of those identities shares an image with another."""
        known = self._enrolled.names
        pairs = enumerate(groups_of(self._enrolled.labelled(), range(len(known))).tolist())
        twins = [(known[first], known[label]) for label, first in pairs if first != label]
        if twins := [pair for pair in twins if names.intersection(pair)]:
            both = listed([f"{one!r} and {other!r}" for one, other in twins], 3)
            warn(f"{both} share an image, so a query may get either name: remove the wrong one")
