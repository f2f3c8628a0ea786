"""The cases in a catalogue that are worth a look."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from tools.auditing.scores import two_means
from tools.reviewing.page import ENROLLED, GENERATED, SHOWN, Candidate, Case, Review
from tools.reviewing.pictures import Picture
from tools.search import ClassSearch

from .catalogue import Catalogue, members_of
from .grouping import fits, group_means

_CANDIDATES = 3


class Doubts:
    def __init__(self, catalogue: Catalogue) -> None:
        self.of, self.vectors, self.labels = catalogue, catalogue.vectors, catalogue.labels
        self.members, (self.means, self.sizes) = members_of(self.labels), group_means(self.vectors, self.labels)
        self.search = ClassSearch(self.means, catalogue.devices)

    def review(self, most: int) -> Review:
        """With the `most` doubtful cases of each kind."""
        cases = {"Are these two groups one?": self._pairs(most), "Does this image belong?": self._strays(most)}
        names = {i: (name, ENROLLED if i < self.of.num_known else GENERATED) for i, name in enumerate(self.of.names)}
        labels = self.labels[: self.of.n].tolist()
        return Review("Groups", cases | self._parts(most), names, list(self.of.rows()), labels)

    def _pairs(self, most: int) -> Iterator[Case]:
        """Each new group with its nearest ones. Of two that are each other's nearest, the smaller is asked about."""
        new, asked = torch.arange(self.of.num_known, len(self.means)), set[tuple[int, int]]()
        cosines, others = self.search.nearest_others(self.means[new], new, _CANDIDATES)
        for place in np.lexsort([self.sizes[new].numpy(), -cosines[:, 0].numpy().round(5)]):
            own, first = int(new[place]), int(others[place, 0])
            if (first, own) not in asked and len(asked) < most and len(self.means) > 1:
                asked.add((own, first))
                rows, like = self.members[own], self.means[own]
                candidates = [self._candidate(other, like) for other in others[place][cosines[place].isfinite()]]
                note = f"The left one has {len(rows):,} {'image' if len(rows) == 1 else 'images'}."
                yield Case(note, self._pictures(rows, self.means[first]), candidates, identity=own)

    def _strays(self, most: int) -> Iterator[Case]:
        labels = torch.from_numpy(self.labels[: self.of.n])
        sizes = self.sizes[labels]
        fit = fits(self.vectors[: self.of.n], self.means[labels], sizes)
        rows = (sizes > 2).nonzero()[:, 0]
        rows = rows[fit[rows].argsort(stable=True)[:most]]
        nearest = self.search.nearest_others(self.vectors[rows], labels[rows], _CANDIDATES)
        for row, cosines, others in zip(rows.tolist(), *nearest, strict=True):
            like, own = self.vectors[row], self.members[self.labels[row]]
            candidates = [self._candidate(self.labels[row], like, own[own != row])]
            candidates += [self._candidate(other, like) for other in others[cosines.isfinite()]]
            yield Case("The first candidate is its group.", self._pictures(np.array([row]), like), candidates, [row])

    def _parts(self, most: int) -> dict[str, Iterator[Case]]:
        """An enrolled identity is cut into the pile's images and the gallery's, and any other into its two halves."""
        order, sides = np.concatenate(self.members), np.arange(len(self.labels)) < self.of.n
        halves = two_means(self.vectors[order], torch.from_numpy(self.labels[order])).numpy()
        sides[order] = np.where(self.labels[order] < self.of.num_known, sides[order], halves)
        parts, numbers = np.unique(2 * self.labels + sides, return_inverse=True)
        means, sizes = group_means(self.vectors, numbers)
        firsts = np.flatnonzero(np.diff(parts // 2) == 0)  # the first parts of the identities that have two
        firsts = firsts[vecdot(means[firsts], means[firsts + 1]).argsort(stable=True).numpy()]
        labels, is_known = parts[firsts] // 2, parts[firsts] // 2 < self.of.num_known
        is_a_stray = ((sizes[firsts] == 1) != (sizes[firsts + 1] == 1)).numpy()  # which has a case of its own

        def case(label: int) -> Case:
            rows, note = self.members[label], "The candidate shows the gallery's images."
            asked, rest = rows[sides[rows]], rows[~sides[rows]]
            if label >= self.of.num_known:
                (asked, rest), note = sorted([asked, rest], key=len), "The candidate shows the rest of the group."
            candidate = self._candidate(label, self.vectors[asked].mean(0), rest)
            return Case(note, self._pictures(asked, self.vectors[rest].mean(0)), [candidate], asked.tolist())

        return {
            "Is this the known identity?": map(case, labels[is_known][:most]),
            "Is this group one identity?": map(case, labels[~is_known & ~is_a_stray][:most]),
        }

    def _candidate(self, label: int | Tensor, like: Tensor, rows: np.ndarray | None = None) -> Candidate:
        rows = self.members[label] if rows is None else rows
        return Candidate(int(label), float(self.vectors[rows].mean(0) @ like), self._pictures(rows, like))

    def _pictures(self, rows: np.ndarray, like: Tensor) -> list[Picture]:
        """From the most alike of those images to the least."""
        rows = rows[(self.vectors[rows] @ like).argsort(descending=True, stable=True).numpy()]
        places = np.linspace(0, len(rows) - 1, min(SHOWN, len(rows))).round().astype(int)
        return list(map(self.of.picture, rows[places].tolist()))
