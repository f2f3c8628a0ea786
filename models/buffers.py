"""A replica's buffers as views of one tensor for each dtype, so that a launch or two saves or averages them all."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .backbone import BackboneError
from .flat import flat_with_views


@dataclass
class _Slot:
    name: str  # in the whole module
    is_saved: bool  # by checkpoints
    table: dict[str, Tensor | None]  # its layer's buffers
    key: str
    buffer: Tensor
    view: Tensor  # of the flat tensor


class FlatBuffers:
    def __init__(self, module: nn.Module) -> None:
        saved = module.state_dict().keys()
        dense = {name: buffer for name, buffer in module.named_buffers() if buffer.layout == torch.strided}
        names = sorted(dense, key=lambda name: name not in saved)
        self._flats: list[Tensor] = []
        self._statistics: list[Tensor] = []
        self._slots: list[_Slot] = []
        for dtype in dict.fromkeys(dense[name].dtype for name in names):
            group = [name for name in names if dense[name].dtype == dtype]
            flat, views = flat_with_views([dense[name].contiguous() for name in group])
            self._flats.append(flat)
            if group[0] in saved:
                self._statistics.append(flat[: sum(dense[name].numel() for name in group if name in saved)])
            for name, view in zip(group, views, strict=True):
                layer, _, key = name.rpartition(".")
                dense[name].data = view.copy_(dense[name].detach())
                table = module.get_submodule(layer)._buffers
                self._slots.append(_Slot(name, name in saved, table, key, dense[name], view))

    def all(self) -> list[Tensor]:
        self._take_in_replacements()
        return self._flats

    def statistics(self) -> list[Tensor]:
        """Only those that a checkpoint holds, such as BatchNorm's."""
        self._take_in_replacements()
        return self._statistics

    def _take_in_replacements(self) -> None:
        """After `self.mean = 0.9 * self.mean + ...` the buffer is a new tensor. It takes the old one's place."""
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
                raise BackboneError(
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
