"""A tensor changes its device through `move`, `all_reduce` or the like, and its process through `Nodes`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor


@dataclass
class Routes:
    """Which links of this machine to avoid. A pair is unordered, because gradients travel back."""

    through_host: set[frozenset[int]] = field(default_factory=set)
    nccl: bool = True


routes = Routes()


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Differentiable. Only a copy to the host, or through it, makes the host wait."""
    if device.type != "cuda":
        return tensor.to(device)
    if tensor.is_cuda and frozenset((tensor.device.index, device.index)) in routes.through_host:
        tensor = tensor.cpu()
    return tensor.cuda(device.index, non_blocking=True)


_upload_stream = cache(torch.cuda.Stream)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """As `move` from the host, but on a stream of its own, so that it overlaps with the work that is queued."""
    if device.type != "cuda":
        return tensor
    side, main = _upload_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(side):
        copy = move(tensor.pin_memory(), device)
    main.wait_stream(side)
    copy.record_stream(main)
    return copy


class Download:
    """Rows from several devices on their way to the host, which goes on meanwhile."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._parts = [part.to("cpu", non_blocking=True) for part in parts]
        self._events = [torch.cuda.current_stream(part.device).record_event() for part in parts if part.is_cuda]

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def rows(self) -> Tensor:
        """All parts joined. It waits for those that are still under way."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        return torch.cat(self._parts)


def all_reduce(tensors: Sequence[Tensor]) -> None:
    """Overwrite each tensor with the sum of all, the same in every bit."""
    first, *others = tensors
    if others and first.is_cuda and routes.nccl and torch.cuda.nccl.is_available(tensors):
        torch.cuda.nccl.all_reduce(tensors)
        return
    for other in others:
        first += move(other, first.device)
    for other in others:
        other.copy_(move(first, other.device))


def wait_for_gpus() -> None:
    """For all that this process uses. Do so before anything calls `torch.cuda.empty_cache`.

    With `expandable_segments:True`, that unmaps memory which other GPUs' queued work still uses (pytorch issue 196258).
    """
    for index in range(torch.cuda.device_count()):
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)


def even_ranges(total: int, parts: int) -> list[range]:
    """Cut range(total) into contiguous parts. The first `total % parts` hold one more."""
    size, extra = divmod(total, parts)
    starts = [i * size + min(i, extra) for i in range(parts + 1)]
    return [range(starts[i], starts[i + 1]) for i in range(parts)]


class Nodes:
    """The processes of a `torch.distributed` group. Without one it is this process alone, and does nothing.

    Every process computes the same loss from the same whole batch, and only its branches are its own.
    So values enter the branches by `share` and leave them by `sum` or `gather`.
    """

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
        if self.count == 1:
            return
        for tensor in tensors:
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
