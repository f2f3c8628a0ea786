"""Initial class centres, which depend on the seed and not on how the classes are sharded."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_BLOCK_ROWS = 4096


def initial_centers(
    rows: range, feature_dim: int, std: float, seed: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Those rows of the whole head, as N(0, std^2). Each block of rows has a generator of its own."""
    centers = torch.empty(len(rows), feature_dim, device=device, dtype=dtype)

    def fill(first: int) -> None:
        generator = torch.Generator().manual_seed(seed + first // _BLOCK_ROWS)
        block = torch.empty(_BLOCK_ROWS, feature_dim).normal_(0, std, generator=generator)
        start, stop = max(first, rows.start), min(first + _BLOCK_ROWS, rows.stop)
        centers[start - rows.start : stop - rows.start].copy_(block[start - first : stop - first])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # one thread takes minutes for 50 million
        list(pool.map(fill, range(rows.start - rows.start % _BLOCK_ROWS, rows.stop, _BLOCK_ROWS)))
    return centers
