"""Classes that are probably one identity, and classes that probably hold several.

Both are judged by the images' features, and not by the centres. The loss pushes apart the centres of two classes
even when they show one person, but it can't tell their images apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import normalize

from data import progress

from .features import BLOCK_ROWS, Features
from .nearest import ClassSearch

SAME_ABOVE = 0.7  # the cosine between the mean features of two sets of images
DIFFERENT_BELOW = 0.5
PARTNERS = 3  # that are looked at for each class
LEAST_GROUP = 3  # images
_ROUNDS = 6


class Pair(NamedTuple):
    cosine: float
    label: int
    other: int


class Mixed(NamedTuple):
    cosine: float
    label: int
    larger: np.ndarray  # the two groups, as rows of `Features`
    smaller: np.ndarray


def find_pairs(features: Features, devices: Sequence[torch.device]) -> list[Pair]:
    """The most alike first."""
    present = np.unique(features.labels)
    if len(present) < 2:
        return []
    means, done = torch.empty(len(present), features.rows.shape[1]), 0
    for _, rows, labels in features.blocks():
        sums = _sums(rows, labels.unique_consecutive(return_inverse=True)[1])
        means[done : (done := done + len(sums))] = normalize(sums)

    search, pairs = ClassSearch(means, devices), dict[tuple[int, ...], float]()
    for own in progress(torch.arange(len(means)).split(BLOCK_ROWS), desc="comparing classes", unit=" blocks"):
        cosines, others = search.nearest_others(means[own], own, PARTNERS)
        alike = cosines > SAME_ABOVE
        ends = torch.stack([own[:, None].expand_as(others)[alike], others[alike]], dim=1).sort().values  # [P, 2]
        pairs.update(zip(map(tuple, present[ends.numpy()].tolist()), cosines[alike].tolist(), strict=True))
    return sorted((Pair(cosine, *ends) for ends, cosine in pairs.items()), key=lambda pair: -pair.cosine)


def find_mixed(features: Features) -> list[Mixed]:
    """The classes whose images fall into two groups that each hold together. The least alike come first."""
    mixed = []
    with progress(desc="dividing classes", total=len(features.labels), unit=" images") as bar:
        for places, rows, labels in features.blocks():
            present, classes, counts = labels.unique_consecutive(return_inverse=True, return_counts=True)
            sides = _two_means(rows, classes)
            sums, sizes = _group_sums(rows, classes, sides)
            cosines = vecdot(*normalize(sums, dim=2).unbind(1))
            # Wrong labels also leave a group that is far from the rest, but its images are unlike each other.
            within = (sums.square().sum(2) - sizes) / (sizes * (sizes - 1)).clamp(min=1)  # [c, 2] mean cosines
            is_mixed = (cosines < DIFFERENT_BELOW) & (sizes >= LEAST_GROUP).all(1)
            is_mixed &= within.amin(1) > (within.amax(1) + cosines) / 2 - 0.1
            members = torch.arange(places.start, places.stop).split(counts.tolist())
            for each in is_mixed.nonzero()[:, 0].tolist():
                side = sides[members[each] - places.start]
                groups = sorted((members[each][side].numpy(), members[each][~side].numpy()), key=len, reverse=True)
                mixed.append(Mixed(float(cosines[each]), int(present[each]), *groups))
            bar.update(len(rows))
    return sorted(mixed, key=lambda each: each.cosine)


def _two_means(rows: Tensor, classes: Tensor) -> Tensor:
    """[n] each image's side in its class. It starts from a cut across the class's first principal axis."""
    centered = rows - (_sums(rows, classes) / classes.bincount()[:, None])[classes]
    lengths = torch.randn(len(rows), generator=torch.Generator().manual_seed(0))
    for _ in range(_ROUNDS):  # power iteration
        axes = normalize(_sums(centered * lengths[:, None], classes))
        lengths = vecdot(centered, axes[classes])
    sides = lengths > 0
    for _ in range(_ROUNDS):
        first, second = normalize(_group_sums(rows, classes, sides)[0], dim=2).unbind(1)
        sides = vecdot(rows, (second - first)[classes]) > 0
    return sides


def _sums(rows: Tensor, classes: Tensor) -> Tensor:
    """[c, D], for ascending `classes` [n] that count from 0."""
    return rows.new_zeros(int(classes[-1]) + 1, rows.shape[1]).index_add_(0, classes, rows)


def _group_sums(rows: Tensor, classes: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """The sum [c, 2, D] and the size [c, 2] of each class's two groups."""
    groups, count = 2 * classes + sides, int(classes[-1]) + 1
    sums = rows.new_zeros(2 * count, rows.shape[1]).index_add_(0, groups, rows)
    return sums.view(count, 2, -1), groups.bincount(minlength=2 * count).view(count, 2)
