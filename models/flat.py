"""A replica's gradients and buffers as views of a few flat tensors, so that one launch or exchange serves them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import is_

import torch
from torch import Tensor, nn

from utils.errors import UserError

BUFFER_ALIGNMENT = 16  # bytes. cuDNN's BatchNorm faults on statistics that have less (pytorch issue 195186).


def flat_with_views(tensors: Sequence[Tensor], alignment: int = 1) -> tuple[Tensor, list[Tensor]]:
    """Zeros, and a view of them with each tensor's shape and strides that starts at a multiple of `alignment` bytes."""
    sizes = [(tensor.nbytes + -tensor.nbytes % alignment) // tensor.itemsize for tensor in tensors]
    flat = tensors[0].new_zeros(sum(sizes))
    parts = flat.split(sizes)
    return flat, [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, tensors, strict=True)]


class FlatGradient:
    """The gradients of a module's trainable parameters, in one buffer."""

    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        self.parameters = list(parameters)
        self.flat, self.views = flat_with_views(parameters) if parameters else (torch.zeros(0, device=device), [])

    def collect(self) -> None:
        """Move each `.grad` into the buffer. An unused parameter gets zeros."""
        gradients = [torch.zeros_like(p) if (grad := p.grad) is None else grad for p in self.parameters]
        if gradients:
            torch._foreach_copy_(self.views, gradients)
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view


def all_reduce_in_16_bits(
    flats: Sequence[Tensor], dtype: torch.dtype, all_reduce: Callable[[Sequence[Tensor]], None]
) -> None:
    """No partial sum exceeds the sum of the largest entries, which is scaled to 2^15. So fp16 can't overflow."""
    bounds = [torch.linalg.vector_norm(flat, torch.inf).view(1) for flat in flats]
    all_reduce(bounds)
    units = [torch.rsub(bound, 1e-35, alpha=-(2.0**-15)) for bound in bounds]  # bound / 2^15 + 1e-35, in one launch
    halves = [torch.div(f, unit, out=torch.empty_like(f, dtype=dtype)) for f, unit in zip(flats, units, strict=True)]
    all_reduce(halves)
    for flat, half, unit in zip(flats, halves, units, strict=True):
        torch.mul(half, unit, out=flat)


@dataclass
class _Slot:
    name: str  # in the whole module
    is_saved: bool  # by checkpoints
    table: dict[str, Tensor | None]  # its layer's buffers
    key: str
    buffer: Tensor
    view: Tensor  # of the flat tensor


class FlatBuffers:
    """A module's buffers, in one tensor for each dtype."""

    def __init__(self, module: nn.Module) -> None:
        saved = module.state_dict().keys()
        dense = {name: buffer for name, buffer in module.named_buffers() if buffer.layout == torch.strided}
        names = sorted(dense, key=lambda name: name not in saved)
        self._flats: list[Tensor] = []
        self._statistics: list[Tensor] = []
        self._saved_views: list[list[Tensor]] = []  # those in each of the statistics
        self._slots: list[_Slot] = []
        for dtype in dict.fromkeys(dense[name].dtype for name in names):
            group = [name for name in names if dense[name].dtype == dtype]
            flat, views = flat_with_views([dense[name].contiguous() for name in group], BUFFER_ALIGNMENT)
            self._flats.append(flat.view(torch.uint8))
            if saved_views := [view for name, view in zip(group, views, strict=True) if name in saved]:
                self._statistics.append(flat[: saved_views[-1].storage_offset() + saved_views[-1].numel()])
                self._saved_views.append(saved_views)
            for name, view in zip(group, views, strict=True):
                layer, _, key = name.rpartition(".")
                dense[name].data = view.copy_(dense[name].detach())
                table = module.get_submodule(layer)._buffers
                self._slots.append(_Slot(name, name in saved, table, key, dense[name], view))
        self._tables, self._keys = [slot.table for slot in self._slots], [slot.key for slot in self._slots]
        self._buffers, self._addresses = [slot.buffer for slot in self._slots], [s.view.data_ptr() for s in self._slots]

    def all(self) -> list[Tensor]:
        """As bytes, so that one launch copies them all."""
        self._take_in_replacements()
        return self._flats

    def statistics(self) -> list[Tensor]:
        """Only those that a checkpoint holds, such as BatchNorm's."""
        self._take_in_replacements()
        return self._statistics

    def packed(self) -> list[Tensor]:
        """A copy of the statistics without the gaps that align them, as a checkpoint holds them."""
        self._take_in_replacements()
        return [torch.cat([view.flatten() for view in views]) for views in self._saved_views]

    def unpack(self, packed: Sequence[Tensor]) -> None:
        self._take_in_replacements()
        for views, values in zip(self._saved_views, packed, strict=True):
            for view, part in zip(views, values.split([view.numel() for view in views]), strict=True):
                view.copy_(part.view_as(view))

    def _take_in_replacements(self) -> None:
        """After `self.mean = 0.9 * self.mean + ...` the buffer is a new tensor. It takes the old one's place."""
        are_the_same = all(map(is_, map(dict.get, self._tables, self._keys), self._buffers))
        if are_the_same and list(map(Tensor.data_ptr, self._buffers)) == self._addresses:
            return
        replaced = [
            (slot, slot.table.get(slot.key))
            for slot in self._slots
            if slot.table.get(slot.key) is not slot.buffer or slot.buffer.data_ptr() != slot.view.data_ptr()
        ]
        moves = []
        for slot, new in replaced:
            if new is not None and _kind(new) == _kind(slot.view):
                moves.append((slot, new, new.detach().clone()))  # it may be a view of another of them
            elif slot.is_saved:
                raise UserError(
                    f"the buffer {slot.name} was {_kind(slot.view)}, and has been replaced by {_kind(new)}, so no "
                    "step could be undone or resumed: give it its final form in __init__, and change it with copy_()"
                )
        for slot, _, _ in moves:
            slot.buffer.data = slot.buffer.detach().clone()  # whoever still holds the old one keeps its values
        for slot, new, values in moves:
            new.data = slot.view.copy_(values)
            slot.buffer = new
        self._buffers = [slot.buffer for slot in self._slots]


def _kind(buffer: Tensor | None) -> str:
    return "None" if buffer is None else f"{buffer.dtype} {list(buffer.shape)} on {buffer.device}"
