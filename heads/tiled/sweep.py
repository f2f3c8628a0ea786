"""One batch against one branch's classes, tile by tile: forward, and later the weights' gradient.

No [B, C] tensor exists. docs/derivation.md derives every line.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .negatives import Adjust
from .tile_math import TileTerms, product, row_norms, through_normalization
from .tiles import Tile, find_sorted, walk
from .workspace import Workspace


class _Kept(NamedTuple):
    exp_slopes: Tensor  # [T * K, B]
    top: Tensor  # [B] what the exponents were measured from
    norms: Tensor | None  # [T * K, 1]


@dataclass
class Sweep:
    weight: Tensor  # [classes * K, D], detached
    queries: Tensor  # [B, D], detached: a query times a unit centre is a logit
    own: Tensor  # [B] own classes, counted from the branch's first; most lie outside it
    classes: int | Tensor  # how many, or which were sampled
    workspace: Workspace
    normalize: bool
    adjust: Adjust | None
    smoothing: bool
    tile_terms: Callable[..., TileTerms]  # tile_math's, compiled or not
    for_features: bool  # which gradients will be asked for
    for_weights: bool
    _kept: dict[int, _Kept] = field(default_factory=dict)
    _claim: object = field(default_factory=object)

    def forward(self) -> Iterator[None]:
        """Yields after each tile, for `in_rounds`."""
        queries, workspace = self.queries, self.workspace
        self._rounded_queries = queries.to(workspace.job.product_dtype)
        top = hardest = queries.new_full((len(queries),), torch.finfo(queries.dtype).min)
        sum_of_exps, total = queries.new_zeros(2, len(queries))
        pull, self._total_pull = queries.new_zeros(2, *queries.shape)  # sums of weighted centres
        tile_pull = torch.empty_like(queries)
        if self.for_weights:
            workspace.claim = self._claim

        for tile in walk(self.classes, workspace):
            keep = self.for_weights and tile.stop <= workspace.kept_classes
            centers, norms = self._unit_centers(tile, tile.read(self.weight, "weight"))
            terms = self._terms(tile, centers, top, workspace.kept[tile.rows] if keep else None)
            if keep:
                self._kept[tile.start] = _Kept(terms.exp_slopes, terms.top, norms)

            rescale = (top - terms.top).exp_()  # earlier sums were measured from a lower top
            top, hardest = terms.top, torch.maximum(hardest, terms.hardest)
            sum_of_exps = terms.sum_of_exps.addcmul_(sum_of_exps, rescale)
            if self.for_features:
                torch.addcmul(product(terms.exp_slopes.T, centers, tile_pull), pull, rescale[:, None], out=pull)
            if terms.total is not None:
                total += terms.total
                if terms.total_slopes is None:
                    self._total_pull += centers.sum(0, dtype=queries.dtype)
                else:
                    self._total_pull += product(terms.total_slopes.T.to(centers.dtype), centers, tile_pull)
            del terms  # or two tiles' tensors would be alive at once
            yield

        # The largest negative adds at least 1, so the clamp only touches a sample with no negative here.
        self._top, self._sum_of_exps, self._pull = top, sum_of_exps.clamp_(min=1), pull
        self._total, self._hardest = total, hardest

    def summary(self) -> Tensor:
        """[3, B], as `merge_shards` takes it."""
        return torch.stack([self._top + self._sum_of_exps.log(), self._total, self._hardest])

    def query_gradient(self, incoming: Tensor) -> Tensor:  # the summary's gradient [3, B] -> [B, D]
        gradient = self._pull * (incoming[0] / self._sum_of_exps)[:, None]
        return gradient.addcmul_(self._total_pull, incoming[1, :, None]) if self.smoothing else gradient

    def weight_gradient(self, incoming: Tensor) -> Callable[[Tile, Tensor], Tensor]:
        """A function from a tile and its weights to their gradient, which the next call overwrites."""
        # A loss scale would overflow fp16, and a small probability vanish in it. So the largest
        # coefficient becomes 1 before rounding, and its size is restored in float32.
        coefficients = incoming[0] / self._sum_of_exps  # [B]
        largest = coefficients.abs().amax().clamp_(min=torch.finfo(incoming.dtype).tiny)
        weighted_queries = self.queries * coefficients.div_(largest)[:, None]
        rounded = torch.empty_like(self._rounded_queries)
        smoothed_queries = self.queries * incoming[1, :, None] if self.smoothing else None

        def of_tile(tile: Tile, weights: Tensor) -> Tensor:
            (exp_slopes, top, norms), total_slopes = self._recall(tile, weights)
            torch.mul(weighted_queries, (top - self._top).exp_()[:, None], out=rounded)
            gradient = product(exp_slopes, rounded, tile.take("rows", weights.shape[1], weights.dtype))
            gradient *= largest if norms is None else largest / norms
            scratch = tile.take("products", weights.shape[1], weights.dtype)
            if smoothed_queries is not None:
                if total_slopes is None:
                    scratch.copy_(smoothed_queries.sum(0))
                else:
                    product(total_slopes, smoothed_queries, scratch)
                gradient += scratch if norms is None else scratch.div_(norms)
            if norms is not None:
                through_normalization(gradient, weights, norms, scratch)
            if isinstance(self.classes, Tensor) and not self._walked(tile):
                self._drop_unsampled(gradient, tile, self.classes)
            return gradient

        return of_tile

    def _unit_centers(self, tile: Tile, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        centers = tile.take("rows", weights.shape[1], self._rounded_queries.dtype)
        if not self.normalize:
            return (weights if centers.dtype == weights.dtype else centers.copy_(weights)), None
        norms = row_norms(weights)
        return torch.div(weights, norms, out=centers), norms

    def _terms(self, tile: Tile, centers: Tensor, top: Tensor, keep_in: Tensor | None) -> TileTerms:
        """The tile's terms, with `exp_slopes` in the centres' dtype, and in `keep_in` if that is given."""
        job, products, out = tile.workspace.job, tile.take("products", len(top), top.dtype), keep_in
        if centers.dtype != top.dtype and keep_in is None:
            out = tile.take("rounded", len(top), centers.dtype)
        elif centers.dtype == top.dtype and keep_in is not None and not job.uses_autograd:
            products, out = keep_in, None  # worked on in place, so it needs no copy
        product(centers, self._rounded_queries.T, products)  # [T * K, B]
        own_row, is_here = tile.find(self.own)
        own_mask = torch.zeros_like(top).masked_fill_(is_here, -torch.inf)
        return self.tile_terms(
            products, own_row[None], own_mask[None], top, out, job.sub_centers, self.adjust, self.smoothing
        )

    def _recall(self, tile: Tile, weights: Tensor) -> tuple[_Kept, Tensor | None]:
        """What forward kept of this tile if that is still there, and otherwise the same anew."""
        if tile.start in self._kept and tile.workspace.claim is self._claim and self._walked(tile):
            return self._kept[tile.start], None
        centers, norms = self._unit_centers(tile, weights)
        terms = self._terms(tile, centers, self._top, None)
        return _Kept(terms.exp_slopes, terms.top, norms), terms.total_slopes

    def _walked(self, tile: Tile) -> bool:
        """Whether the tile is cut from this sweep's own classes, and not from a wider set."""
        if not isinstance(self.classes, Tensor):
            return True
        return tile.sampled is not None and tile.sampled.data_ptr() == self.classes[tile.start :].data_ptr()

    def _drop_unsampled(self, gradient: Tensor, tile: Tile, sampled: Tensor) -> None:
        classes = torch.arange(tile.start, tile.stop, device=sampled.device) if tile.sampled is None else tile.sampled
        _, was_sampled = find_sorted(sampled, classes)
        gradient.view(len(classes), -1).masked_fill_(~was_sampled[:, None], 0)
