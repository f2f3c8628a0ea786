"""Nearest-class search over a gallery's or an audit's vectors, with the head's `nearest_classes`."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heads.centers import largest, nearest_classes
from heads.links import Nodes, move
from models.on_cpu import matrix_product
from tools.devices import borrowed
from utils.devices import tf32

QUERIES_AT_ONCE = 1024
# Products at a time. A GPU is quickest with few launches. From 32 MiB on, glibc would map a CPU's every tile anew.
TILE = {"cpu": 7 * 2**20, "cuda": 2**25}
_MOST_ROWS = 2**16  # in a tile, however few the queries are


class Share(NamedTuple):
    """One device's part of the classes."""

    classes: range
    vectors: Tensor  # [rows, D]
    starts: np.ndarray  # [classes + 1] each one's first row, counted over all devices


class _Tiles:
    """Adapts a `Share` to `nearest_classes`. Each call of `products` may overwrite the last one's result."""

    sub_centers = 1  # so that `products` is asked for classes, since ours differ in their numbers of rows

    def __init__(self, share: Share, tile_rows: int, queries: int) -> None:
        self.classes, self._vectors, self._starts = share
        self.device = share.vectors.device
        # Large products of changing sizes would leave a CPU's heap full of holes, so it gets small ones and a buffer.
        self._block_rows = tile_rows if share.vectors.is_cuda else math.ceil(tile_rows / 8)
        has_several_rows = len(share.vectors) > len(self.classes)
        self._maxima = share.vectors.new_empty(min(tile_rows, len(self.classes)) * queries if has_several_rows else 0)

    def products(self, features: Tensor, classes: slice) -> Tensor:
        """Each feature's product with each class's nearest row, [classes, B]."""
        starts, count = self._starts[classes.start : classes.stop + 1] - self._starts[0], classes.stop - classes.start
        if starts[-1] - starts[0] == count:  # one row each
            return matrix_product(self._vectors[starts[0] : starts[-1]], features)

        def of_rows(block: Tensor) -> Tensor:  # [classes, size, D] -> [classes, size, B]
            return matrix_product(block.flatten(0, 1), features).unflatten(0, block.shape[:2])

        blocks, best = list(self._blocks(starts)), self._maxima[: count * len(features)].view(count, len(features))
        for block, out in zip(blocks, best.split(list(map(len, blocks))), strict=True):
            first, *others = block.split(self._block_rows, dim=1)  # only a huge class has several pieces
            torch.amax(of_rows(first), 1, out=out)
            for piece in others:
                out.clamp_(min=of_rows(piece).amax(1))
        return best

    def _blocks(self, starts: np.ndarray) -> Iterator[Tensor]:
        """Views [classes, size, D] of consecutive classes that have the same number of rows."""
        sizes = np.diff(starts)
        changes = np.flatnonzero(np.diff(sizes)) + 1
        for first, end in pairwise([0, *changes, len(sizes)]):
            size = int(sizes[first])
            by_class = self._vectors[starts[first] : starts[end]].unflatten(0, (-1, size))
            yield from by_class.split(max(1, self._block_rows // size))


class ClassSearch:
    """An exact search in tiles, sharded over the devices. A class is as near as the nearest of its rows."""

    def __init__(self, vectors: Tensor, devices: Sequence[torch.device], starts: np.ndarray | None = None) -> None:
        """Class c has the rows from `starts[c]` to `starts[c + 1]` of `vectors` [N, D], or else just row c.

        The search is quickest if classes of one size lie together.
        """
        starts = np.arange(len(vectors) + 1) if starts is None else starts
        cuts = starts.searchsorted(np.linspace(0, len(vectors), len(devices) + 1).astype(starts.dtype))  # even in rows
        self.shares = [
            Share(range(first, end), move(vectors[starts[first] : starts[end]], device), starts[first : end + 1])
            for (first, end), device in zip(pairwise(cuts.tolist()), devices, strict=True)
            if first < end
        ]

    def nearest(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest products [n, k] of each query [n, D] with different classes, and those classes."""
        device, at_once = self.shares[0].vectors.device, max(1, min(len(queries), QUERIES_AT_ONCE))
        tile_rows = min(_MOST_ROWS, TILE[device.type] // at_once)
        with borrowed([device]), tf32(False):  # its three digits would reorder near neighbours
            shards = [_Tiles(share, tile_rows, at_once) for share in self.shares]
            queries = queries.pin_memory() if device.type == "cuda" else queries
            found = [nearest_classes(part, shards, k, tile_rows, Nodes()) for part in queries.split(at_once)]
        products, classes = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
        return products, classes

    def nearest_others(self, queries: Tensor, own: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `nearest`, but without each query's `own` class [n]."""
        products, classes = self.nearest(queries, k + 1)
        return largest([products.masked_fill(classes == own[:, None], -torch.inf)], [classes], k)

    def nearest_apart(self, queries: Tensor, query_keys: Tensor, class_keys: Tensor) -> tuple[Tensor, Tensor]:
        """As `nearest` with k = 1, but only of classes whose keys [C, m] all differ from the query's [n, m]."""
        best, classes = torch.empty(len(queries), 1), torch.empty(len(queries), 1, dtype=torch.long)
        waiting, k = torch.arange(len(queries)), 16
        while len(waiting):
            products, found = self.nearest(queries[waiting], k)
            products = products.masked_fill((class_keys[found] == query_keys[waiting, None]).any(2), -torch.inf)
            best[waiting], classes[waiting] = largest([products], [found], 1)
            waiting, k = waiting[best[waiting, 0].isinf() & (k < len(class_keys))], 4 * k
        return best, classes
