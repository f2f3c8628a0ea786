"""Stochastic rounding to bf16, by which steps far below its spacing still add up."""

import torch
from torch import Tensor


def rounding_noise(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """16 random bits for each row and each column. Their exclusive or is uniform, and pairwise independent."""
    by_row, by_column = (torch.randint(2**16, (n,), dtype=torch.int32, device=device) for n in (rows, columns))
    return by_row[:, None], by_column


def round_stochastically(values: Tensor, noise: tuple[Tensor, Tensor]) -> Tensor:
    """Float32 values that bf16, their upper 16 bits, holds exactly. The chance of rounding up makes them unbiased."""
    return (noise[0] ^ noise[1]).add_(values.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)
