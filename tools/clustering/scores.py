"""How well a grouping agrees with labels that only some of its images have."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass
class Trial:
    """Labelled images, which come first among a sample of the pile's. Each method takes the `groups` of them all."""

    labels: np.ndarray  # [n] numbered from 0
    sightings: np.ndarray  # [n] a pair of one identity does not count within one
    pile_size: int

    def pairwise(self, groups: np.ndarray) -> tuple[int, int, int]:
        """Among the labelled images: the pairs that are rightly grouped, wrongly grouped, and of one identity."""
        own, labels, sightings = groups[: len(self.labels)], self.labels, self.sightings
        together = _pairs(labels, own)
        right, alike = together - _pairs(labels, own, sightings), _pairs(labels) - _pairs(labels, sightings)
        return right, _pairs(own) - together, alike

    def f_among_labelled(self, groups: np.ndarray) -> float:
        right, wrong, alike = self.pairwise(groups)
        return 2 * right / (right + wrong + alike)

    def f_among_strangers(self, groups: np.ndarray) -> float:
        """The pile's pairwise F, if it shows none of the labelled identities.

        If it does, this is too low. But it is still highest at the best thresholds, since the pairs that it wrongly
        counts as wrong grow in step with the right ones.
        """
        right, wrong, alike = self.pairwise(groups)
        of_the_pile = np.bincount(groups[len(self.labels) :], minlength=groups.max() + 1)
        wrong += of_the_pile[groups[: len(self.labels)]].sum() / 2  # only one end of such a pair is in the sample
        return float(2 * right / (right + wrong + alike))

    def f_of_the_pile(self, groups: np.ndarray) -> float:
        """The higher of that and another estimate, in which wrong pairs grow with the square of the images."""
        right, wrong, alike = self.pairwise(groups)
        return max(2 * right / (right + wrong * self._times() + alike), self.f_among_strangers(groups))

    def bcubed_f(self, groups: np.ndarray) -> float:
        """Among the labelled images, of which one stands for each sighting of an identity."""
        chosen = np.unique(_keys(self.labels, self.sightings), return_index=True)[1]
        labels, own = self.labels[chosen], groups[chosen]
        precision, recall = (np.mean(_sizes(_keys(labels, own)) / _sizes(each)) for each in (own, labels))
        return float(2 * precision * recall / (precision + recall))

    def individuals(self, groups: np.ndarray, piles_sizes: np.ndarray) -> tuple[int, int]:
        """The likely range of the individuals in the pile, whose groups have those sizes [G].

        The low end allows for identities that fall apart as the labelled ones do, by the identity or by the image. The
        high end allows for those that share a group. Each adds the doubt that comes with a sample.
        """
        own, identities = groups[: len(self.labels)], self.labels.max() + 1
        together, sizes = _sizes(_keys(self.labels, own)), np.bincount(groups)[own]
        by_identity = np.lexsort([-together, self.labels])
        main = by_identity[np.unique(self.labels[by_identity], return_index=True)[1]]  # an image of its largest part
        purity = (together / sizes)[main]
        parts = np.bincount(
            self.labels, np.minimum(1 / together, 1 / sizes / purity[self.labels])
        )  # strays count little
        sharing = identities - len(np.unique(own[main]))
        merged = min(1 + self._times() * (sharing + 1) / identities, (identities + 1) / purity.sum())
        split = parts.mean() + (2 * parts.std() + 1 / math.sqrt(identities)) / math.sqrt(identities)
        count, splinters = len(piles_sizes), (split - 1) * identities * self.pile_size / len(self.labels)
        low = min(count / split, max(count - splinters, np.count_nonzero(piles_sizes > 2) / split))
        return max(1, round(low)), min(self.pile_size, round(count * merged))

    def _times(self) -> float:
        return max(1, self.pile_size / len(self.labels))


def _keys(*columns: np.ndarray) -> np.ndarray:
    """[n] numbers that are equal where all the columns are."""
    return np.ravel_multi_index(columns, [column.max() + 1 for column in columns])


def _sizes(keys: np.ndarray) -> np.ndarray:
    """[n] how many images have each one's key."""
    _, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[places]


def _pairs(*columns: np.ndarray) -> int:
    counts = np.unique(_keys(*columns), return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2
