"""How well each image fits its label, which classes are probably one identity, and which probably hold several.

Classes are judged by their images' features, and not by their centres. The loss pushes apart the centres of two classes
even when they show one person, but it can't tell their images apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import normalize

from tools.search import ClassSearch
from utils.messages import progress

from .features import BLOCK_ROWS, Features

SAME_ABOVE = 0.7  # the corrected cosine between two classes' mean features
DIFFERENT_BELOW = 0.8  # between the means of a class's two groups; high, because training has pulled them together
PARTNERS = 5  # the nearest classes that each is compared with
LEAST_GROUP = 3  # images
_ROUNDS = 6


@dataclass
class ImageScores:
    """Arrays [M] with a value for each row of `Features`."""

    cosine: np.ndarray  # to the centre of the image's label
    nearest: np.ndarray  # the nearest other class
    nearest_cosine: np.ndarray


def dominant_centers(features: Features, centers: Tensor) -> Tensor:
    """[C, D] from [C, K, D]: the sub-centre that is nearest to most of a class's images.

    The others are there to soak up wrong images, which would therefore look right beside them (Deng et al., 2020).
    """
    if centers.shape[1] == 1:
        return centers[:, 0]
    votes = torch.zeros(centers.shape[:2])
    for _, rows, labels in features.blocks():
        choices = torch.einsum("nd,nkd->nk", rows, centers[labels]).argmax(1)
        votes.index_put_((labels, choices), torch.ones(()), accumulate=True)
    return centers[torch.arange(len(centers)), votes.argmax(1)]


def score_images(features: Features, centers: Tensor, devices: Sequence[torch.device]) -> ImageScores:
    """Each image's cosine to its own centre and to the nearest other one, among `centers` [C, D]."""
    search, count = ClassSearch(centers, devices), len(features.labels)
    scores = ImageScores(np.empty(count, np.float32), np.empty(count, np.int32), np.empty(count, np.float32))
    with progress(desc="comparing with all classes", total=count, unit=" images") as bar:
        for places, rows, labels in features.blocks():
            cosines, classes = search.nearest_others(rows, labels, k=1)
            scores.nearest[places], scores.nearest_cosine[places] = classes[:, 0], cosines[:, 0]
            scores.cosine[places] = vecdot(rows, centers[labels])
            bar.update(len(rows))
    return scores


def score_all(features: Features, centers: Tensor, devices: Sequence[torch.device]) -> ImageScores:
    """For `centers` [C, K, D]. Images of later classes, which have none, are compared with the classes' means.

    An image is left out of its own class's mean, so its cosine is NaN if it is the only one.
    """
    first = int(features.labels.searchsorted(len(centers)))
    known, others = features.part(slice(first)), features.part(slice(first, None))
    scores = score_images(known, dominant_centers(known, centers), devices)
    if not len(others.labels):
        return scores
    present, places, sizes = np.unique(features.labels, return_inverse=True, return_counts=True)
    sums, others.labels = _class_sums(features)[0], places[first:]
    length = sums.norm(dim=1).numpy()[others.labels]
    later = score_images(others, normalize(sums, out=sums), devices)
    rest = np.sqrt((length**2 - 2 * later.cosine * length + 1).clip(1e-12))  # the length of the sum without the image
    later.cosine = np.where(sizes[others.labels] > 1, (later.cosine * length - 1) / rest, np.float32("nan"))
    later.nearest = present[later.nearest].astype(np.int32)
    return ImageScores(*map(np.concatenate, zip(vars(scores).values(), vars(later).values(), strict=True)))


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
    """The pairs of classes that are probably one identity, the most alike first."""
    present = np.unique(features.labels)
    if len(present) < 2:
        return []
    means = _corrected_means(features)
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
            sides = two_means(rows, classes)
            sums, sizes = _group_sums(rows, classes, sides)
            cosines = vecdot(*normalize(sums, dim=2).unbind(1))
            # Wrong labels also leave a group that is far from the rest, but its images are unlike each other.
            within, between = _cosine_within(sums, sizes), vecdot(*(sums / sizes.clamp(min=1)[..., None]).unbind(1))
            hold_together = within.amin(1) > (within.amax(1) + between) / 2
            is_mixed = (cosines < DIFFERENT_BELOW) & (sizes >= LEAST_GROUP).all(1) & hold_together
            members = torch.arange(places.start, places.stop).split(counts.tolist())
            for each in is_mixed.nonzero()[:, 0].tolist():
                side = sides[members[each] - places.start]
                groups = sorted((members[each][side].numpy(), members[each][~side].numpy()), key=len, reverse=True)
                mixed.append(Mixed(float(cosines[each]), int(present[each]), *groups))
            bar.update(len(rows))
    return sorted(mixed, key=lambda each: each.cosine)


def _class_sums(features: Features) -> tuple[Tensor, Tensor]:
    """The sum [c, D] and the size [c] of each class that has images."""
    count = len(np.unique(features.labels))
    sums, sizes, done = torch.empty(count, features.rows.shape[1]), torch.empty(count), 0
    for _, rows, labels in features.blocks():
        _, classes, counts = labels.unique_consecutive(return_inverse=True, return_counts=True)
        places = slice(done, done + len(counts))
        sums[places], sizes[places] = _sums(rows, classes), counts
        done = places.stop
    return sums, sizes


def _corrected_means(features: Features) -> Tensor:
    """[c, D], whose products estimate the cosine that two classes' means would have with endless images.

    The mean of a few images is noisy, so the halves of a split class look less alike than two large lookalikes.
    Dividing by the cosines within each class undoes that. It is Spearman's correction for attenuation.
    """
    sums, sizes = _class_sums(features)
    within, pairs = _cosine_within(sums, sizes), sizes * (sizes - 1) / 2
    typical = max(0.1, float(within[pairs > 0].median())) if pairs.any() else 1.0
    # A class of one or two images says little about its own spread, so the typical class lends it one pair.
    within = ((pairs * within + typical) / (pairs + 1)).clamp(min=typical / 2)
    return sums.div_((sizes * within.sqrt())[:, None])


def _cosine_within(sums: Tensor, sizes: Tensor) -> Tensor:
    """The mean cosine between two different images of a group, from the sum [..., D] of its unit features."""
    return (sums.norm(dim=-1).square() - sizes) / (sizes * (sizes - 1)).clamp(min=1)


def two_means(rows: Tensor, classes: Tensor) -> Tensor:
    """Splits each class in two by k-means, from a cut across its first principal axis. Gives each row's side [n]."""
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
    """The sum [c, D] of each class's rows, for ascending `classes` [n] that count from 0."""
    return rows.new_zeros(int(classes[-1]) + 1, rows.shape[1]).index_add_(0, classes, rows)


def _group_sums(rows: Tensor, classes: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """The sum [c, 2, D] and the size [c, 2] of each class's two groups."""
    groups, count = 2 * classes + sides, int(classes[-1]) + 1
    sums = rows.new_zeros(2 * count, rows.shape[1]).index_add_(0, groups, rows)
    return sums.view(count, 2, -1), groups.bincount(minlength=2 * count).view(count, 2)
