"""The pile's groups with their names."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch

from data import Columns, Images
from data.sets import number_classes
from tools.identifying.rows import Rows
from tools.loading.model import Embeddings
from tools.reviewing.pictures import Picture
from tools.reviewing.tables import set_rows
from tools.spreadsheet import Row

from .grouping import Devices, group
from .thresholds import MOST_OF_THE_PILE, nearest_rows


class Catalogue:
    """Its rows are the pile's n images and then the gallery's. Its identities are the gallery's and then new ones."""

    def __init__(self, images: Images, columns: Columns, found: Embeddings, known: Rows, on: Devices) -> None:
        self.images, self.columns, self.found, self.devices, self.n = images, columns, found, on, len(found.indices)
        self.vectors, self.known = torch.from_numpy(found.embeddings), known
        if len(known):  # its images are grouped with the pile; those that are far from all of it would change nothing
            most = max(self.n, MOST_OF_THE_PILE)
            self.known = known.chosen(nearest_rows(torch.from_numpy(known.vectors), self.vectors, most, on).numpy())
            self.vectors = torch.cat([self.vectors, torch.from_numpy(self.known.vectors)])

    def label(self, link: float, merge: float, named_above: float) -> None:
        """An image takes the name of its group's nearest known image, if any that would is `named_above` that."""
        groups, (theirs, names) = group(self.vectors, link, merge, self.devices), number_classes(self.known.names)
        self.labels, members = np.r_[np.full(self.n, -1), theirs], members_of(groups)  # [n + m]
        for rows in (members[each] for each in np.intersect1d(groups[: self.n], groups[self.n :])):
            ours, named = rows[rows < self.n], rows[rows >= self.n]
            blocks = ((block @ self.vectors[named].T).max(1) for block in self.vectors[ours].split(1024))
            cosines, nearest = (torch.cat(parts).numpy() for parts in zip(*blocks, strict=True))
            labels = self.labels[named[nearest]]
            self.labels[ours] = np.where(np.isin(labels, labels[cosines > named_above]), labels, -1)
        _, new, sizes = np.unique(groups[self.labels < 0], return_inverse=True, return_counts=True)
        self.labels[self.labels < 0] = len(names) + np.argsort(np.argsort(-sizes, kind="stable"))[new]

        # Groups from another pile, or from an earlier round, must not get the same names.
        facts = groups.tobytes(), *map(self.images.name, self.found.indices.tolist()), *names
        tag, digits = hashlib.sha256(ascii(facts).encode()).hexdigest()[:5], len(str(len(sizes)))
        self.names = [*names, *(f"new-{tag}-{number + 1:0{digits}}" for number in range(len(sizes)))]
        self.num_known = len(names)

    def rows(self) -> Iterator[Row]:
        return set_rows(self.images, self.columns, (self.names[label] for label in self.labels[: self.n]), self.found)

    def picture(self, row: int) -> Picture:
        if row < self.n:
            return Picture(self.images, int(self.found.indices[row]), self.found.boxes[row])
        return Picture(self.known, row - self.n, self.known.boxes[row - self.n])


def members_of(labels: np.ndarray) -> list[np.ndarray]:
    """The rows of each label."""
    return np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
