"""A tile is some of a branch's classes: a run of neighbours, or a sorted list of sampled ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from .workspace import Workspace


def find_sorted(classes: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """A valid position in `classes` for each of `wanted`, and whether it is really there."""
    position = torch.searchsorted(classes, wanted).clamp_(max=len(classes) - 1)
    return position, classes[position] == wanted


@dataclass
class Tile:
    start: int  # among the classes walked
    stop: int
    sampled: Tensor | None  # [stop - start] classes of the branch; None: start to stop themselves
    workspace: Workspace

    @property
    def rows(self) -> slice:
        """Its rows among those walked."""
        sub_centers = self.workspace.job.sub_centers
        return slice(self.start * sub_centers, self.stop * sub_centers)

    def take(self, buffer: str, columns: int, dtype: torch.dtype) -> Tensor:
        return self.workspace.take(buffer, self.rows.stop - self.rows.start, columns, dtype)

    def find(self, classes: Tensor) -> tuple[Tensor, Tensor]:
        """A valid position in this tile for each of `classes` [B], and whether it is really there."""
        if self.sampled is not None:
            return find_sorted(self.sampled, classes)
        offset = classes - self.start
        position = offset % (self.stop - self.start)  # a clamp would aim all absent ones at one row
        return position, position == offset

    def read(self, matrix: Tensor, buffer: str, widen: bool = True) -> Tensor:
        """Its rows of the weights or of an optimiser's state, as a view if possible. `widen` takes bf16 to float32."""
        dtype = self.workspace.job.compute_dtype if widen else matrix.dtype
        if self.sampled is None and matrix.dtype == dtype:
            return matrix[self.rows].detach()
        rows = self.take(buffer, matrix.shape[1], dtype)
        if self.sampled is None:
            return rows.copy_(matrix[self.rows])
        if matrix.dtype == dtype:
            torch.index_select(self._by_class(matrix), 0, self.sampled, out=self._by_class(rows))
            return rows
        return rows.copy_(self._by_class(matrix).index_select(0, self.sampled).view_as(rows))

    def write(self, matrix: Tensor, rows: Tensor) -> None:
        """Put back what `read` gave, unless that was a view."""
        if self.sampled is not None:
            self._by_class(matrix).index_put_((self.sampled,), self._by_class(rows.to(matrix.dtype)))
        elif rows.dtype != matrix.dtype:
            matrix[self.rows].copy_(rows)

    def _by_class(self, matrix: Tensor) -> Tensor:  # [classes * K, D] -> [classes, K * D]
        return matrix.view(-1, self.workspace.job.sub_centers * matrix.shape[1])


def walk(classes: int | Tensor, workspace: Workspace) -> Iterator[Tile]:
    """Tiles over that many classes, or over a sorted list of them."""
    count = len(classes) if isinstance(classes, Tensor) else classes
    for start in range(0, count, workspace.tile_classes):
        stop = min(start + workspace.tile_classes, count)
        yield Tile(start, stop, classes[start:stop] if isinstance(classes, Tensor) else None, workspace)


@torch.no_grad()
def in_rounds(walks: Iterable[Iterator[None]]) -> None:
    """Issue one tile of each branch, then the next of each. A walk yields after every tile.

    A GPU queues about a thousand launches, and then the host blocks. Given all of a large
    branch's tiles at once, one GPU would work while the others had nothing.
    """
    for _ in zip_longest(*walks):
        pass
