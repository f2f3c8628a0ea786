"""The arithmetic of one tile: T classes of K centres each, against B samples. No state, no devices."""

from typing import NamedTuple

import torch
from torch import Tensor

from .negatives import Adjust

TINY_NORM = 1e-12
FP16_HEADROOM = 7.0  # exponentials then reach e^7 and not 1, and fp16 keeps those 1,000 times smaller


def product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """left @ right. Half-precision operands give a float32 result that was never rounded to half."""
    if left.dtype == out.dtype:
        return torch.mm(left, right, out=out)
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=out.dtype, out=out)
    return torch.mm(left.to(out.dtype), right.to(out.dtype), out=out)


def row_norms(centers: Tensor) -> Tensor:  # [..., D] -> [..., 1]
    return torch.linalg.vector_norm(centers, dim=-1, keepdim=True).clamp(min=TINY_NORM)


def best_sub_center(products: Tensor, sub_centers: int) -> Tensor:  # [T * K, B] -> [T, B]
    return products if sub_centers == 1 else products.unflatten(0, (-1, sub_centers)).amax(1)


class TileTerms(NamedTuple):
    top: Tensor  # [B] what exponents are measured from: it follows the largest negative logit so far
    hardest: Tensor  # [B] the tile's largest negative product
    sum_of_exps: Tensor  # [B] of logit - top, over the tile's negatives
    exp_slopes: Tensor  # [T * K, B] its derivative by each product
    total: Tensor | None  # [B] for label smoothing: the sum of the logits, own class included
    total_slopes: Tensor | None  # [T * K, B] its derivative by each product; None: all ones


def tile_terms(
    products: Tensor,  # [T * K, B], which this may overwrite
    own_row: Tensor,  # [1, B]
    own_mask: Tensor,  # [1, B] -inf where that row is the sample's own class, else 0
    top: Tensor,  # [B]
    out: Tensor | None,  # [T * K, B] where `exp_slopes` is to be rounded into
    sub_centers: int,
    adjust: Adjust | None,
    smoothing: bool,
) -> TileTerms:
    def raised_top(largest: Tensor) -> Tensor:
        return torch.maximum(top, largest - FP16_HEADROOM if out is not None and out.dtype == torch.half else largest)

    if sub_centers == 1 and adjust is None:  # the products are the logits, and all can work in place
        total, total_slopes = products.sum(0) if smoothing else None, None
        hardest = products.scatter_add_(0, own_row, own_mask).amax(0)
        top = raised_top(hardest)
        exps = exp_slopes = products.sub_(top).exp_()
    else:

        def logits_of(products: Tensor) -> tuple[Tensor, Tensor]:
            best = best_sub_center(products, sub_centers)
            return (best if adjust is None else adjust(best)), best

        logits, pull_back, best = torch.func.vjp(logits_of, products, has_aux=True)  # type: ignore[misc]
        hardest = best.scatter_add(0, own_row, own_mask).amax(0)
        negatives = logits.scatter_add(0, own_row, own_mask)
        top = raised_top(negatives.amax(0))
        exps = negatives.sub_(top).exp_()
        (exp_slopes,) = pull_back(exps)
        total, total_slopes = (logits.sum(0), pull_back(torch.ones_like(logits))[0]) if smoothing else (None, None)
    return TileTerms(
        top, hardest, exps.sum(0), exp_slopes if out is None else out.copy_(exp_slopes), total, total_slopes
    )


def through_normalization(gradient: Tensor, centers: Tensor, norms: Tensor, scratch: Tensor) -> None:
    """Remove each gradient row's part along its centre [T * K, D], to which a cosine is blind."""
    along = torch.mul(gradient, centers, out=scratch).sum(1, keepdim=True)
    gradient.addcmul_(centers, along.div_(norms.square()), value=-1)
