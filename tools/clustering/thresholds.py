"""The two thresholds, from labelled images that are grouped amid the pile.

By themselves, a few identities are easy to tell apart, and would give thresholds that are far too loose.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tools.search import ClassSearch

from .grouping import COPY, Devices, average_linkage, find_links, spread_labels
from .scores import Trial

MOST_OF_THE_PILE = 10_000  # images in the trial; farther ones could hardly share a group with a labelled one
_CUT = (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8)  # the shares of the links that the tried thresholds cut
_STEPS = 40  # of the merging's threshold, from the mean of all cosines to 1


class Choice(NamedTuple):
    link: float
    merge: float
    trial: Trial
    groups: np.ndarray  # of the trial's images, at those thresholds


def choose_thresholds(
    pile: Tensor,
    labelled: Tensor,
    trial: Trial,
    devices: Devices,
    link: float | None = None,
    merge: float | None = None,
) -> Choice:
    """The best on a grid, unless they are given. A threshold is scored together with those beside it."""
    vectors = torch.cat([labelled, pile[nearest_rows(pile, labelled, MOST_OF_THE_PILE, devices, below=COPY)]])
    links, unrelated = find_links(vectors, devices), float(vectors.mean(0).square().sum())
    link_grid = np.quantile(links.cosines[links.cosines.isfinite()], _CUT).tolist() if link is None else [link]
    merge_grid = np.linspace(unrelated, 1, _STEPS + 1)[_STEPS // 8 : -1].tolist() if merge is None else [merge]
    # Rounded, so that the printed thresholds give the same groups when they are passed by hand.
    link_grid, merge_grid = ([np.floor(x * 1e4) / 1e4 for x in g] if len(g) > 1 else g for g in (link_grid, merge_grid))

    starts = [spread_labels(links, threshold) for threshold in link_grid]
    merges = [average_linkage(vectors, start, merge_grid[0], devices) for start in starts]
    scores = [
        [trial.f_among_strangers(each.applied(start, threshold)) for threshold in merge_grid]
        for start, each in zip(starts, merges, strict=True)
    ]
    smooth = F.avg_pool2d(F.pad(torch.tensor(scores)[None], [1] * 4, "replicate"), 3, 1)[0] + torch.tensor(scores) / 4
    best = (smooth >= smooth.max() - 1e-6).nonzero().float()
    row, column = best[(best - best.mean(0)).norm(dim=1).argmin()].int().tolist()  # the middle of a tie
    link, merge = float(link_grid[row]), float(merge_grid[column])
    return Choice(link, merge, trial, merges[row].applied(starts[row], merge))


def nearest_rows(vectors: Tensor, others: Tensor, most: int, devices: Devices, below: float = 2) -> Tensor:
    """The indices, in order, of the `most` vectors that are nearest to any of the others, with cosines `below` that."""
    cosines = ClassSearch(others, devices).nearest(vectors, k=1)[0][:, 0]
    order = cosines.argsort(descending=True, stable=True)
    return order[cosines[order] < below][:most].sort().values
