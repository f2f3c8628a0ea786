"""k-reciprocal re-ranking (Zhong et al., 2017, https://arxiv.org/abs/1701.08398), with no N x N array.

It needs only each image's nearest neighbours and its largest distance. The encoding V is kept sparse.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from heads.links import move
from models.on_cpu import matrix_product
from utils.evaluation.retrieval import Embedded
from utils.messages import progress

MOST_NEIGHBOURS = 200  # an image's work grows with the cube of k1
_BLOCK = 7 * 2**20  # distances held at a time; from 32 MiB on, glibc would map each block anew
_ENTRIES = 2**19  # of V, gathered at a time


@dataclass(frozen=True)
class Reranking:
    """The paper's k1, k2 and lambda."""

    k1: int = 20  # neighbours among which the reciprocal ones are found
    k2: int = 6  # neighbours over which an encoding is averaged
    weight: float = 0.3  # of the original distance

    def __call__(self, queries: Embedded, gallery: Embedded, devices: Sequence[torch.device]) -> "Reranked":
        return Reranked(queries, gallery, devices, self)

    def __str__(self) -> str:
        settings = f" with k1 {self.k1}, k2 {self.k2} and lambda {self.weight:g}"
        return "re-ranked" if self == Reranking() else f"re-ranked{settings}"


class Sparse(NamedTuple):
    """Entries in the order of their rows."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    def lengths(self, wanted: Tensor) -> Tensor:
        return torch.searchsorted(self.rows, wanted, right=True) - torch.searchsorted(self.rows, wanted)

    def gather(self, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The entries of those rows: the place in `wanted` that each is for, its column and its value."""
        starts, stops = torch.searchsorted(self.rows, wanted), torch.searchsorted(self.rows, wanted, right=True)
        owner = torch.repeat_interleave(stops - starts)
        entries = torch.arange(len(owner)) + (stops - (stops - starts).cumsum(0))[owner]
        return owner, self.columns[entries], self.values[entries]


class Reranked:
    """Called with the indices of some queries, it gives their distances [q, G] to the whole gallery."""

    def __init__(
        self, queries: Embedded, gallery: Embedded, devices: Sequence[torch.device], settings: Reranking
    ) -> None:
        k1, k2, self._weight = astuple(settings)
        parts = [queries] if queries is gallery else [queries, gallery]
        is_kept = torch.cat([part.identities >= 0 for part in parts])  # junk is dropped before anything else
        pool = torch.cat([part.features for part in parts])
        pool = pool if is_kept.all() else pool[is_kept]
        self._queries, self._gallery, self._place_in_pool = queries, gallery, is_kept.cumsum(0) - 1
        nearest, self._largest = _neighbours(pool, max(k1 + 1, k2), devices)
        self._encoding = encoding = _averaged(_encode(pool, nearest, self._largest, k1), nearest[:, :k2])

        in_gallery = is_kept.nonzero()[:, 0] - (len(is_kept) - len(gallery.features))  # negative for a query
        entries = (in_gallery[encoding.rows] >= 0).nonzero()[:, 0]
        entries = entries[encoding.columns[entries].argsort()]
        self._inverted = Sparse(encoding.columns[entries], in_gallery[encoding.rows[entries]], encoding.values[entries])

    def __call__(self, indices: Tensor) -> Tensor:
        places, size = self._place_in_pool[indices], len(self._gallery.features)
        query, neighbour, weight = self._encoding.gather(places)
        overlap = torch.zeros(len(indices) * size)
        # Identical images all have the same neighbours, so one neighbour can lead to most of the gallery.
        for part in _in_parts(self._inverted.lengths(neighbour)):
            entry, image, other_weight = self._inverted.gather(neighbour[part])
            overlap.index_add_(0, query[part][entry] * size + image, weight[part][entry].minimum(other_weight))
        jaccard = 1 - overlap / (2 - overlap)
        cosines = matrix_product(self._gallery.features, self._queries.features[indices]).T
        original = (2 - 2 * cosines) / self._largest[places, None]
        return jaccard.view_as(original).lerp_(original, self._weight)


