"""Verification: true-accept rates and their thresholds, for a list of pairs, a labelled set's pairs, or templates.

A threshold is a cosine, and a pair is accepted when its cosine is above it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import cycle, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import Templates
from heads.links import move
from models.on_cpu import matrix_product
from utils.errors import UserError

from .retrieval import Curve, Embedded

FOLDS = 10
FALSE_ACCEPT_POWERS = (1, 2, 3, 4)  # rates of 1e-1 to 1e-4, for a list of pairs
ALL_POWERS = (1, 2, 3, 4, 5, 6)
CLEARANCE = 1e-6  # a threshold lies this far above the best impostor that it rejects, to allow for float32's rounding
BINS = 2**20  # of 2e-6 each, which is about float32's error in a cosine
SIDE = 1024  # of a block of pairs
_ROWS = 1024  # templates, or images, at a time

Scores = dict[str, float | None]


class Roc:
    """A ROC curve, from distinct cosines in rising order and how many genuine and impostor pairs have each."""

    def __init__(self, cosines: np.ndarray, genuine: np.ndarray, impostors: np.ndarray) -> None:
        # Place i stands for a threshold just above cosines[i], and place 0 for one that accepts everything.
        self._cosines = np.concatenate([[-1 - 2 * CLEARANCE], cosines])
        self._true, self._false = (each.sum() - np.concatenate([[0], each.cumsum()]) for each in (genuine, impostors))

    @classmethod
    def of_pairs(cls, cosines: np.ndarray, same: np.ndarray) -> "Roc":
        distinct = np.unique(cosines)
        at_most = (np.searchsorted(np.sort(cosines[kind]), distinct, "right") for kind in (same, ~same))
        return cls(distinct, *(np.diff(counts, prepend=0) for counts in at_most))

    def at_false_accept_rates(self, powers: Sequence[int], nearest: bool = False) -> Scores:
        """The true-accept rate and the threshold at each false-accept rate of at most 10 ** -power.

        A score is None if there are too few impostors. With `nearest`, the nearest rate counts, as in IJB's papers.
        """
        rates: Scores = {}
        thresholds: Scores = {}
        for power in powers:
            allowed = self._false[0] / 10**power
            place = self._first_with(allowed)
            if nearest and place and self._false[place - 1] - allowed <= allowed - self._false[place]:
                place = self._first_with(self._false[place - 1])
            is_known = self._true[0] and (nearest or allowed >= 1)
            rates[f"tar_at_far_1e-{power}"] = float(self._true[place] / self._true[0]) if is_known else None
            thresholds[f"threshold_at_far_1e-{power}"] = float(self._cosines[place]) + CLEARANCE if is_known else None
        return rates | thresholds

    def at_best_accuracy(self) -> Scores:
        """The best accuracy, and its threshold, which lies midway between two neighbouring cosines."""
        right = self._true + (self._false[0] - self._false)
        place = int(right.argmax())
        threshold = self._cosines[place : place + 2].mean() + CLEARANCE * (place + 1 == len(right))
        accuracy = right[place] / (self._true[0] + self._false[0])
        return {"best_accuracy": float(accuracy), "threshold_at_best_accuracy": float(threshold)}

    def curves(self) -> dict[str, Curve]:
        if not (self._true[0] and self._false[0]):
            return {}
        rates = np.geomspace(max(1e-7, 1 / self._false[0]), 1, 200)
        places = [self._first_with(rate * self._false[0] + 1e-9) for rate in rates]
        return {"roc": Curve(rates, self._true[places] / self._true[0])}

    def _first_with(self, most_false_accepts: float) -> int:
        return bisect_left(self._false, -most_false_accepts, key=lambda count: -count)


def verify(first: Tensor, second: Tensor, same: Tensor) -> tuple[Scores, Roc]:
    """LFW's ten-fold accuracy and the true-accept rates, for P pairs of unit features [P, D]."""
    if len(same) < FOLDS:
        raise UserError(f"{len(same)} pairs are too few for {FOLDS} folds: give at least {FOLDS}")
    distances = (first.double() - second.double()).square().sum(1)  # [P]
    thresholds = torch.arange(400, dtype=torch.float64) / 100

    def right(distances: Tensor, same: Tensor) -> Tensor:  # -> [thresholds] pairs judged rightly
        accepted, wrongly = (torch.searchsorted(distances[kind].sort().values, thresholds) for kind in (same, ~same))
        return accepted + (~same).sum() - wrongly

    folds = list(zip(distances.tensor_split(FOLDS), same.tensor_split(FOLDS), strict=True))
    by_fold = torch.stack([right(*fold) for fold in folds])  # [folds, thresholds]
    best_elsewhere = (by_fold.sum(0) - by_fold).argmax(1)  # argmax takes the first, so the lowest
    accuracies = by_fold[range(FOLDS), best_elsewhere].double() / torch.tensor([len(fold) for fold, _ in folds])
    scores: Scores = {"accuracy": float(accuracies.mean()), "accuracy_std": float(accuracies.std(correction=0))}
    roc = Roc.of_pairs(1 - distances.numpy() / 2, same.numpy())
    return scores | roc.at_false_accept_rates(FALSE_ACCEPT_POWERS) | roc.at_best_accuracy(), roc


