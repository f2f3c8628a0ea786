"""The function that a branch applies to its negatives, when the loss or the filter changes them."""

import copy
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from ..links import move
from ..margin import Margin, Targets

Adjust = Callable[[Tensor], Tensor]  # products of centres and scaled features [classes, B] -> logits


def adjustment_on(
    device: torch.device, margin: Margin, batch: Targets, scale: Tensor | float, negative_filter: float | None
) -> Adjust | None:
    """None if the products are the logits already.

    The function holds its own copy of all that it reads: it runs again at the optimiser's step,
    or on another GPU's autograd thread, and by then the margin's state may have moved.
    """
    if not margin.changes_negatives and negative_filter is None:
        return None

    def constant(tensor: Tensor) -> Tensor:
        return move(tensor.detach().clone(), device)

    if isinstance(scale, Tensor):
        scale = constant(scale)
    if margin.changes_negatives:
        batch = Targets(*(move(vector.detach(), device) for vector in batch))
        moved = {id(tensor): constant(tensor) for tensor in chain(margin.parameters(), margin.buffers())}
        margin = copy.deepcopy(margin, moved)  # as the memo, `moved` stands in for those tensors

    def adjust(products: Tensor) -> Tensor:
        cos = products / scale
        if negative_filter is not None:
            cos = cos.masked_fill(cos > negative_filter, 0)
        return scale * margin.negatives(cos, batch)

    return adjust
