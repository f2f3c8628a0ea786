"""The two thresholds, from labelled images that are grouped amid the pile.

By themselves, a few identities are easy to tell apart, and so are identities with many images. Either would give
thresholds that are far too loose. So the trials have the pile around them, and as few images of each as the pile has.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tools.search import ClassSearch

from .grouping import COPY, Devices, average_linkage, find_links, fits, group_means, spread_labels
from .scores import Trial

MOST_OF_THE_PILE = 10_000  # images in a trial; farther ones could hardly share a group with a labelled one
_CUT = (0, 0.03, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.87, 0.95)  # the shares of the links that the tried thresholds cut
_STEPS = 40  # of the merging's threshold, from the mean of all cosines to 1
_SEEDS, _ROUNDS, _MOST_DRAWS = 300, 4, 4


class Choice(NamedTuple):
    link: float
    merge: float
    whole: tuple[Trial, np.ndarray]  # of all the labelled images, with the groups at those thresholds
    draws: list[tuple[Trial, np.ndarray]]  # the same for those that are thinned to be like the pile

    def f_of_the_pile(self) -> float:
        return float(np.mean([trial.f_of_the_pile(groups) for trial, groups in self.draws]))

    def individuals(self, sizes: np.ndarray) -> list[int]:
        """The likely range in a pile whose groups have those sizes [G]."""
        ranges = [trial.individuals(groups, sizes) for trial, groups in self.draws]
        return [round(end) for end in np.mean(ranges, 0)]


class _Amid:
    """Some vectors and then the pile's nearest, linked once to be grouped by many thresholds."""

    def __init__(self, vectors: Tensor, pile: Tensor, allowed: Tensor, most: int, devices: Devices) -> None:
        rows = nearest_rows(pile, vectors, most, devices, below=COPY)
        self.vectors = torch.cat([vectors, pile[rows[allowed[rows]]]])
        self.links, self.devices = find_links(self.vectors, devices), devices

    def groups(self, link: float, merges: list[float]) -> list[np.ndarray]:
        start = spread_labels(self.links, link)
        joined = average_linkage(self.vectors, start, min(merges), self.devices)
        return [joined.applied(start, merge) for merge in merges]


def choose_thresholds(
    pile: Tensor,
    labelled: Tensor,
    trial: Trial,
    devices: Devices,
    link: float | None = None,
    merge: float | None = None,
) -> Choice:
    """The best, unless they are given. It supposes at first that most individuals have one image in the pile.

    Each round then takes the sizes of the groups that it gets. From the other end, merged individuals would look large.
    """
    seeds = pile[torch.randperm(len(pile), generator=torch.Generator().manual_seed(0))[:_SEEDS]]
    everybody, strangers = torch.ones(len(pile), dtype=torch.bool), _strangers(pile, labelled, trial.labels, devices)
    around, whole = (_Amid(each, pile, everybody, MOST_OF_THE_PILE, devices) for each in (seeds, labelled))
    sizes, count = np.ones(1, int), 0
    for _ in range(_ROUNDS):
        kept = len(trial.thinned(sizes, 0))
        if kept < 1.1 * count:
            break
        count, trials, amids = kept, [trial], [whole]
        if kept < 0.5 * len(labelled):
            draws = [trial.thinned(sizes, seed) for seed in range(np.clip(1000 // kept, 1, _MOST_DRAWS))]
            trials = [Trial(trial.labels[rows], trial.sightings[rows], trial.pile_size) for rows in draws]
            amids = [_Amid(labelled[rows], pile, strangers, 2000 + 4 * kept, devices) for rows in draws]
        best = _best(trials, amids, link, merge)
        if trials[0] is trial:
            break
        (groups,) = around.groups(best[0], [best[1]])
        sizes = np.bincount(groups)[groups[: len(seeds)]]
    results = [amid.groups(best[0], [best[1]])[0] for amid in (whole, *amids)]
    return Choice(*best, (trial, results[0]), list(zip(trials, results[1:], strict=True)))


def _strangers(pile: Tensor, labelled: Tensor, labels: np.ndarray, devices: Devices) -> Tensor:
    """[N] which of the pile's images are no labelled identity's, as far as one can tell.

    An identity is in the pile if some image fits it as well as its own do. All that nearly do are then taken for it.
    """
    means, sizes = group_means(labelled, labels)
    fit = fits(labelled, means[labels], sizes[labels])
    usual = group_means(fit[:, None], labels)[0][:, 0].masked_fill(sizes == 1, 1)
    spread = (fit - usual[labels])[sizes[labels] > 1].std()
    cosines, nearest = (each[:, 0] for each in ClassSearch(means, devices).nearest(pile, k=1))
    return ~torch.isin(nearest, nearest[cosines >= usual[nearest]]) | (cosines < usual[nearest] - 2 * spread)


def _best(trials: list[Trial], amids: list[_Amid], link: float | None, merge: float | None) -> tuple[float, float]:
    """On a grid. Its values have four decimals, so that the printed ones give the same groups."""
    cosines, unrelated = amids[0].links.cosines, float(amids[0].vectors.mean(0).square().sum())
    links = _floored(np.quantile(cosines[cosines.isfinite()], _CUT)) if link is None else [link]
    merges = _floored(np.linspace(unrelated, 1, _STEPS + 1)[_STEPS // 8 : -1]) if merge is None else [merge]
    scores = torch.zeros(1, len(links), len(merges))
    for trial, amid in zip(trials, amids, strict=True):
        scores += torch.tensor([list(map(trial.f_among_strangers, amid.groups(each, merges))) for each in links])
    # Against chance, a point counts with the eight around it, and about three times as much as each of them.
    smooth = (F.avg_pool2d(F.pad(scores, [1] * 4, "replicate"), 3, 1) + scores / 4)[0]
    best = (smooth >= smooth.max() - 1e-6).nonzero().float()
    row, column = best[(best - best.mean(0)).norm(dim=1).argmin()].int().tolist()  # the middle of a tie
    return links[row], merges[column]


def _floored(values: np.ndarray) -> list[float]:
    return (np.floor(values.astype(float) * 1e4) / 1e4).tolist()


def nearest_rows(vectors: Tensor, others: Tensor, most: int, devices: Devices, below: float = 2) -> Tensor:
    """The indices, in order, of the `most` vectors that are nearest to any of the others, with cosines `below` that."""
    cosines = ClassSearch(others, devices).nearest(vectors, k=1)[0][:, 0]
    order = cosines.argsort(descending=True, stable=True)
    return order[cosines[order] < below][:most].sort().values
