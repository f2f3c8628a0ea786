"""Verification: LFW's ten-fold accuracy, and the true-accept rate and its threshold at given false-accept rates.

A threshold is a cosine, and a pair is accepted when its cosine is above it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from utils.errors import UserError

FOLDS = 10
FALSE_ACCEPT_POWERS = (1, 2, 3, 4)  # rates of 1e-1 to 1e-4, for a list of pairs
ALL_POWERS = (1, 2, 3, 4, 5, 6)
_CLEARANCE = 1e-6  # of a threshold above the best impostor that it rejects, which float32 could round either way

Scores = dict[str, float | None]


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Roc:
    """From distinct cosines in rising order, and how many genuine and impostor pairs have each."""

    def __init__(self, cosines: np.ndarray, genuine: np.ndarray, impostors: np.ndarray) -> None:
        # Place i stands for a threshold just above cosines[i], and place 0 for one that accepts everything.
        self._cosines = np.concatenate([[-1 - 2 * _CLEARANCE], cosines])
        self._true, self._false = (each.sum() - np.concatenate([[0], each.cumsum()]) for each in (genuine, impostors))

    @classmethod
    def of_pairs(cls, cosines: np.ndarray, same: np.ndarray) -> "Roc":
        distinct = np.unique(cosines)
        at_most = (np.searchsorted(np.sort(cosines[kind]), distinct, "right") for kind in (same, ~same))
        return cls(distinct, *(np.diff(counts, prepend=0) for counts in at_most))

    def at_false_accept_rates(self, powers: Sequence[int], nearest: bool = False) -> Scores:
        """At the highest rate that is not above each target; or as IJB's papers do, at the `nearest` one.

        Without `nearest`, a score is None where there are too few impostors to measure it.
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
            thresholds[f"threshold_at_far_1e-{power}"] = float(self._cosines[place]) + _CLEARANCE if is_known else None
        return rates | thresholds

    def at_best_accuracy(self) -> Scores:
        """Its threshold lies midway between the two cosines that it parts."""
        right = self._true + (self._false[0] - self._false)
        place = int(right.argmax())
        threshold = self._cosines[place : place + 2].mean() + _CLEARANCE * (place + 1 == len(right))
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


def verification_scores(first: Tensor, second: Tensor, same: Tensor) -> Scores:
    """Of P pairs of unit features [P, D]."""
    return verify(first, second, same)[0]


def verify(first: Tensor, second: Tensor, same: Tensor) -> tuple[Scores, Roc]:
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