def roc_of_all_pairs(queries: Embedded, gallery: Embedded, devices: Sequence[torch.device]) -> Roc:
    """The ROC of every query with every gallery image, from a histogram of their cosines.

    Junk does not count, nor does one identity in one camera or sighting. If `queries is gallery`, a pair counts once.
    """
    counts = {device: torch.zeros(2 * BINS + 1, dtype=torch.long, device=device) for device in devices}
    corners = product(range(0, len(queries.features), SIDE), range(0, len(gallery.features), SIDE))
    needed = ((row, column) for row, column in corners if queries is not gallery or row <= column)
    for (row, column), device in zip(needed, cycle(devices)):
        left, right = queries.rows(slice(row, row + SIDE), device), gallery.rows(slice(column, column + SIDE), device)
        bins = matrix_product(left.features, right.features).add_(1).mul_(BINS / 2).clamp_(0, BINS - 1).long()
        same = left.identities[:, None] == right.identities
        counted = (left.identities[:, None] >= 0) & (right.identities >= 0)
        counted &= ~same | left.in_another_view(right)
        if queries is gallery and row == column:
            counted.triu_(1)
        places = bins.add_(same, alpha=BINS).masked_fill_(~counted, 2 * BINS).flatten()
        counts[device].scatter_add_(0, places, places.new_ones(()).expand_as(places))
    total = sum(move(each, torch.device("cpu")) for each in counts.values())
    impostors, genuine = total[:-1].view(2, BINS).numpy()  # type: ignore[index]
    (used,) = (impostors + genuine).nonzero()
    return Roc((used + 0.5) * 2 / BINS - 1, genuine[used], impostors[used])


def template_scores(data: Templates, features: Tensor) -> tuple[Scores, Roc]:
    """IJB's 1:1 protocol. `features` [N, D] are not normalised, since their length weighs an image's quality."""
    roc = Roc.of_pairs(pair_cosines(template_features(data, features), data.pairs), data.same)
    return roc.at_false_accept_rates(ALL_POWERS, nearest=True) | roc.at_best_accuracy(), roc


def template_features(data: Templates, features: Tensor) -> Tensor:  # -> [T, D]
    """Each template's unit feature: the sum over its media of each one's mean feature."""
    media = np.unique(data.media, return_inverse=True)[1]
    _, group, sizes = np.unique(data.templates * (media.max() + 1) + media, return_inverse=True, return_counts=True)
    weights, templates = torch.from_numpy(data.weights / sizes[group]), torch.from_numpy(data.templates)
    sums = torch.zeros(int(templates.max()) + 1, features.shape[1], dtype=torch.float64)
    for rows, weight, template in zip(*(each.split(_ROWS) for each in (features, weights, templates)), strict=True):
        sums.index_add_(0, template, rows * weight[:, None])
    return F.normalize(sums).float()


def pair_cosines(templates: Tensor, pairs: np.ndarray) -> np.ndarray:  # -> [P]
    """Each pair's cosine, picked from blocks of a matrix product, which is far quicker than gathering rows."""
    cosines, block_of = np.empty(len(pairs), np.float32), pairs[:, 0] // _ROWS
    for block in range(block_of.max() + 1):
        chosen = np.flatnonzero(block_of == block)
        if len(chosen):
            products = (templates[block * _ROWS : (block + 1) * _ROWS] @ templates.T).numpy()
            cosines[chosen] = products[pairs[chosen, 0] % _ROWS, pairs[chosen, 1]]
    return cosines
