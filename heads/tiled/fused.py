"""A tile's elementwise work as three plain functions, which `head.compile()` fuses into a few kernels.

They give the results of the eager path, whose in-place operators and scatters would not fuse.
The matrix products between them are left to cuBLAS.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..negatives import NegativeLogits
from .tile_math import TileTerms, logits_and_vjp, raised_max, round_stochastically, row_norms

# (weights, gradient, optimiser state, step count, rate, settings) -> the new weights, then the new state
Rule = Callable[[Tensor, Tensor, Sequence[Tensor], Any, Tensor, dict[str, Any]], Sequence[Tensor]]


class GradientTerms(NamedTuple):
    """The gradient of a tile's unit centres is `unscaled * factor + smoothing`."""

    unscaled: Tensor  # [T * K, D]
    factor: Tensor  # []
    norms: Tensor | None  # [T * K, 1] of the centres; None if they are not normalised
    smoothing: Tensor | None  # [T * K, D] or [D]


def unit_centers(weights: Tensor, out: Tensor) -> Tensor:
    """Normalises the centres [T * K, D] and rounds them into `out`. Returns their norms."""
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    norms = row_norms(weights)
    out.copy_(weights / norms)
    return norms


def tile_terms(
    products: Tensor,  # [T * K, B]
    target_row: Tensor,  # [B]
    is_here: Tensor,  # [B] whether that row is the sample's target class
    running_max: Tensor,  # [B]
    out: Tensor,  # [T * K, B] where `dexp_dproduct` is to be rounded into
    sub_centers: int,
    adjust: NegativeLogits | None,
    smoothing: bool,
) -> TileTerms:
    if sub_centers == 1 and adjust is None:
        logits, best, vjp = products, products, None
    else:
        logits, vjp, best = logits_and_vjp(products, sub_centers, adjust)
    rows = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
    is_target = rows[:, None] == torch.where(is_here, target_row, -1).int()
    negatives = logits.masked_fill(is_target, -torch.inf)
    largest = negatives.amax(0)
    hardest = largest if adjust is None else best.masked_fill(is_target, -torch.inf).amax(0)
    running_max = raised_max(running_max, largest, out)
    exps = (negatives - running_max).exp()
    dexp_dproduct, dexp_dinputs = (exps, {}) if vjp is None else vjp(exps)
    out.copy_(dexp_dproduct)
    total = logits.sum(0) if smoothing else None
    dtotal_dproduct, dtotal_dinputs = vjp(torch.ones_like(logits)) if smoothing and vjp is not None else (None, {})
    return TileTerms(running_max, hardest, exps.sum(0), out, total, dtotal_dproduct, dexp_dinputs, dtotal_dinputs)


def update_tile(
    matrices: Sequence[Tensor],  # the tile's weights and optimiser state [T * K, D], updated in place
    terms: GradientTerms,
    target_gradients: Tensor,  # [(B + 1) * K, D], of which the last K rows are zeros
    target_slot: Tensor,  # [T * K] the row of `target_gradients` that belongs to each centre
    noise: tuple[Tensor, Tensor] | None,  # for weights in bf16
    flags: Tensor,  # [2] found_inf, and the loss scale
    rule: Rule,
    after_update: Callable[[Tensor], Tensor],
    count: Tensor | None,
    lr: Tensor,
    settings: dict[str, Any],
) -> Tensor | None:
    """One tile's optimiser step. Nothing uses the result, but Inductor's CPU backend fails without it."""
    along = None
    weights, *states = (matrix.to(terms.factor.dtype) for matrix in matrices)
    gradient = terms.unscaled * terms.factor
    if terms.smoothing is not None:
        gradient = gradient + terms.smoothing
    if terms.norms is not None:  # a cosine is blind to the part along the centre
        along = (gradient * weights).sum(1, keepdim=True) / terms.norms.square()
        gradient = (gradient - along * weights) * terms.norms.reciprocal()
    gradient = (gradient + target_gradients[target_slot]) * flags[1].reciprocal()
    weights, *states = rule(weights, gradient, states, count, lr, settings)
    weights = after_update(weights)
    if noise is not None:
        weights = round_stochastically(weights, noise)
    for matrix, values in zip(matrices, [weights, *states], strict=True):
        matrix.copy_(torch.where(flags[0] != 0, matrix, values))
    return along


class Fused:
    """The three functions, compiled. The number of a tile's rows is dynamic, so each compiles once for a GPU."""

    def __init__(self, **options: Any) -> None:
        # Each GPU is a compilation of its own, and after 8 of one function PyTorch would run it eagerly.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        self.unit_centers = _compiled(unit_centers, lambda weights, out: [weights, out], options)
        self.tile_terms = _compiled(tile_terms, lambda products, *rest: [products, rest[3]], options)
        self.update_tile = _compiled(update_tile, _rows_of_update, options)


def _rows_of_update(matrices: Any, terms: GradientTerms, _: Any, slot: Tensor, noise: Any, *__: Any) -> list[Any]:
    smoothing = terms.smoothing if terms.smoothing is not None and terms.smoothing.dim() == 2 else None
    return [matrices, terms.unscaled, terms.norms, smoothing, slot, noise and noise[0]]


def _compiled(function: Callable, with_rows: Callable[..., list[Any]], options: dict[str, Any]) -> Callable:
    compiled = torch.compile(function, **{"dynamic": False, **options})

    def call(*arguments: Any) -> Any:
        for tensor in tree_leaves(with_rows(*arguments)):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*arguments)

    return call
