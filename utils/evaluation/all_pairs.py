"""The ROC of all the pairs of a labelled set. The cosines are counted into a histogram, and never kept."""

from collections.abc import Sequence
from itertools import cycle, product

import torch

from heads.links import move

from .retrieval import Embedded
from .verification import Roc

BINS = 2**20  # of 2e-6 each, which is about float32's error in a cosine
SIDE = 1024  # of a block of pairs


def roc_of_all_pairs(queries: Embedded, gallery: Embedded, devices: Sequence[torch.device]) -> Roc:
    """Junk does not count, nor does one identity in one camera. If `queries is gallery`, each pair counts once."""
    counts = {device: torch.zeros(2 * BINS + 1, dtype=torch.long, device=device) for device in devices}
    corners = product(range(0, len(queries.features), SIDE), range(0, len(gallery.features), SIDE))
    needed = ((row, column) for row, column in corners if queries is not gallery or row <= column)
    for (row, column), device in zip(needed, cycle(devices)):
        left, right = queries.rows(slice(row, row + SIDE), device), gallery.rows(slice(column, column + SIDE), device)
        bins = (left.features @ right.features.T).add_(1).mul_(BINS / 2).clamp_(0, BINS - 1).long()  # [SIDE, SIDE]
        same = left.identities[:, None] == right.identities
        counted = (left.identities[:, None] >= 0) & (right.identities >= 0)
        counted &= ~(same & (left.cameras[:, None] == right.cameras))
        if queries is gallery and row == column:
            counted.triu_(1)
        places = bins.add_(same, alpha=BINS).masked_fill_(~counted, 2 * BINS).flatten()
        counts[device].scatter_add_(0, places, places.new_ones(()).expand_as(places))
    total = sum(move(each, torch.device("cpu")) for each in counts.values())
    impostors, genuine = total[:-1].view(2, BINS).numpy()  # type: ignore[index]
    (used,) = (impostors + genuine).nonzero()
    return Roc((used + 0.5) * 2 / BINS - 1, genuine[used], impostors[used])
