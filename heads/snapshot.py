"""Copies of tensors that are about to change, such as BatchNorm's statistics, and the ways to put them back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Snapshot:
    """As a context manager, it restores the tensors when the block ends.

    A module may replace a buffer, and not change it in place. So each method can be given the present tensors, which
    then stand in for those that were saved.
    """

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self._layout: list[tuple] = []
        self._copies: list[Tensor] = []
        self.save(tensors)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def save(self, tensors: Sequence[Tensor]) -> None:
        """It allocates nothing if the tensors are like the last ones."""
        if not self.fits(tensors):
            self._layout = _layout(tensors)
            self._copies = [torch.empty_like(tensor) for tensor in tensors]
        self._tensors = tensors
        copy_all(self._copies, tensors)

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether they have the shapes, dtypes and devices of those that were saved."""
        return _layout(tensors) == self._layout

    def restore(self, tensors: Sequence[Tensor] | None = None) -> None:
        copy_all(self._tensors if tensors is None else tensors, self._copies)

    @torch.no_grad()
    def restore_if(self, condition: Mapping[torch.device, Tensor], tensors: Sequence[Tensor]) -> None:
        """`condition` is one boolean, with a copy on each device. The devices decide, so the host does not wait."""
        for tensor, copy in zip(tensors, self._copies, strict=True):
            torch.where(condition[tensor.device], copy, tensor, out=tensor)


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one launch for each device and dtype."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[source.device, source.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _layout(tensors: Sequence[Tensor]) -> list[tuple]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
