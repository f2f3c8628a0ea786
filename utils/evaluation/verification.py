"""Face verification: LFW's ten-fold accuracy, and the true-accept rate at given false-accept rates."""

import torch
from torch import Tensor

from utils.errors import UserError

FOLDS = 10
FALSE_ACCEPT_POWERS = (1, 2, 3, 4)  # rates of 1e-1 to 1e-4


def verification_scores(first: Tensor, second: Tensor, same: Tensor) -> dict[str, float | None]:
    """Of P pairs of unit features [P, D]. A TAR is None where there are too few different pairs to measure it."""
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
    scores: dict[str, float | None] = {
        "accuracy": float(accuracies.mean()),
        "accuracy_std": float(accuracies.std(correction=0)),
    }

    impostors = distances[~same].sort().values
    for power in FALSE_ACCEPT_POWERS:
        allowed = len(impostors) // 10**power
        rate = float((distances[same] < impostors[allowed]).double().mean()) if allowed and same.any() else None
        scores[f"tar_at_far_1e-{power}"] = rate
    return scores
