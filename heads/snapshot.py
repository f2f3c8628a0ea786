"""Copies of tensors that are about to change, such as BatchNorm's statistics, and the ways to put them back."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .links import move


class Snapshot:
    """`tensors` is a function, because a module may replace a buffer in place of changing it."""

    def __init__(self, tensors: Callable[[], Sequence[Tensor]]) -> None:
        self._tensors, self._copies = tensors, list[Tensor]()
        self.save()

    def save(self) -> None:
        """It allocates nothing if the tensors are like the last ones."""
        tensors = self._tensors()
        if _layout(tensors) != _layout(self._copies):
            self._copies = [torch.empty_like(tensor) for tensor in tensors]
        copy_all(self._copies, tensors)

    def restore(self) -> None:
        copy_all(self._targets(), self._copies)

    @torch.no_grad()
    def restore_if(self, condition: Tensor) -> None:
        """The condition is one boolean on a device, so the host does not wait."""
        tensors = self._targets()
        conditions = {device: move(condition, device) for device in {tensor.device for tensor in tensors}}
        for tensor, copy in zip(tensors, self._copies, strict=True):
            torch.where(conditions[tensor.device], copy, tensor, out=tensor)

    def _targets(self) -> Sequence[Tensor]:
        tensors = self._tensors()
        if _layout(tensors) != _layout(self._copies):
            raise ValueError(
                "a buffer changed its shape or dtype during the step, or a BatchNorm its mode, so the step could not "
                "be undone: give buffers their full size in build(), and switch modes before train_step()"
            )
        return tensors


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source into its target, in one launch for each device and dtype."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[source.device, source.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _layout(tensors: Sequence[Tensor]) -> list[tuple]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
