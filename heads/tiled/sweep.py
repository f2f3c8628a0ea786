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
    dexp_dproduct: Tensor  # [T * K, B]
    running_max: Tensor  # [B] what the exponents were measured from
    norms: Tensor | None  # [T * K, 1]


@dataclass
class Sweep:
    weight: Tensor  # [classes * K, D], detached
    scaled_features: Tensor  # [B, D], detached: one of these times a unit centre is a logit
    target_index: Tensor  # [B] target classes, counted from the branch's first; most lie outside it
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
        scaled_features, workspace = self.scaled_features, self.workspace
        self._rounded_features = scaled_features.to(workspace.job.product_dtype)
        running_max = hardest = scaled_features.new_full(
            (len(scaled_features),), torch.finfo(scaled_features.dtype).min
        )
        sum_of_exps, total = scaled_features.new_zeros(2, len(scaled_features))
        weighted_center_sum, self._dtotal_dfeatures = scaled_features.new_zeros(
            2, *scaled_features.shape
        )  # sums of weighted centres
        tile_center_sum = torch.empty_like(scaled_features)
        if self.for_weights:
            workspace.claim = self._claim

        for tile in walk(self.classes, workspace):
            keep = self.for_weights and tile.stop <= workspace.kept_classes
            centers, norms = self._unit_centers(tile, tile.read(self.weight, "weight"))
            terms = self._terms(tile, centers, running_max, workspace.kept[tile.rows] if keep else None)
            if keep:
                self._kept[tile.start] = _Kept(terms.dexp_dproduct, terms.running_max, norms)

            rescale = (running_max - terms.running_max).exp_()  # earlier sums were measured from a lower running_max
            running_max, hardest = terms.running_max, torch.maximum(hardest, terms.hardest)
            sum_of_exps = terms.sum_of_exps.addcmul_(sum_of_exps, rescale)
            if self.for_features:
                torch.addcmul(
                    product(terms.dexp_dproduct.T, centers, tile_center_sum),
                    weighted_center_sum,
                    rescale[:, None],
                    out=weighted_center_sum,
                )
            if terms.total is not None:
                total += terms.total
                if terms.dtotal_dproduct is None:
                    self._dtotal_dfeatures += centers.sum(0, dtype=scaled_features.dtype)
                else:
                    self._dtotal_dfeatures += product(
                        terms.dtotal_dproduct.T.to(centers.dtype), centers, tile_center_sum
                    )
            del terms  # or two tiles' tensors would be alive at once
            yield

        # The largest negative adds at least 1, so the clamp only touches a sample with no negative here.
        self._running_max, self._sum_of_exps, self._weighted_center_sum = (
            running_max,
            sum_of_exps.clamp_(min=1),
            weighted_center_sum,
        )
        self._total, self._hardest = total, hardest

    def summary(self) -> Tensor:
        """[3, B], as `merge_shards` takes it."""
        return torch.stack([self._running_max + self._sum_of_exps.log(), self._total, self._hardest])

    def feature_gradient(self, grad_output: Tensor) -> Tensor:  # the summary's gradient [3, B] -> [B, D]
        gradient = self._weighted_center_sum * (grad_output[0] / self._sum_of_exps)[:, None]
        return gradient.addcmul_(self._dtotal_dfeatures, grad_output[1, :, None]) if self.smoothing else gradient

    def weight_gradient(self, grad_output: Tensor) -> Callable[[Tile, Tensor], Tensor]:
        """A function from a tile and its weights to their gradient, which the next call overwrites."""
        # A loss scale would overflow fp16, and a small probability vanish in it. So the largest
        # coefficient becomes 1 before rounding, and its size is restored in float32.
        coefficients = grad_output[0] / self._sum_of_exps  # [B]
        largest = coefficients.abs().amax().clamp_(min=torch.finfo(grad_output.dtype).tiny)
        weighted_features = self.scaled_features * coefficients.div_(largest)[:, None]
        rounded = torch.empty_like(self._rounded_features)
        smoothed_features = self.scaled_features * grad_output[1, :, None] if self.smoothing else None

        def of_tile(tile: Tile, weights: Tensor) -> Tensor:
            (dexp_dproduct, running_max, norms), dtotal_dproduct = self._recall(tile, weights)
            torch.mul(weighted_features, (running_max - self._running_max).exp_()[:, None], out=rounded)
            gradient = product(dexp_dproduct, rounded, tile.take("rows", weights.shape[1], weights.dtype))
            gradient *= largest if norms is None else largest / norms
            scratch = tile.take("products", weights.shape[1], weights.dtype)
            if smoothed_features is not None:
                if dtotal_dproduct is None:
                    scratch.copy_(smoothed_features.sum(0))
                else:
                    product(dtotal_dproduct, smoothed_features, scratch)
                gradient += scratch if norms is None else scratch.div_(norms)
            if norms is not None:
                through_normalization(gradient, weights, norms, scratch)
            if isinstance(self.classes, Tensor) and not self._walked(tile):
                self._drop_unsampled(gradient, tile, self.classes)
            return gradient

        return of_tile

    def _unit_centers(self, tile: Tile, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        centers = tile.take("rows", weights.shape[1], self._rounded_features.dtype)
        if not self.normalize:
            return (weights if centers.dtype == weights.dtype else centers.copy_(weights)), None
        norms = row_norms(weights)
        return torch.div(weights, norms, out=centers), norms

    def _terms(self, tile: Tile, centers: Tensor, running_max: Tensor, keep_in: Tensor | None) -> TileTerms:
        """The tile's terms, with `dexp_dproduct` in the centres' dtype, and in `keep_in` if that is given."""
        job, products, out = tile.workspace.job, tile.take("products", len(running_max), running_max.dtype), keep_in
        if centers.dtype != running_max.dtype and keep_in is None:
            out = tile.take("rounded", len(running_max), centers.dtype)
        elif centers.dtype == running_max.dtype and keep_in is not None and not job.uses_autograd:
            products, out = keep_in, None  # worked on in place, so it needs no copy
        product(centers, self._rounded_features.T, products)  # [T * K, B]
        target_row, is_here = tile.find(self.target_index)
        target_mask = torch.zeros_like(running_max).masked_fill_(is_here, -torch.inf)
        return self.tile_terms(
            products,
            target_row[None],
            target_mask[None],
            running_max,
            out,
            job.sub_centers,
            self.adjust,
            self.smoothing,
        )

    def _recall(self, tile: Tile, weights: Tensor) -> tuple[_Kept, Tensor | None]:
        """What forward kept of this tile if that is still there, and otherwise the same anew."""
        if tile.start in self._kept and tile.workspace.claim is self._claim and self._walked(tile):
            return self._kept[tile.start], None
        centers, norms = self._unit_centers(tile, weights)
        terms = self._terms(tile, centers, self._running_max, None)
        return _Kept(terms.dexp_dproduct, terms.running_max, norms), terms.dtotal_dproduct

    def _walked(self, tile: Tile) -> bool:
        """Whether the tile is cut from the classes that this sweep walked, and not from a wider set."""
        if not isinstance(self.classes, Tensor):
            return True
        return tile.sampled is not None and tile.sampled.data_ptr() == self.classes[tile.start :].data_ptr()

    def _drop_unsampled(self, gradient: Tensor, tile: Tile, sampled: Tensor) -> None:
        classes = torch.arange(tile.start, tile.stop, device=sampled.device) if tile.sampled is None else tile.sampled
        _, was_sampled = find_sorted(sampled, classes)
        gradient.view(len(classes), -1).masked_fill_(~was_sampled[:, None], 0)
