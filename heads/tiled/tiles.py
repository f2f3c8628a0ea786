"""A tile is some of a branch's classes: a run of neighbours, or a sorted list of sampled ones.

Tiles are worked on in the branch's workspace. Its buffers outlive the step, so that an update cannot run out of memory
halfway through.
"""

import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap, zip_longest
from typing import Any

import torch
from torch import Tensor

from .tile_math import ROWS_AT_ONCE

WORKSPACE_MIB = 512  # the default; spare memory does not change the size of the tiles
CPU_TILE_ROWS = 4096  # stays in the cache
FUSED_CPU_TILE_ROWS = 8192  # fused kernels make fewer passes, and cost more to call
GPU_TILE_ROWS = 65536  # launches cost more than cache misses
_ALIGNMENT = 48  # a multiple of every vector width, and no power of two, whose strides collide in the cache


@dataclass(frozen=True)
class Job:
    """The sizes and settings that decide how a workspace is divided into buffers and tiles."""

    device: torch.device
    classes: int  # walked in one step
    sub_centers: int
    batch_size: int
    feature_dim: int
    compute_dtype: torch.dtype  # float32, also for centres in bf16
    product_dtype: torch.dtype  # of the products' operands
    budget: int  # bytes
    spare: int  # more bytes, in which to keep probabilities. They change no result.
    copies_rows: bool  # the update works on copies: of sampled rows, or of rows in bf16
    uses_autograd: bool  # for the derivatives of sub-centres, or of changed negatives
    can_keep: bool
    fused: bool


class Workspace:
    def __init__(self, job: Job) -> None:
        self.job = job
        wide, batch, dim = job.compute_dtype.itemsize, job.batch_size, job.feature_dim
        # Bytes for each row of a tile: first in buffers, then in tensors that come and go.
        widths = {"products": max(batch, dim) * wide, "rows": dim * wide, "sum": dim * wide}
        if job.product_dtype != job.compute_dtype or job.fused:
            widths["rounded"] = batch * job.product_dtype.itemsize
        if job.copies_rows:
            widths |= dict.fromkeys(["weight", "state0", "state1"], dim * wide)
        temporary = 8 * wide
        if job.uses_autograd:
            temporary += 10 * batch * wide
        if job.copies_rows:
            temporary += dim * wide

        class_bytes = job.sub_centers * (sum(widths.values()) + temporary)
        kept_class_bytes = job.sub_centers * (batch * job.product_dtype.itemsize + wide)  # probabilities, norm
        for_tiles = max(job.budget - job.classes * kept_class_bytes, job.budget // 2) if job.can_keep else job.budget
        most_rows = FUSED_CPU_TILE_ROWS if job.fused else CPU_TILE_ROWS
        if job.device.type == "cuda":
            most_rows = GPU_TILE_ROWS
        most_classes = max(1, min(most_rows // job.sub_centers, for_tiles // class_bytes))
        self.tile_classes = math.ceil(job.classes / math.ceil(job.classes / most_classes))
        if job.fused and _ALIGNMENT < self.tile_classes < job.classes:  # products with odd sides are slower
            self.tile_classes = min(math.ceil(self.tile_classes / _ALIGNMENT), most_classes // _ALIGNMENT) * _ALIGNMENT

        # The probabilities of as many tiles as fit, in one block, of which the allocator wastes nothing. Each part is
        # aligned as a buffer is, because the alignment can choose the kernel of a product.
        room = max(0, job.budget - self.tile_classes * class_bytes) + job.spare if job.can_keep else 0
        tiles = [tile for tile in walk(job.classes, self) if tile.stop * kept_class_bytes <= room]
        sizes = [(tile.rows.stop - tile.rows.start) * batch for tile in tiles]
        padded = [math.ceil(size / 256) * 256 for size in sizes]
        parts = torch.empty(sum(padded), dtype=job.product_dtype, device=job.device).split(padded) if sizes else ()
        self.kept = [part[:size].view(-1, batch).detach() for part, size in zip(parts, sizes, strict=True)]
        self.claim: object = None  # of the sweep whose probabilities `kept` holds

        rows = self.tile_classes * job.sub_centers
        self.temporary_bytes = rows * (temporary + 2 * batch * wide // ROWS_AT_ONCE)  # with those of `over_rows`
        self._buffers = {
            name: torch.empty(rows * width, dtype=torch.uint8, device=job.device) for name, width in widths.items()
        }

    def take(self, name: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised matrix at the start of the named buffer."""
        return self._buffers[name][: rows * columns * dtype.itemsize].view(dtype).view(rows, columns).detach()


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
        """The tile's rows of centres, counted over the classes that the step walks."""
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
        """The tile's rows of the weights or optimiser state, as a view if possible. `widen` takes bf16 to float32."""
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
    """The tiles that cover `classes`, which is a number of classes or a sorted list of them."""
    count = len(classes) if isinstance(classes, Tensor) else classes
    for start in range(0, count, workspace.tile_classes):
        stop = min(start + workspace.tile_classes, count)
        yield Tile(start, stop, classes[start:stop] if isinstance(classes, Tensor) else None, workspace)


def in_rounds(walks: Iterable[Generator[None, None, Any]]) -> list[Any]:
    """Issue one tile of each branch, then the next of each. A walk yields after every tile, and returns its result.

    A GPU queues about a thousand launches, and then the host blocks. Given all of a large
    branch's tiles at once, one GPU would work while the others had nothing.
    """
    results = {}

    def run(index: int, walk: Generator[None, None, Any]) -> Iterator[None]:
        results[index] = yield from walk

    for _ in zip_longest(*starmap(run, enumerate(walks))):
        pass
    return [results[index] for index in sorted(results)]
