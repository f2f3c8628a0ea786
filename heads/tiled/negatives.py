"""The function that a branch applies to its negatives, when the loss or the filter changes them."""

import copy
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from ..links import move
from ..margin import Margin, Targets


class NegativeLogits:
    """From the products of centres and scaled features [classes, B] to the logits.

    It holds its own copy of all that it reads: it runs again at the optimiser's step, or on
    another GPU's autograd thread, and by then the margin's state may have moved.
    """

    def __init__(self, margin: Margin, batch: Targets, scale: Tensor | float, negative_filter: float | None) -> None:
        self.margin, self.batch, self.scale, self.negative_filter = margin, batch, scale, negative_filter

    def __call__(self, products: Tensor) -> Tensor:
        cos = products / self.scale
        if self.negative_filter is not None:
            cos = cos.masked_fill(cos > self.negative_filter, 0)
        return self.scale * self.margin.negatives(cos, self.batch)

    def tensors(self) -> list[Tensor]:
        """All that it reads."""
        of_margin = [*self.batch, *self._margin_tensors()] if self.margin.changes_negatives else []
        return [*of_margin, self.scale] if isinstance(self.scale, Tensor) else of_margin

    def reading(self, tensors: Sequence[Tensor]) -> "NegativeLogits":
        """The same function, with those in place of `tensors()`."""
        margin, batch = self.margin, self.batch
        if margin.changes_negatives:
            batch = Targets(*tensors[: len(batch)])
            stand_ins = dict(zip(map(id, self._margin_tensors()), tensors[len(batch) :], strict=False))
            margin = copy.deepcopy(margin, stand_ins)  # as the memo, they replace the margin's tensors
        scale = tensors[-1] if isinstance(self.scale, Tensor) else self.scale
        return NegativeLogits(margin, batch, scale, self.negative_filter)

    def copy_on(self, device: torch.device) -> "NegativeLogits":
        constants = (tensor.detach() for tensor in self.tensors())
        return self.reading([each.clone() if each.device == device else move(each, device) for each in constants])

    def settings(self) -> str:
        """The Python values that it reads, which a CUDA graph would freeze."""
        public = {name: v for name, v in vars(self.margin).items() if name[0] != "_" and not isinstance(v, Tensor)}
        fixed_scale = None if isinstance(self.scale, Tensor) else self.scale
        return repr([fixed_scale, self.negative_filter, self.margin.changes_negatives and public])

    def _margin_tensors(self) -> list[Tensor]:
        return list(chain(self.margin.parameters(), self.margin.buffers()))
