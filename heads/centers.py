"""The class centres of one branch."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

_BLOCK_ROWS = 4096


class Centers(nn.Parameter):
    """A parameter whose version also counts the edits made through `.data`, which PyTorch leaves out.

    HeadSGD computes the gradient from the centres as they are at its step, so it must know of any change.
    """

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]


def target_centers(weight: Tensor, target_index: Tensor, sub_centers: int) -> tuple[Tensor, Tensor]:
    """Centres [B, K, D], never in half precision; and [B] whether they really are the sample's target."""
    by_class = weight.unflatten(0, (-1, sub_centers))
    index = target_index.clamp(0, len(by_class) - 1)
    return by_class.index_select(0, index).to(torch.promote_types(weight.dtype, torch.float32)), index == target_index


def initial_centers(
    rows: range, feature_dim: int, std: float, seed: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Those rows of the whole head, as N(0, std^2). They depend on the seed, and not on the sharding."""
    centers = torch.empty(len(rows), feature_dim, device=device, dtype=dtype)

    def fill(first: int) -> None:  # each block of rows has a generator of its own
        generator = torch.Generator().manual_seed(seed + first // _BLOCK_ROWS)
        block = torch.empty(_BLOCK_ROWS, feature_dim).normal_(0, std, generator=generator)
        start, stop = max(first, rows.start), min(first + _BLOCK_ROWS, rows.stop)
        centers[start - rows.start : stop - rows.start].copy_(block[start - first : stop - first])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # one thread takes minutes for 50 million
        list(pool.map(fill, range(rows.start - rows.start % _BLOCK_ROWS, rows.stop, _BLOCK_ROWS)))
    return centers
