"""The same head over several processes. With one process, nothing here does anything.

Every process computes the same loss from the same whole batch, and only its branches are its own.
So values enter the branches by `share` and leave them by `sum` or `gather`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .links import all_reduce, move


def even_ranges(total: int, parts: int) -> list[range]:
    """Cut range(total) into contiguous parts. The first `total % parts` hold one more."""
    size, extra = divmod(total, parts)
    starts = [i * size + min(i, extra) for i in range(parts + 1)]
    return [range(starts[i], starts[i + 1]) for i in range(parts)]


class Nodes:
    """The processes of a `torch.distributed` group, or without one, this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.count = 1 if group is None else dist.get_world_size(group)

    def mine(self, total: int) -> range:
        """This process's part of `total` rows."""
        return even_ranges(total, self.count)[self.rank]

    def share(self, tensor: Tensor) -> Tensor:
        """A value that all processes hold alike and each uses differently: gradients add up."""
        return tensor if self.count == 1 else _Share.apply(tensor, self.group)

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor if self.count == 1 else _Sum.apply(tensor, self.group)

    def gather(self, rows: Tensor, total: int) -> Tensor:
        """Join each process's `mine(total)` rows into all `total`."""
        if self.count == 1:
            return rows
        mine = self.mine(total)
        before = rows.new_zeros(mine.start, *rows.shape[1:])
        after = rows.new_zeros(total - mine.stop, *rows.shape[1:])
        return self.sum(torch.cat([before, rows, after]))

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each with process 0's."""
        for tensor in tensors if self.count > 1 else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, group=self.group, group_src=0)
            if not tensor.is_contiguous():
                tensor.detach().copy_(dense)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sum in place over the devices of all processes. One tensor a process crosses over."""
        all_reduce(tensors)
        if self.count > 1:
            dist.all_reduce(tensors[0], group=self.group)
            for tensor in tensors[1:]:
                tensor.copy_(move(tensors[0], tensor.device))


def _summed(tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
        return _summed(tensor, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _summed(gradients[0], ctx.group), None
