"""How well a grouping agrees with labels that only some of its images have."""

import math
from dataclasses import dataclass

import numpy as np

from data.sets import distinct_in_each


@dataclass
class Trial:
    """Labelled images, which come first among a sample of the pile's. Each method takes the `groups` of them all."""

    labels: np.ndarray  # [n] numbered from 0
    sightings: np.ndarray  # [n] a pair of one identity does not count within one
    pile_size: int

    def thinned(self, sizes: np.ndarray, seed: int) -> np.ndarray:
        """The rows to keep, so that identities are no larger than groups in which random images have those `sizes`."""
        draw, sizes, views = np.random.default_rng(seed), np.sort(sizes), distinct_in_each(self.labels, self.sightings)
        ranks = (np.lexsort([draw.random(len(views)), views]).argsort() + 1) / len(views)  # from 0 to 1
        shares = np.cumsum(1 / sizes) / np.sum(1 / sizes)  # a random image is more often in a large group
        most = sizes[shares.searchsorted(ranks - 0.5 / len(views))].clip(1 + (ranks > 0.85))  # some must have a pair
        chance = draw.random(len(self.labels))
        in_turn = places_within(_keys(self.labels, self.sightings), chance) + chance  # one from each sighting first
        return np.flatnonzero(places_within(self.labels, in_turn) < most[self.labels])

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
        own, identities, count = groups[: len(self.labels)], self.labels.max() + 1, len(piles_sizes)
        together = _sizes(_keys(self.labels, own))  # [n] the images of its identity in an image's group
        everybody = np.bincount(groups)[own]  # [n] and all the images there
        main = places_within(self.labels, -together) == 0  # an image from each identity's largest part
        purity = np.bincount(self.labels[main], (together / everybody)[main])  # [identities] its share of that group

        # The groups that an identity makes. A stray that has joined another's group counts little.
        parts = np.bincount(self.labels, np.minimum(1 / together, 1 / everybody / purity[self.labels]))
        split = parts.mean() + (2 * parts.std() + 1 / math.sqrt(identities)) / math.sqrt(identities)
        splinters = (split - 1) * identities * self.pile_size / len(self.labels)
        low = min(count / split, max(count - splinters, np.count_nonzero(piles_sizes > 2) / split))

        # The identities in a group: by those labelled ones that share one, or else by the groups' purity.
        sharing = identities - len(np.unique(own[main]))
        merged = min(1 + self._times() * (sharing + 1) / identities, (identities + 1) / purity.sum())
        return max(1, round(low)), min(self.pile_size, round(count * merged))

    def _times(self) -> float:
        return max(1, self.pile_size / len(self.labels))


def places_within(keys: np.ndarray, order_by: np.ndarray) -> np.ndarray:
    """[n] each image's place, from 0, among those with its key."""
    order = np.lexsort([order_by, keys])
    return (np.arange(len(keys)) - keys[order].searchsorted(keys[order]))[order.argsort()]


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
