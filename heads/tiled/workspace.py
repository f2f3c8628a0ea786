"""A branch's scratch memory: how it is divided, and the buffers themselves.

The buffers outlive the step, so that an update cannot run out of memory halfway through.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

CPU_TILE_ROWS = 4096  # stays in the cache
FUSED_CPU_TILE_ROWS = 8192  # fused kernels make fewer passes, and cost more to call
GPU_TILE_ROWS = 65536  # launches cost more than cache misses
_ALIGNMENT = 48  # a multiple of every vector width, and no power of two, whose strides collide in the cache


@dataclass(frozen=True)
class Job:
    """All that decides the division."""

    device: torch.device
    classes: int  # walked in one step
    sub_centers: int
    batch_size: int
    feature_dim: int
    compute_dtype: torch.dtype  # float32, also for centres in bf16
    product_dtype: torch.dtype  # of the products' operands
    budget: int  # bytes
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
        passing = wide * (8 + 10 * batch * job.uses_autograd + dim * job.copies_rows)

        class_bytes = job.sub_centers * (sum(widths.values()) + passing)
        kept_class_bytes = job.sub_centers * (batch * job.product_dtype.itemsize + wide)  # probabilities, norm
        for_tiles = max(job.budget - job.can_keep * job.classes * kept_class_bytes, job.budget // 2)
        most_rows = GPU_TILE_ROWS if job.device.type == "cuda" else FUSED_CPU_TILE_ROWS if job.fused else CPU_TILE_ROWS
        most_classes = max(1, min(most_rows // job.sub_centers, for_tiles // class_bytes))
        self.tile_classes = math.ceil(job.classes / math.ceil(job.classes / most_classes))
        if job.fused and _ALIGNMENT < self.tile_classes < job.classes:  # products with odd sides are slower
            self.tile_classes = min(math.ceil(self.tile_classes / _ALIGNMENT), most_classes // _ALIGNMENT) * _ALIGNMENT

        room = max(0, job.budget - self.tile_classes * class_bytes) // kept_class_bytes * job.can_keep
        self.kept_classes = job.classes if room >= job.classes else room - room % self.tile_classes
        self.claim: object = None  # of the sweep whose probabilities `kept` holds

        rows = self.tile_classes * job.sub_centers
        self.passing_bytes = rows * passing
        self.kept = torch.empty(self.kept_classes * job.sub_centers, batch, dtype=job.product_dtype, device=job.device)
        self._buffers = {
            name: torch.empty(rows * width, dtype=torch.uint8, device=job.device) for name, width in widths.items()
        }

    def take(self, name: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """The start of a buffer as a matrix. It holds whatever its last user left."""
        return self._buffers[name][: rows * columns * dtype.itemsize].view(dtype).view(rows, columns).detach()
