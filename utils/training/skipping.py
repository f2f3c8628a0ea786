"""A step that saw NaN or inf anywhere is skipped everywhere. The GPU decides and counts, so the host does not wait."""

from typing import NamedTuple

import torch
from torch import Tensor

from heads import LossScale


def not_finite(loss: Tensor, *norms: Tensor) -> Tensor:
    """1.0 if any of those numbers is NaN or inf, and otherwise 0.0: the `found_inf` of PyTorch's fused optimisers."""
    return (sum(norms, loss.view(())) * 0).ne_(0).float()  # zero times inf or NaN is NaN


class Skipped(NamedTuple):
    in_all: int
    in_a_row: int  # up to the last step
    is_hopeless: bool  # the last step was skipped, and a lower loss scale would not have prevented that


class SkipCounter:
    def __init__(self, loss_scale: LossScale) -> None:
        self.counts = torch.zeros(2, dtype=torch.long, device=loss_scale.scale.device)  # in all, in a row
        self._loss_scale, self._last_loss = loss_scale, torch.zeros(())

    def count(self, found_inf: Tensor, loss: Tensor) -> None:
        skipped, self._last_loss = found_inf.long(), loss
        self.counts += skipped
        self.counts[1].mul_(skipped)

    def read(self) -> Skipped:
        """This waits for the GPU."""
        (in_all, in_a_row), scale = self.counts.tolist(), self._loss_scale
        is_hopeless = in_a_row > 0 and not (scale.enabled and self._last_loss.isfinite() and scale.scale >= 2**-4)
        return Skipped(in_all, in_a_row, is_hopeless)
