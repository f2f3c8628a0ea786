"""The pile's groups with their names, and the cases in them that are worth a look."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.linalg import vecdot

from data import Columns, Images
from data.sets import number_classes
from tools.auditing.scores import two_means
from tools.identifying.rows import Rows
from tools.loading.model import Embeddings
from tools.reviewing.page import ENROLLED, GENERATED, SHOWN, Candidate, Case, Review
from tools.reviewing.pictures import Picture
from tools.reviewing.tables import set_rows
from tools.search import ClassSearch
from tools.spreadsheet import Row

from .grouping import Devices, group, group_means
from .thresholds import MOST_OF_THE_PILE, nearest_rows

_CANDIDATES = 3


class Catalogue:
    """Its rows are the pile's n images and then the gallery's. Its identities are the gallery's and then new ones."""

    def __init__(
        self, images: Images, columns: Columns, found: Embeddings, known: Rows, link: float, merge: float, on: Devices
    ) -> None:
        self.images, self.columns, self.found, self.devices, self.n = images, columns, found, on, len(found.indices)
        self.vectors, self.known, enrolled = torch.from_numpy(found.embeddings), known, sorted(set(known.names))
        if len(known):  # its images are grouped with the pile; those that are far from all of it would change nothing
            most = max(self.n, MOST_OF_THE_PILE)
            self.known = known.chosen(nearest_rows(torch.from_numpy(known.vectors), self.vectors, most, on).numpy())
            self.vectors = torch.cat([self.vectors, torch.from_numpy(self.known.vectors)])
        groups, (theirs, names) = group(self.vectors, link, merge, on), number_classes(self.known.names)

        self.labels = np.r_[np.full(self.n, -1), theirs]  # [n + m]
        in_group = _Members(groups)
        for rows in map(in_group, np.intersect1d(groups[: self.n], groups[self.n :])):
            ours, named = rows[rows < self.n], rows[rows >= self.n]
            for block in np.array_split(ours, 1 + len(ours) // 1024):
                self.labels[block] = self.labels[named[(self.vectors[block] @ self.vectors[named].T).argmax(1).numpy()]]
        _, new, sizes = np.unique(groups[self.labels < 0], return_inverse=True, return_counts=True)
        self.labels[self.labels < 0] = len(names) + np.argsort(np.argsort(-sizes, kind="stable"))[new]

        # Groups from another pile, or from an earlier round, must not get the same names.
        facts = groups.tobytes(), *(images.name(index) for index in found.indices.tolist()), *enrolled
        tag, digits = hashlib.sha256(ascii(facts).encode()).hexdigest()[:5], len(str(len(sizes)))
        self.names = [*names, *(f"new-{tag}-{number + 1:0{digits}}" for number in range(len(sizes)))]
        self.num_known, self.members = len(names), _Members(self.labels)
        self.means, self.sizes = group_means(self.vectors, self.labels)

    def rows(self) -> Iterator[Row]:
        return set_rows(self.images, self.columns, (self.names[label] for label in self.labels[: self.n]), self.found)

    def review(self, most: int) -> Review:
        """With the `most` doubtful cases of each kind."""
        cases = {"Are these two groups one?": self._pairs(most), "Does this image belong?": self._strays(most)}
        cases |= self._parts(most)
        identities = {i: (name, ENROLLED if i < self.num_known else GENERATED) for i, name in enumerate(self.names)}
        return Review("Groups", cases, identities, list(self.rows()), self.labels[: self.n].tolist())

    def _pairs(self, most: int) -> Iterator[Case]:
        new = torch.arange(self.num_known, len(self.names))
        cosines, others = self._nearest_others(self.means[new], new)
        asked = set[tuple[int, int]]()
        for place in (
            np.lexsort([self.sizes[new].numpy(), -cosines[:, 0].numpy().round(5)]) if len(self.names) > 1 else ()
        ):
            own, first = int(new[place]), int(others[place, 0])
            if (first, own) not in asked and len(asked) < most:
                asked.add((own, first))
                rows, like = self.members(own), self.means[own]
                candidates = [self._candidate(other, like) for other in others[place][cosines[place].isfinite()]]
                note = f"The left one has {len(rows):,} {'image' if len(rows) == 1 else 'images'}."
                yield Case(note, self._pictures(rows, self.means[first]), candidates, identity=own)

    def _strays(self, most: int) -> Iterator[Case]:
        labels = torch.from_numpy(self.labels[: self.n])
        sizes = self.sizes[labels]
        fits = (vecdot(self.vectors[: self.n], self.means[labels]) * sizes - 1) / (sizes - 1)  # to the other images
        rows = (sizes > 2).nonzero()[:, 0]
        rows = rows[fits[rows].argsort(stable=True)[:most]]
        for row, cosines, others in zip(
            rows.tolist(), *self._nearest_others(self.vectors[rows], labels[rows]), strict=True
        ):
            like, own = self.vectors[row], self.members(self.labels[row])
            candidates = [self._candidate(self.labels[row], like, own[own != row])]
            candidates += [self._candidate(other, like) for other in others[cosines.isfinite()]]
            yield Case("The first candidate is its group.", self._pictures(np.array([row]), like), candidates, [row])

    def _parts(self, most: int) -> dict[str, Iterator[Case]]:
        """An enrolled identity is cut into the pile's images and the gallery's, and any other into its two halves."""
        order, sides = self.members.order, np.arange(len(self.labels)) < self.n
        halves = two_means(self.vectors[order], torch.from_numpy(self.labels[order])).numpy()
        sides[order] = np.where(self.labels[order] < self.num_known, sides[order], halves)
        parts, numbers = np.unique(2 * self.labels + sides, return_inverse=True)
        means, sizes = group_means(self.vectors, numbers)
        firsts = np.flatnonzero(np.diff(parts // 2) == 0)
        firsts = firsts[vecdot(means[firsts], means[firsts + 1]).argsort(stable=True).numpy()]
        is_known = parts[firsts] // 2 < self.num_known
        is_a_stray = (sizes[firsts] == 1) != (sizes[firsts + 1] == 1)  # which has a case of its own

        def case(first: int) -> Case:
            label = parts[first] // 2
            rest, asked = (rows[numbers[rows] == part] for rows in [self.members(label)] for part in (first, first + 1))
            rest, asked = (asked, rest) if label >= self.num_known and len(asked) > len(rest) else (rest, asked)
            like, note = (
                self.vectors[asked].mean(0),
                "the gallery" if label < self.num_known else "the rest of the group",
            )
            pictures = self._pictures(asked, self.vectors[rest].mean(0))
            return Case(f"The candidate shows {note}.", pictures, [self._candidate(label, like, rest)], asked.tolist())

        return {
            "Is this the known identity?": map(case, firsts[is_known][:most]),
            "Is this group one identity?": map(case, firsts[~is_known & ~is_a_stray.numpy()][:most]),
        }

    @cached_property
    def _search(self) -> ClassSearch:
        return ClassSearch(self.means, self.devices)

    def _nearest_others(self, vectors: torch.Tensor, own: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._search.nearest_others(vectors, own, _CANDIDATES)

    def _candidate(self, label: int | torch.Tensor, like: torch.Tensor, rows: np.ndarray | None = None) -> Candidate:
        rows = self.members(int(label)) if rows is None else rows
        return Candidate(int(label), float(self.vectors[rows].mean(0) @ like), self._pictures(rows, like))

    def _pictures(self, rows: np.ndarray, like: torch.Tensor) -> list[Picture]:
        """From the most alike of those images to the least."""
        rows = rows[(self.vectors[rows] @ like).argsort(descending=True, stable=True).numpy()]
        return [
            Picture(self.images, int(self.found.indices[row]), self.found.boxes[row])
            if row < self.n
            else Picture(self.known, row - self.n, self.known.boxes[row - self.n])
            for row in rows[np.linspace(0, len(rows) - 1, min(SHOWN, len(rows))).round().astype(int)].tolist()
        ]


@dataclass
class _Members:
    """Gives the rows that have a label."""

    labels: np.ndarray

    def __post_init__(self) -> None:
        self.order, self.ends = self.labels.argsort(kind="stable"), np.r_[0, np.bincount(self.labels).cumsum()]

    def __call__(self, label: int) -> np.ndarray:
        return self.order[self.ends[label] : self.ends[label + 1]]
