"""Whether a replay gives what eager code does. It is decided on the GPU, and needs no copy of a large tensor."""

from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .work import CannotCapture, NotYet, Outputs

# Some kernels add in any order, and rounding turns that into flips of a last bit. Even float32 products are
# rounded like fp16, as TF32. So a difference is allowed: ten times that of two eager runs, between these bounds.
FLOOR, FLOOR_IN_BF16, CEILING = 1e-3, 1e-2, 0.1
_WHOLE, _ROW = 4096, 1024  # a tensor larger than the first is compared by a weighted sum of each such row


class Results:
    """Of one run: its outputs, and then the tensors that it has written in place, as one vector."""

    def __init__(self, outputs: Outputs, written: Sequence[Tensor], device: torch.device) -> None:
        tensors = [output.detach() for output in outputs if isinstance(output, Tensor)]
        with torch.autocast("cuda", enabled=False):
            weights = torch.arange(_ROW, device=device).square().sin()
            sketches = [_sketch(tensor, weights) for tensor in (*tensors, *written)]
            self.values = torch.cat([weights[:0].double(), *sketches])
        self.lengths, self.num_outputs = [len(sketch) for sketch in sketches], len(tensors)


class Reference:
    """An eager run. What it has written in place is measured by how far that has moved since `at_first`."""

    def __init__(self, eager: Results, at_first: Results) -> None:
        self._eager, values = eager, eager.values
        moves = values - F.pad(at_first.values, (len(values) - len(at_first.values), 0))
        self._sizes = self._norms(moves.nan_to_num(0, 0, 0)) + 1e-3 * self._norms(values.nan_to_num(0, 0, 0))

    def tolerance(self, eager_again: Results, dtypes: Collection[torch.dtype]) -> Tensor:
        """For each tensor. `dtypes` are those that the run has used."""
        outputs = self._eager.values.split(self._eager.lengths)[: self._eager.num_outputs]
        if any(len(output) and not output.isfinite().any() for output in outputs):  # any graph would agree with that
            raise NotYet("gives only NaN or inf, so its graph can't be checked")
        noise = self._difference(eager_again)
        if (noise > CEILING).any():
            raise CannotCapture("gives another result each time that it runs")
        return (10 * noise).clamp(FLOOR_IN_BF16 if torch.bfloat16 in dtypes else FLOOR, CEILING)

    def require_agreement(self, replay: Results, tolerance: Tensor | float) -> None:
        difference = self._difference(replay)
        if (difference > tolerance).any():
            raise CannotCapture(f"gives another result as a graph, by {float(difference.max()):.1e} of its size")

    def _difference(self, other: Results) -> Tensor:
        """For each tensor, as a share of its size. NaN equals only NaN."""
        mine, theirs = self._eager.values, other.values
        if other.lengths != self._eager.lengths:
            return torch.full_like(self._sizes, torch.inf)
        is_equal = (mine == theirs) | (mine.isnan() & theirs.isnan())
        errors = self._norms((mine - theirs).masked_fill(is_equal, 0))
        return (errors / self._sizes.clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)

    def _norms(self, values: Tensor) -> Tensor:
        """Of each tensor's part of such a vector."""
        return torch.stack(torch._foreach_norm(values.split(self._eager.lengths)))


def _sketch(tensor: Tensor, weights: Tensor) -> Tensor:
    """Linear, so that the sketches of two tensors differ by about the same share as they do."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    if len(flat) <= _WHOLE:
        return flat
    rows, rest = flat.split([len(flat) - len(flat) % _ROW, len(flat) % _ROW])
    return torch.cat([torch.mv(rows.view(-1, _ROW).float(), weights), rest])
