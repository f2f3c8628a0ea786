"""k-reciprocal re-ranking (Zhong et al., 2017, https://arxiv.org/abs/1701.08398), with no N x N array.

It needs only each image's nearest neighbours and its largest distance. The encoding V is kept sparse.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from heads.links import move
from utils.messages import progress

from .retrieval import Embedded

K1, K2, LAMBDA = 20, 6, 0.3
_BLOCK = 2**24  # distances held at a time
_ROWS = 1024  # of V, at a time


class Sparse(NamedTuple):
    """Entries in the order of their rows."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    def gather(self, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The entries of those rows: the place in `wanted` that each is for, its column and its value."""
        starts, stops = torch.searchsorted(self.rows, wanted), torch.searchsorted(self.rows, wanted, right=True)
        owner = torch.repeat_interleave(stops - starts)
        entries = torch.arange(len(owner)) + (stops - (stops - starts).cumsum(0))[owner]
        return owner, self.columns[entries], self.values[entries]


class Reranked:
    """Called with the indices of some queries, it gives their distances [q, G] to the whole gallery."""

    def __init__(self, queries: Embedded, gallery: Embedded, devices: Sequence[torch.device]) -> None:
        parts = [queries] if queries is gallery else [queries, gallery]
        is_kept = torch.cat([part.identities >= 0 for part in parts])  # junk is dropped before anything else
        pool = torch.cat([part.features for part in parts])
        pool = pool if is_kept.all() else pool[is_kept]
        self._queries, self._gallery, self._place_in_pool = queries, gallery, is_kept.cumsum(0) - 1
        nearest, self._largest = _neighbours(pool, devices)
        self._encoding = encoding = _averaged(_encode(pool, nearest, self._largest), nearest[:, :K2])

        in_gallery = is_kept.nonzero()[:, 0] - (len(is_kept) - len(gallery.features))  # negative for a query
        entries = (in_gallery[encoding.rows] >= 0).nonzero()[:, 0]
        entries = entries[encoding.columns[entries].argsort()]
        self._inverted = Sparse(encoding.columns[entries], in_gallery[encoding.rows[entries]], encoding.values[entries])

    def __call__(self, indices: Tensor) -> Tensor:
        places, size = self._place_in_pool[indices], len(self._gallery.features)
        query, neighbour, weight = self._encoding.gather(places)
        entry, image, other_weight = self._inverted.gather(neighbour)
        overlap = torch.zeros(len(indices) * size).index_add_(
            0, query[entry] * size + image, weight[entry].minimum(other_weight)
        )
        jaccard = 1 - overlap / (2 - overlap)
        original = (2 - 2 * self._queries.features[indices] @ self._gallery.features.T) / self._largest[places, None]
        return jaccard.view_as(original).lerp_(original, LAMBDA)


def _neighbours(pool: Tensor, devices: Sequence[torch.device]) -> tuple[Tensor, Tensor]:
    """Each image's K1 + 1 nearest [N, K1 + 1], of which it is itself the first; and its largest distance [N]."""
    copies, step = {device: move(pool, device) for device in devices}, max(1, _BLOCK // len(pool))
    nearest, least = [], []
    for start, device in zip(progress(range(0, len(pool), step), desc="re-ranking"), cycle(devices)):
        cosines = copies[device][start : start + step] @ copies[device].T
        least.append(cosines.amin(1))
        cosines.diagonal(start).fill_(2)
        nearest.append(cosines.topk(min(K1 + 1, len(pool))).indices)
    joined = (torch.cat([move(part, pool.device) for part in parts]) for parts in (nearest, least))
    return next(joined), (2 - 2 * next(joined)).clamp(min=1e-12)


def _reciprocal(nearest: Tensor, k: int) -> Tensor:
    """R(i, k) as rows [N, k + 1], with -1 in the places of neighbours that don't return the favour."""
    nearest, images = nearest[:, : k + 1], torch.arange(len(nearest))
    mutual = [(nearest[nearest[rows]] == rows[:, None, None]).any(2) for rows in images.split(_ROWS)]
    return nearest.masked_fill(~torch.cat(mutual), -1)


def _encode(pool: Tensor, nearest: Tensor, largest: Tensor) -> Sparse:
    """V: weights on each image's expanded reciprocal set, which sum to 1."""
    wide, narrow, parts = _reciprocal(nearest, K1), _reciprocal(nearest, K1 // 2), []
    for rows in torch.arange(len(pool)).split(_ROWS):
        own = wide[rows]  # [n, K1 + 1]
        theirs = narrow[own].masked_fill(own[:, :, None] < 0, -1)  # [n, K1 + 1, K1 / 2 + 1]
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
    """Each row becomes the mean of the rows of its nearest [N, K2]."""
    (size, k), parts = nearest.shape, []
    for rows in torch.arange(size).split(_ROWS):
        owner, columns, values = encoding.gather(nearest[rows].flatten())
        keys, place = (rows[owner // k] * size + columns).unique(return_inverse=True)
        parts.append((keys // size, keys % size, torch.zeros(len(keys)).index_add_(0, place, values / k)))
    return Sparse(*map(torch.cat, zip(*parts, strict=True)))
