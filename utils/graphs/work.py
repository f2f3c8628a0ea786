"""What can be captured: a stretch of one GPU's work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Outputs = tuple[Any, ...]
Backward = Callable[..., Outputs]  # from a gradient for each of the outputs


class CannotCapture(Exception):
    """Its message says why, in words that follow "the backbone"."""


class NotYet(CannotCapture):
    """The next step may succeed."""


@dataclass
class Work:
    """What `forward` takes from its own closure is frozen, unless it is in `reads` or in the caller's signature."""

    forward: Callable[..., tuple[Outputs, Backward | None]]
    inputs: list[Tensor]  # for the graph alone: each call copies its arguments into them
    reads: Sequence[object]  # all that the code can reach from these, or from its globals, is watched
    apart: Sequence[object] = ()  # except through these
    spared: Sequence[Tensor] = ()  # too large to back up, or copies of the caller's: the check must not change them
    trains: Sequence[Tensor] | None = None  # with a backward pass: the parameters whose gradient that delivers
    before_check: Callable[[], object] = lambda: None  # runs before each of the runs that are compared
    is_update: bool = False  # so it runs for its check alone, and not to warm up or to be compared again

    @property
    def device(self) -> torch.device:
        return self.inputs[0].device


def fill_with_waves(tensor: Tensor) -> Tensor:
    """Any finite values will do for a check, but no generator may move. `tensor` is contiguous, and not in half."""
    return torch.arange(tensor.numel(), out=tensor.view(-1)).sin_().div_(64).view_as(tensor)


def fingerprint(value: Any) -> Any:
    """For a signature: a copy of any lists and dicts, with each tensor's address in place of the tensor."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.dtype
    if isinstance(value, dict):
        return [(key, fingerprint(each)) for key, each in value.items()]
    return list(map(fingerprint, value)) if isinstance(value, list | tuple) else value
