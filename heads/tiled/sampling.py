"""Partial FC (An et al., 2022): each step meets the batch's target classes and a random share of the rest."""

import math

import torch
from torch import Tensor


def sample_size(num_classes: int, rate: float, batch_size: int) -> int:
    """Never fewer than the batch size: counting the batch's distinct classes would make the host wait."""
    return max(math.ceil(rate * num_classes), min(batch_size, num_classes))


def sampling_bytes(num_classes: int, size: int) -> int:
    return 4 * num_classes + 40 * size  # the scores; then topk's and sort's results


def sample_classes(target_index: Tensor, num_classes: int, size: int, generator: torch.Generator | None) -> Tensor:
    """[size] sorted classes. Those of `target_index` [B] that lie in 0 to num_classes - 1 are among them."""
    scores = torch.rand(
        num_classes + 2, device=target_index.device, generator=generator
    )  # the ends take other shards' classes
    scores.index_fill_(0, target_index.clamp(-1, num_classes) + 1, 2.0)
    return scores[1:-1].topk(size, sorted=False).indices.sort().values
