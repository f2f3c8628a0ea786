"""A margin's `negatives`, as each branch gets it."""

import copy

import torch
from torch import Tensor

from .links import move
from .losses import Margin, Targets


class NegativeLogits:
    """From the products of centres and scaled features [classes, B] to the logits.

    It holds its own copy of all that it reads: it runs again at the optimiser's step, or on
    another GPU's autograd thread, and by then the margin's state may have moved.
    """

    def __init__(self, margin: Margin, batch: Targets, scale: Tensor | float, negative_filter: float | None) -> None:
        self.margin = margin if margin.changes_negatives else None  # the filter alone reads neither
        self.batch = batch if margin.changes_negatives else None
        self.scale, self.negative_filter = scale, negative_filter

    def __call__(self, products: Tensor) -> Tensor:
        cos = products / self.scale
        if self.negative_filter is not None:
            cos = cos.masked_fill(cos > self.negative_filter, 0)
        if self.margin is not None and self.batch is not None:
            cos = self.margin.negatives(cos, self.batch)
        return self.scale * cos

    def copy_on(self, device: torch.device) -> "NegativeLogits":
        tensors = [self.scale] if isinstance(self.scale, Tensor) else []
        if self.margin is not None and self.batch is not None:
            tensors += [*self.batch, *self.margin.parameters(), *self.margin.buffers()]
            tensors += [each for each in vars(self.margin).values() if isinstance(each, Tensor)]
        constants = {id(each): each.detach() for each in tensors}
        copies = {}
        for key, tensor in constants.items():
            copies[key] = tensor.clone() if tensor.device == device else move(tensor, device)
        return copy.deepcopy(self, copies)  # as the memo, they stand in for the tensors
