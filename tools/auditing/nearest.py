"""Nearest classes, found tile by tile, with the classes divided among the GPUs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from heads.links import move

TILE_ROWS, TILE_CLASSES = 4096, 16384  # 256 MiB of products


class ClassSearch:
    def __init__(self, vectors: Tensor, devices: Sequence[torch.device]) -> None:
        """`vectors` [C, D] has a row for each class."""
        self.devices = devices[: len(vectors)]
        parts = vectors.tensor_split(len(self.devices))
        self.shards = [move(part, device) for part, device in zip(parts, self.devices, strict=True)]
        self.first_classes = [sum(map(len, parts[:shard])) for shard in range(len(parts))]

    def nearest_others(self, rows: Tensor, own: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest products [n, k] of each row [n, D] with a class other than its `own` [n], and those classes."""
        found = [self._nearest(tile, k + 1) for tile in rows.split(TILE_ROWS)]
        products, classes = (torch.cat(parts) for parts in zip(*found, strict=True))
        return _largest([(products.masked_fill(classes == own[:, None], -torch.inf), classes)], k)

    def _nearest(self, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """All copies, then all products, then all gathers, or the GPUs would take turns."""
        rows = rows.pin_memory() if self.devices[0].type == "cuda" else rows
        copies = [move(rows, device) for device in self.devices]
        found = [_sweep(*each, k) for each in zip(copies, self.shards, self.first_classes, strict=True)]
        return _largest([(products.cpu(), classes.cpu()) for products, classes in found], k)


def _sweep(rows: Tensor, shard: Tensor, first_class: int, k: int) -> tuple[Tensor, Tensor]:
    best: list[tuple[Tensor, Tensor]] = []
    for start in range(0, len(shard), TILE_CLASSES):
        tile = shard[start : start + TILE_CLASSES]
        products, places = (rows @ tile.T).topk(min(k, len(tile)))
        best = [_largest([*best, (products, places + (first_class + start))], k)]
    return best[0]


def _largest(candidates: list[tuple[Tensor, Tensor]], k: int) -> tuple[Tensor, Tensor]:
    products, classes = (torch.cat(parts, dim=1) for parts in zip(*candidates, strict=True))
    largest, places = products.topk(min(k, products.shape[1]))
    return largest, classes.gather(1, places)
