"""The arithmetic of one tile: T classes of K centres each, against B samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..negatives import NegativeLogits

TINY_NORM = 1e-12
ROWS_AT_ONCE = 64
FP16_HEADROOM = 7.0  # exponentials then reach e^7 and not 1, and fp16 keeps those 1,000 times smaller


def product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """left @ right. Half-precision operands give a float32 result that was never rounded to half."""
    if left.dtype == out.dtype:
        return torch.mm(left, right, out=out)
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=out.dtype, out=out)
    return torch.mm(left.to(out.dtype), right.to(out.dtype), out=out)


def over_rows(reduce: Callable[[Tensor, int], Tensor], matrix: Tensor) -> Tensor:  # [T, B] -> [B]
    """`reduce(matrix, 0)`. On a GPU that would allocate up to 132 MiB of scratch memory, so there it goes in stages."""
    if matrix.is_cuda and len(matrix) > 4 * ROWS_AT_ONCE:
        blocks, rest = matrix.tensor_split([len(matrix) // ROWS_AT_ONCE * ROWS_AT_ONCE])
        matrix = torch.cat([reduce(blocks.unflatten(0, (-1, ROWS_AT_ONCE)), 1), rest])
        return over_rows(reduce, matrix)
    return reduce(matrix, 0)


def row_norms(centers: Tensor) -> Tensor:  # [..., D] -> [..., 1]
    return torch.linalg.vector_norm(centers, dim=-1, keepdim=True).clamp(min=TINY_NORM)


def best_sub_center(products: Tensor, sub_centers: int) -> Tensor:  # [T * K, B] -> [T, B]
    return products if sub_centers == 1 else products.unflatten(0, (-1, sub_centers)).amax(1)


def logits_and_vjp(products: Tensor, sub_centers: int, adjust: NegativeLogits | None) -> tuple[Tensor, Any, Tensor]:
    """The logits [T, B], their vjp for the products and `adjust.inputs`, and each class's best product [T, B]."""

    def logits_of(products: Tensor, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        best = best_sub_center(products, sub_centers)
        return (best if adjust is None else adjust.with_inputs(best, inputs)), best

    return torch.func.vjp(logits_of, products, {} if adjust is None else adjust.inputs, has_aux=True)  # type: ignore


class TileTerms(NamedTuple):
    running_max: Tensor  # [B] the largest negative logit so far, which is subtracted before exponentiating
    hardest: Tensor  # [B] the tile's largest negative product
    sum_of_exps: Tensor  # [B] of logit - running_max, over the tile's negatives
    dexp_dproduct: Tensor  # [T * K, B] its derivative by each product
    total: Tensor | None  # [B] for label smoothing: the sum of the logits, the target's included
    dtotal_dproduct: Tensor | None  # [T * K, B] its derivative by each product; None: all ones
    dexp_dinputs: dict[str, Tensor]  # [B] the derivatives of `sum_of_exps` by `adjust.inputs`
    dtotal_dinputs: dict[str, Tensor]  # [B] and those of `total`


def raised_max(running_max: Tensor, largest: Tensor, out: Tensor | None) -> Tensor:
    is_fp16 = out is not None and out.dtype == torch.half
    return torch.maximum(running_max, largest - FP16_HEADROOM if is_fp16 else largest)


def tile_terms(
    products: Tensor,  # [T * K, B], which this may overwrite
    target_row: Tensor,  # [B]
    is_here: Tensor,  # [B] whether that row is the sample's target class
    running_max: Tensor,  # [B]
    out: Tensor | None,  # [T * K, B] where `dexp_dproduct` is to be rounded into
    sub_centers: int,
    adjust: NegativeLogits | None,
    smoothing: bool,
) -> TileTerms:
    target_row, target_mask = target_row[None], torch.zeros_like(running_max).masked_fill_(is_here, -torch.inf)[None]
    total, dtotal_dproduct, dexp_dinputs, dtotal_dinputs = None, None, {}, {}
    if sub_centers == 1 and adjust is None:  # the products are the logits, and all can work in place
        total = over_rows(torch.sum, products) if smoothing else None
        hardest = over_rows(torch.amax, products.scatter_add_(0, target_row, target_mask))
        running_max = raised_max(running_max, hardest, out)
        exps = dexp_dproduct = products.sub_(running_max).exp_()
    else:
        logits, vjp, best = logits_and_vjp(products, sub_centers, adjust)
        hardest = over_rows(torch.amax, best.scatter_add(0, target_row, target_mask))
        negatives = logits.scatter_add(0, target_row, target_mask)
        running_max = raised_max(running_max, over_rows(torch.amax, negatives), out)
        exps = negatives.sub_(running_max).exp_()
        dexp_dproduct, dexp_dinputs = vjp(exps)
        if smoothing:
            total = over_rows(torch.sum, logits)
            dtotal_dproduct, dtotal_dinputs = vjp(torch.ones_like(logits))
    sums = over_rows(torch.sum, exps)
    out = dexp_dproduct if out is None else out.copy_(dexp_dproduct)
    return TileTerms(running_max, hardest, sums, out, total, dtotal_dproduct, dexp_dinputs, dtotal_dinputs)


def through_normalization(gradient: Tensor, centers: Tensor, norms: Tensor, scratch: Tensor) -> None:
    """Remove each gradient row's part along its centre [T * K, D], to which a cosine is blind."""
    along = torch.mul(gradient, centers, out=scratch).sum(1, keepdim=True)
    gradient.addcmul_(centers, along.div_(norms.square()), value=-1)


def rounding_noise(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """16 random bits for each row and each column. Their exclusive or is uniform, and pairwise independent."""
    by_row, by_column = (torch.randint(2**16, (n,), dtype=torch.int32, device=device) for n in (rows, columns))
    return by_row[:, None], by_column


def round_stochastically(values: Tensor, noise: tuple[Tensor, Tensor]) -> Tensor:
    """Rounds float32 to bf16's precision at random and without bias, so that far smaller steps still add up."""
    return (noise[0] ^ noise[1]).add_(values.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)