def _in_parts(costs: Tensor) -> tuple[Tensor, ...]:
    """The indices of `costs`, cut into runs that each cost about _ENTRIES."""
    _, lengths = (costs.cumsum(0) // _ENTRIES).unique_consecutive(return_counts=True)
    return torch.arange(len(costs)).split(lengths.tolist())


def _neighbours(pool: Tensor, count: int, devices: Sequence[torch.device]) -> tuple[Tensor, Tensor]:
    """Each image's nearest [N, count], of which it is itself the first; and its largest distance [N]."""
    copies, step = {device: move(pool, device) for device in devices}, max(1, _BLOCK // len(pool))
    nearest, least = [], []
    for start, device in zip(progress(range(0, len(pool), step), desc="re-ranking"), cycle(devices)):
        cosines = matrix_product(copies[device], copies[device][start : start + step]).T  # [step, N]
        least.append(cosines.amin(1))
        cosines.diagonal(start).fill_(2)
        nearest.append(cosines.topk(min(count, len(pool))).indices)
    joined = (torch.cat([move(part, pool.device) for part in parts]) for parts in (nearest, least))
    return next(joined), (2 - 2 * next(joined)).clamp(min=1e-12)


def _reciprocal(nearest: Tensor, k: int) -> Tensor:
    """R(i, k) as rows [N, k + 1], with -1 in the places of neighbours that don't return the favour."""
    nearest, parts = nearest[:, : k + 1], _in_parts(torch.full([len(nearest)], (k + 1) ** 2))
    mutual = [(nearest[nearest[rows]] == rows[:, None, None]).any(2) for rows in parts]
    return nearest.masked_fill(~torch.cat(mutual), -1)


def _encode(pool: Tensor, nearest: Tensor, largest: Tensor, k1: int) -> Sparse:
    """V: weights on each image's expanded reciprocal set, which sum to 1."""
    wide, narrow, parts = _reciprocal(nearest, k1), _reciprocal(nearest, round(k1 / 2)), []
    for rows in _in_parts(torch.full([len(pool)], wide.shape[1] ** 2)):
        own = wide[rows]  # [n, k1 + 1]
        theirs = narrow[own].masked_fill(own[:, :, None] < 0, -1)  # [n, k1 + 1, k1 / 2 + 1]
        shared = ((theirs[..., None] == own[:, None, None]).any(3) & (theirs >= 0)).sum(2)
        joins = 3 * shared > 2 * (theirs >= 0).sum(2)
        members = torch.cat([own, theirs.masked_fill(~joins[:, :, None], -1).flatten(1)], 1)
        keys = (rows[:, None] * len(pool) + members)[members >= 0].unique()
        i, j = keys // len(pool), keys % len(pool)
        cosines = torch.cat([(pool[a] * pool[b]).sum(1) for a, b in zip(i.split(4096), j.split(4096), strict=True)])
        weights = (-(2 - 2 * cosines) / largest[i]).exp()
        parts.append((i, j, weights / torch.zeros(len(pool)).index_add_(0, i, weights)[i]))
    return Sparse(*map(torch.cat, zip(*parts, strict=True)))


def _averaged(encoding: Sparse, nearest: Tensor) -> Sparse:
    """Each row becomes the mean of the rows of its nearest [N, k2]."""
    (size, k), parts = nearest.shape, []
    for rows in _in_parts(encoding.lengths(torch.arange(size))[nearest].sum(1)):
        owner, columns, values = encoding.gather(nearest[rows].flatten())
        keys, place = (rows[owner // k] * size + columns).unique(return_inverse=True)
        parts.append((keys // size, keys % size, torch.zeros(len(keys)).index_add_(0, place, values / k)))
    return Sparse(*map(torch.cat, zip(*parts, strict=True)))
