"""From embeddings to groups: labels spread along the links between near images, and then alike groups merge."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.identities import connected
from tools.search import ClassSearch
from utils.messages import progress

NEIGHBOURS, CLOSEST, ROUNDS = 15, 5, 30
COPY = 1 - 1e-5  # the cosine between copies of one image is above this
_BLOCK = 16384  # images
Devices = Sequence[torch.device]


class Links(NamedTuple):
    others: Tensor  # [N, 15] each image's nearest images
    cosines: Tensor  # [N, 15] and -inf where there is no link


class Merges(NamedTuple):
    """The pairs of groups that average linkage joins."""

    one: np.ndarray  # [M]
    other: np.ndarray  # [M]
    cosines: np.ndarray  # [M] the mean between their images

    def applied(self, groups: np.ndarray, threshold: float) -> np.ndarray:
        """The images' `groups` [N] after the merges at that cosine or more, numbered from 0."""
        made = self.cosines >= threshold
        return np.unique(connected(groups.max() + 1, self.one[made], self.other[made])[groups], return_inverse=True)[1]


def group(vectors: Tensor, link: float, merge: float, devices: Devices) -> np.ndarray:
    """The groups [N] of `vectors` [N, D] of unit length, by those two thresholds."""
    groups = spread_labels(find_links(vectors, devices), link)
    return average_linkage(vectors, groups, merge, devices).applied(groups, merge)


def find_links(vectors: Tensor, devices: Devices) -> Links:
    """From each image to its 5 nearest, and to those of its 15 nearest that have it among theirs."""
    search, own = ClassSearch(vectors, devices), torch.arange(len(vectors))
    k = min(NEIGHBOURS, max(1, len(vectors) - 1))
    blocks = progress(own.split(_BLOCK), desc="finding neighbours", unit=" blocks")
    cosines, others = map(torch.cat, zip(*(search.nearest_others(vectors[b], b, k) for b in blocks), strict=True))
    is_link = torch.cat([(others[others[b]] == b[:, None, None]).any(2) for b in own.split(_BLOCK)])
    is_link[:, :CLOSEST] = True
    return Links(others, cosines.masked_fill_(~is_link, -torch.inf))


def spread_labels(links: Links, threshold: float) -> np.ndarray:
    """Label propagation. In each round, half of the images take the label whose links weigh the most."""
    weights = torch.where(links.cosines >= threshold, links.cosines.clamp(min=1e-6), 0)
    labels, linked = torch.arange(len(weights)), weights.any(1).nonzero()[:, 0]
    draw = torch.Generator().manual_seed(0)
    for _ in range(ROUNDS):
        half = linked[torch.rand(len(linked), generator=draw) < 0.5]
        around = labels[links.others[half]]  # [n, 15]
        votes = ((around[:, :, None] == around[:, None]) * weights[half, None]).sum(2)
        labels[half] = around.gather(1, votes.argmax(1, keepdim=True))[:, 0]
    return labels.unique(return_inverse=True)[1].numpy()


def group_means(vectors: Tensor, groups: np.ndarray) -> tuple[Tensor, Tensor]:
    """The means [G, D] and the sizes [G]. The product of two means is the mean cosine between the groups' images."""
    sizes = torch.from_numpy(np.bincount(groups))
    sums = vectors.new_zeros(len(sizes), vectors.shape[1]).index_add_(0, torch.from_numpy(groups), vectors)
    return sums.div_(sizes[:, None]), sizes


def fits(vectors: Tensor, means: Tensor, sizes: Tensor) -> Tensor:
    """[n] each image's mean cosine with the others of its group, from that group's mean [n, D] and size [n]."""
    return (torch.linalg.vecdot(vectors, means) * sizes - 1) / (sizes - 1).clamp(min=1)


def average_linkage(vectors: Tensor, groups: np.ndarray, floor: float, devices: Devices) -> Merges:
    """Merges groups that are each other's nearest, round by round, down to a mean cosine of `floor`.

    A merged group is no nearer to a third than the nearer of its parts was. So a group whose nearest is below the floor
    is finished, and one that has not changed searches again only if its nearest has fallen behind its runner-up.
    """
    means, sizes = group_means(vectors, groups)
    numbers = stale = torch.arange(len(means))  # of the unfinished groups; and the places of those that must search
    best, runner_up, nearest = torch.empty(len(means)), torch.empty(len(means)), torch.empty_like(numbers)
    merges = [(numbers[:0], numbers[:0], best[:0].clone())]
    while len(means) > 1:
        cosines, others = ClassSearch(means, devices).nearest_others(means[stale], stale, k=2)
        (best[stale], runner_up[stale]), nearest[stale], places = cosines.T, others[:, 0], torch.arange(len(means))
        # Among ties, as between copies, hardly any two are each other's nearest.
        joins = (best >= floor) & ((nearest[nearest] == places) | (best >= best.max().clamp(max=COPY)))
        merges.append((numbers[joins], numbers[nearest[joins]], best[joins]))
        first = torch.from_numpy(connected(len(means), places[joins].numpy(), nearest[joins].numpy()))
        leaves, has_changed = first != places, first.bincount()[first] > 1
        totals = sizes.index_add(0, first[leaves], sizes[leaves])
        shares = (sizes / totals[first])[leaves, None]
        means.index_add_(0, first[leaves], (means[leaves] - means[first[leaves]]) * shares)
        stays = ~leaves & (has_changed | (best >= floor))
        follows, nearest = (has_changed[nearest] & ~has_changed).nonzero()[:, 0], first[nearest]
        for block in follows.split(_BLOCK):
            best[block] = torch.linalg.vecdot(means[block], means[nearest[block]])
        stale = (has_changed | (best < runner_up) | ~stays[nearest])[stays].nonzero()[:, 0]
        nearest = (stays.cumsum(0) - 1)[nearest]
        state = means, totals, numbers, best, runner_up, nearest
        means, sizes, numbers, best, runner_up, nearest = (each[stays] for each in state)
    return Merges(*(torch.cat(parts).numpy() for parts in zip(*merges, strict=True)))
