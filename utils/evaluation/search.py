"""The head's search for the nearest centres, over vectors of another kind: a gallery's, or an audit's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from heads.centers import largest, nearest_classes
from heads.links import Nodes, move
from heads.tiled.tile_math import best_sub_center
from utils.devices import borrowed, tf32

QUERIES_AT_ONCE = 1024
# Products held at a time. A CPU is quickest with 16 MiB, which it need not map anew, and a GPU with few launches.
TILE = {"cpu": 2**22, "cuda": 2**26}
_MOST_CLASSES = 2**16  # in a tile, however few the queries are


@dataclass
class _Vectors:
    """One GPU's share of the classes, as `nearest_classes` takes it."""

    classes: range
    vectors: Tensor  # [rows, D]
    starts: np.ndarray  # [classes + 1] each one's first row, counted over all shards
    sub_centers: int = 1  # so that `products` is asked for classes, since ours differ in their numbers of rows

    @property
    def device(self) -> torch.device:
        return self.vectors.device

    def products(self, features: Tensor, classes: slice) -> Tensor:
        """[classes, B] of each class's nearest row."""
        most_rows, parts = max(1, TILE[self.device.type] // len(features)), []
        for block in self._blocks(classes, most_rows):
            pieces = block.split(most_rows, dim=1)  # only a huge class has several
            parts.append(reduce(torch.maximum, (_nearest_row(piece, features) for piece in pieces)))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _blocks(self, classes: slice, most_rows: int) -> Iterator[Tensor]:
        """Views [classes, size, D] of neighbours that have the same number of rows."""
        starts = self.starts[classes.start : classes.stop + 1] - self.starts[0]
        sizes = np.diff(starts)
        changes = np.flatnonzero(np.diff(sizes)) + 1
        for first, end in pairwise([0, *changes, len(sizes)]):
            size = int(sizes[first])
            by_class = self.vectors[starts[first] : starts[end]].unflatten(0, (-1, size))
            yield from by_class.split(max(1, most_rows // size))


def _nearest_row(rows: Tensor, features: Tensor) -> Tensor:  # [classes, size, D] and [B, D] -> [classes, B]
    return best_sub_center(rows.flatten(0, 1) @ features.T, rows.shape[1])


class ClassSearch:
    """Exact, in tiles, and sharded over the devices. A class is as near as the nearest of its rows."""

    def __init__(self, vectors: Tensor, devices: Sequence[torch.device], starts: np.ndarray | None = None) -> None:
        """Class c has the rows from `starts[c]` to `starts[c + 1]` of `vectors` [N, D], or else just row c.

        It is quickest if classes of one size lie together.
        """
        starts = np.arange(len(vectors) + 1) if starts is None else starts
        cuts = starts.searchsorted(np.linspace(0, len(vectors), len(devices) + 1).astype(starts.dtype))  # even in rows
        self.shards = [
            _Vectors(range(first, end), move(vectors[starts[first] : starts[end]], device), starts[first : end + 1])
            for (first, end), device in zip(pairwise(cuts.tolist()), devices, strict=True)
            if first < end
        ]

    def nearest(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest products [n, k] of each query [n, D] with different classes, and those classes."""
        device = self.shards[0].device
        tile_classes = max(1, min(_MOST_CLASSES, TILE[device.type] // max(1, min(len(queries), QUERIES_AT_ONCE))))
        with borrowed([device]), tf32(False):  # its three digits would reorder near neighbours
            queries = queries.pin_memory() if device.type == "cuda" else queries
            found = [nearest_classes(x, self.shards, k, tile_classes, Nodes()) for x in queries.split(QUERIES_AT_ONCE)]
        products, classes = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
        return products, classes

    def nearest_others(self, queries: Tensor, own: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Likewise, without each query's `own` class [n]."""
        products, classes = self.nearest(queries, k + 1)
        return largest([products.masked_fill(classes == own[:, None], -torch.inf)], [classes], k)
