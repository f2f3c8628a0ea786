"""A replica's gradients and buffers as views of a few flat tensors, so that one launch or exchange serves them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from utils.errors import UserError

BUFFER_ALIGNMENT = 16  # bytes. cuDNN's BatchNorm faults on statistics that have less (pytorch issue 195186).


def flat_with_views(tensors: Sequence[Tensor], dtype: torch.dtype, alignment: int = 1) -> tuple[Tensor, list[Tensor]]:
    """Zeros, and a view of them with each tensor's shape and strides that starts at a multiple of `alignment` bytes."""
    sizes = [(tensor.nbytes + -tensor.nbytes % alignment) // tensor.itemsize for tensor in tensors]
    flat = tensors[0].new_zeros(sum(sizes), dtype=dtype)
    parts = flat.split(sizes)
    return flat, [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, tensors, strict=True)]


class FlatGradient:
    """The gradients of a replica's trainable parameters, in one tensor for each dtype."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.flats: list[Tensor] = []
        self.parameters: list[nn.Parameter] = []
        self._views: list[Tensor] = []
        for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
            group = [parameter for parameter in parameters if parameter.dtype == dtype]
            flat, views = flat_with_views(group, dtype)
            self.flats.append(flat)
            self.parameters += group
            self._views += views

    def collect(self, is_used: Sequence[bool]) -> None:
        """Moves each `.grad` into the flat tensors. A parameter that no replica has used keeps a `.grad` of None."""
        gradients = [v.zero_() if p.grad is None else p.grad for p, v in zip(self.parameters, self._views, strict=True)]
        torch._foreach_copy_(self._views, gradients)
        for parameter, view, used in zip(self.parameters, self._views, is_used, strict=True):
            parameter.grad = view if used else None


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
    """One buffer's place in a flat tensor."""

    name: str  # in the whole module
    is_saved: bool  # by checkpoints
    table: dict[str, Tensor | None]  # its layer's buffers
    key: str
    buffer: Tensor
    view: Tensor


class FlatBuffers:
    """A module's buffers, in one tensor for each dtype."""

    def __init__(self, module: nn.Module) -> None:
        saved = module.state_dict().keys()
        dense = {name: buffer for name, buffer in module.named_buffers() if buffer.layout == torch.strided}
        names = sorted(dense, key=lambda name: name not in saved)
        self._flats: list[Tensor] = []
        self._slots: list[_Slot] = []
        for dtype in dict.fromkeys(dense[name].dtype for name in names):
            group = [name for name in names if dense[name].dtype == dtype]
            flat, views = flat_with_views([dense[name].contiguous() for name in group], dtype, BUFFER_ALIGNMENT)
            self._flats.append(flat.view(torch.uint8))
            for name, view in zip(group, views, strict=True):
                layer, _, key = name.rpartition(".")
                dense[name].data = view.copy_(dense[name].detach())
                table = module.get_submodule(layer)._buffers
                self._slots.append(_Slot(name, name in saved, table, key, dense[name], view))

    def flats(self) -> list[Tensor]:
        """All buffers, as bytes, so that one launch copies them."""
        self._take_in_replacements()
        return self._flats

    def statistics(self) -> list[Tensor]:
        """A copy of the buffers that a checkpoint holds, such as BatchNorm's, joined into one tensor for each dtype."""
        return [torch.cat([view.flatten() for view in views]) for views in self._saved_by_dtype()]

    def load_statistics(self, statistics: Sequence[Tensor]) -> None:
        for views, values in zip(self._saved_by_dtype(), statistics, strict=True):
            for view, part in zip(views, values.split([view.numel() for view in views]), strict=True):
                view.copy_(part.view_as(view))

    def _saved_by_dtype(self) -> list[list[Tensor]]:
        self._take_in_replacements()
        views = [slot.view for slot in self._slots if slot.is_saved]
        return [[view for view in views if view.dtype == dtype] for dtype in dict.fromkeys(v.dtype for v in views)]

    def _take_in_replacements(self) -> None:
        """After `self.mean = 0.9 * self.mean + ...` the buffer is a new tensor. It takes the old one's place."""
        moves = []
        for slot in self._slots:
            new = slot.table.get(slot.key)
            if new is slot.buffer and slot.buffer.data_ptr() == slot.view.data_ptr():
                continue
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


def _kind(buffer: Tensor | None) -> str:
    return "None" if buffer is None else f"{buffer.dtype} {list(buffer.shape)} on {buffer.device}"
