"""Whether a replay gives what eager code does. It is decided on the GPU, and needs no copy of a large tensor."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from .work import CannotCapture, NotYet, Outputs

# Some kernels add in any order, and rounding turns that into flips of a last bit. Even float32 products are
# rounded like fp16, as TF32. So a difference is allowed: ten times that of two eager runs, between these bounds.
FLOOR, FLOOR_IN_BF16, CEILING = 1e-3, 1e-2, 0.1
_WHOLE, _ROW = 4096, 1024  # a tensor larger than the first is compared by a weighted sum of each such row


class Results:
    """Of one run: its outputs, and the tensors that it has written in place."""

    def __init__(self, outputs: Outputs, written: Sequence[Tensor], device: torch.device) -> None:
        tensors = [output.detach() for output in outputs if isinstance(output, Tensor)]
        with torch.autocast("cuda", enabled=False):
            weights = torch.arange(_ROW, device=device).square().sin()
            sketches = [_sketch(tensor, weights) for tensor in (*tensors, *written)]
            self.values = torch.cat([weights[:0].double(), *(sketch.to(device) for sketch in sketches)])
        self.sizes, self.num_outputs = [len(sketch) for sketch in sketches], len(tensors)

    def norms(self, values: Tensor) -> Tensor:
        """Of each tensor's part of such values."""
        return torch.stack(torch._foreach_norm(values.split(self.sizes))) if self.sizes else values

    def difference(self, other: "Results", at_first: "Results") -> Tensor:
        """For each tensor, as a share of its size. What is written in place is measured by how far it has moved."""
        if other.sizes != self.sizes:
            return self.values.new_full((1,), torch.inf)
        mine, theirs = self.values, other.values
        is_equal = (mine == theirs) | (mine.isnan() & theirs.isnan())
        errors = self.norms((mine - theirs).masked_fill(is_equal, 0))
        moves = mine - torch.nn.functional.pad(at_first.values, (len(mine) - len(at_first.values), 0))
        sizes = self.norms(moves.nan_to_num(0, 0, 0)) + 1e-3 * self.norms(mine.nan_to_num(0, 0, 0))
        return (errors / sizes.clamp(min=1e-30)).nan_to_num(torch.inf)

    def are_informative(self) -> bool:
        """An output that is all NaN would agree with any graph."""
        finite = self.norms(self.values.isfinite().double())[: self.num_outputs].tolist()
        return all(count or not size for count, size in zip(finite, self.sizes, strict=False))


def tolerance_for(eager: Results, eager_again: Results, at_first: Results, dtypes: Collection[torch.dtype]) -> Tensor:
    if not eager.are_informative():
        raise NotYet("gives only NaN or inf, so its graph can't be checked")
    noise = eager.difference(eager_again, at_first)
    if (noise > CEILING).any():
        raise CannotCapture("gives another result each time that it runs")
    return (10 * noise).clamp(FLOOR_IN_BF16 if torch.bfloat16 in dtypes else FLOOR, CEILING)


def require_agreement(eager: Results, replay: Results, at_first: Results, tolerance: Tensor | float) -> None:
    difference = eager.difference(replay, at_first)
    if (difference > tolerance).any():
        raise CannotCapture(f"gives another result as a graph, by {float(difference.max()):.1e} of its size")


def _sketch(tensor: Tensor, weights: Tensor) -> Tensor:
    """Linear, so that the sketches of two tensors differ by about the same share as they do."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    if len(flat) <= _WHOLE:
        return flat
    rows, rest = flat.split([len(flat) - len(flat) % _ROW, len(flat) % _ROW])
    return torch.cat([torch.mv(rows.view(-1, _ROW).float(), weights), rest])
