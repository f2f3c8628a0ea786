"""Many small tensors as views of one, so that a single launch or a single exchange serves them all."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


def flat_with_views(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Zeros, and a view of them with each tensor's shape and strides, channels_last included."""
    flat = tensors[0].new_zeros(sum(tensor.numel() for tensor in tensors))
    parts = flat.split([tensor.numel() for tensor in tensors])
    return flat, [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, tensors, strict=True)]


def flatten_into(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """Copy the tensors to where `flat_with_views` put their views, in one launch."""
    torch.cat([tensor.detach().as_strided((tensor.numel(),), (1,)) for tensor in tensors], out=flat)


class FlatGradient:
    """The gradients of a module's trainable parameters, in one buffer."""

    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        self.parameters = list(parameters)
        self.flat, self.views = flat_with_views(parameters) if parameters else (torch.zeros(0, device=device), [])

    def collect(self, add: bool = False) -> None:
        """Copy each `.grad` into the buffer, or `add` it, and point it there. An unused parameter gets zeros."""
        if add:
            for parameter, view in zip(self.parameters, self.views, strict=True):
                if parameter.grad is not None:
                    view += parameter.grad
        elif self.parameters:
            flatten_into(self.flat, [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view


def all_reduce_in_16_bits(
    flats: Sequence[Tensor], dtype: torch.dtype, all_reduce: Callable[[Sequence[Tensor]], None]
) -> None:
    """No partial sum exceeds the sum of the largest entries, which is scaled to 2^15. So fp16 can't overflow."""
    bounds = [torch.linalg.vector_norm(flat, torch.inf).view(1) for flat in flats]
    all_reduce(bounds)
    factors = [2.0**15 / bound.clamp(min=1e-30) for bound in bounds]
    halves = [
        torch.mul(f, factor, out=torch.empty_like(f, dtype=dtype)) for f, factor in zip(flats, factors, strict=True)
    ]
    all_reduce(halves)
    for flat, half, factor in zip(flats, halves, factors, strict=True):
        torch.div(half, factor, out=flat)
