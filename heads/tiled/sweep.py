"""The forward pass of one batch over one branch's classes, tile by tile. docs/derivation.md derives every line."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..negatives import NegativeLogits
from .fused import Fused
from .tile_math import TileTerms, over_rows, product, row_norms, tile_terms
from .tiles import Tile, Workspace, walk


class Kept(NamedTuple):
    """What the weights' gradient needs of a tile."""

    dexp_dproduct: Tensor  # [T * K, B]
    running_max: Tensor  # [B] what was subtracted before exponentiating
    norms: Tensor | None  # [T * K, 1]


@dataclass
class Sweep:
    """One forward pass over a branch's tiles, which keeps as many exponentials for the update as fit the workspace."""

    weight: Tensor  # [classes * K, D], detached
    scaled_features: Tensor  # [B, D], detached: one of these times a unit centre is a logit
    target_index: Tensor  # [B] target classes, counted from the branch's first; most lie outside it
    classes: int | Tensor  # how many, or which were sampled
    workspace: Workspace
    normalize: bool
    adjust: NegativeLogits | None
    smoothing: bool
    fused: Fused | None  # after `head.compile()`
    for_features: bool  # which gradients will be asked for
    for_weights: bool
    weight_version: object = None  # when the summary was made

    @torch.no_grad()
    def forward(self) -> Iterator[None]:
        """Computes `self.summary` [3, B] for `merge_shards`, and yields after each tile for `in_rounds`."""
        features, workspace = self.scaled_features, self.workspace
        self._kept: dict[int, Kept] = {}
        self._maxima: dict[int, Tensor] = {}  # by a tile's start: the `running_max` [B] that it was given
        self.claim = object()
        if self.for_weights:
            workspace.claim = self.claim
        self.rounded_features = features.to(workspace.job.product_dtype)
        running_max = hardest = features.new_full((len(features),), torch.finfo(features.dtype).min)
        sum_of_exps, total = features.new_zeros(2, len(features))
        weighted_center_sum, self._dtotal_dfeatures = features.new_zeros(2, *features.shape)
        tile_sum = torch.empty_like(features)
        # By each of `adjust.inputs`, the derivatives [2, B] of `sum_of_exps` and of `total`.
        self._slopes = {
            name: features.new_zeros(2, len(features)) for name in (self.adjust.inputs if self.adjust else ())
        }
        tiles = list(walk(self.classes, workspace))
        # Allocated ahead, since small tensors that outlive their tile would fragment a CPU's heap.
        preallocates = workspace.job.uses_autograd and not features.is_cuda
        maxima = [torch.empty_like(running_max) for _ in tiles if preallocates]
        kept_norms = [features.new_empty(len(kept), 1) for kept in workspace.kept if preallocates]

        for number, tile in enumerate(tiles):
            keep = self.for_weights and number < len(workspace.kept)
            centers, norms = self._unit_centers(tile, tile.read(self.weight, "weight", widen=not self.fused))
            terms = self._terms(tile, centers, running_max, workspace.kept[number] if keep else None)
            if preallocates:
                terms = terms._replace(running_max=maxima[number].copy_(terms.running_max))
                norms = kept_norms[number].copy_(norms) if keep and norms is not None else norms
            self._maxima[tile.start] = running_max
            if keep:
                self._kept[tile.start] = Kept(terms.dexp_dproduct, terms.running_max, norms)

            rescale = (running_max - terms.running_max).exp_()  # the earlier sums were relative to a lower maximum
            running_max, hardest = terms.running_max, torch.maximum(hardest, terms.hardest)
            sum_of_exps = terms.sum_of_exps.addcmul_(sum_of_exps, rescale)
            if self.for_features:
                product(terms.dexp_dproduct.T, centers, tile_sum)
                torch.addcmul(tile_sum, weighted_center_sum, rescale[:, None], out=weighted_center_sum)
            for name, slope in terms.dexp_dinputs.items():
                self._slopes[name][0].mul_(rescale).add_(slope)
            for name, slope in terms.dtotal_dinputs.items():
                self._slopes[name][1].add_(slope)
            if terms.total is not None:
                total += terms.total
                if terms.dtotal_dproduct is None:
                    self._dtotal_dfeatures += over_rows(partial(torch.sum, dtype=features.dtype), centers)
                else:
                    self._dtotal_dfeatures += product(terms.dtotal_dproduct.T.to(centers.dtype), centers, tile_sum)
            del terms  # or two tiles' tensors would be alive at once
            yield

        # The largest negative adds at least 1, so the clamp only touches a sample with no negative here.
        self.running_max, self.sum_of_exps = running_max, sum_of_exps.clamp_(min=1)
        self.mean_center = weighted_center_sum.div_(self.sum_of_exps[:, None])  # [B, D] weighted by the probabilities
        self.summary = torch.stack([running_max + self.sum_of_exps.log(), total, hardest])

    def feature_gradient(self, grad_output: Tensor) -> Tensor:  # the summary's gradient [3, B] -> [B, D]
        gradient = self.mean_center * grad_output[0, :, None]
        return gradient.addcmul_(self._dtotal_dfeatures, grad_output[1, :, None]) if self.smoothing else gradient

    def input_gradients(self, grad_output: Tensor) -> list[Tensor]:  # [B] each
        return [
            grad_output[0] * dexp / self.sum_of_exps + grad_output[1] * dtotal for dexp, dtotal in self._slopes.values()
        ]

    def recall(self, tile: Tile, weights: Tensor) -> tuple[Kept, Tensor | None]:
        """The tile's terms from the forward pass, computed again unless they were kept, and `dtotal_dproduct`."""
        is_own_tile = tile.workspace is self.workspace and self.walked(tile)
        if is_own_tile and tile.start in self._kept and self.workspace.claim is self.claim:  # or else overwritten
            return self._kept[tile.start], None
        centers, norms = self._unit_centers(tile, weights)
        # The forward pass's maximum gives the same bits again, so no result depends on how much was kept.
        terms = self._terms(tile, centers, self._maxima[tile.start] if is_own_tile else self.running_max, None)
        return Kept(terms.dexp_dproduct, terms.running_max, norms), terms.dtotal_dproduct

    def walked(self, tile: Tile) -> bool:
        """Whether the tile is cut from the classes that this sweep walked, and not from a wider set."""
        if not isinstance(self.classes, Tensor):
            return True
        return tile.sampled is not None and tile.sampled.data_ptr() == self.classes[tile.start :].data_ptr()

    def _unit_centers(self, tile: Tile, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        centers = tile.take("rows", weights.shape[1], self.rounded_features.dtype)
        if not self.normalize:
            return (weights if centers.dtype == weights.dtype else centers.copy_(weights)), None
        if self.fused:
            return centers, self.fused.unit_centers(weights, centers)
        norms = row_norms(weights)
        return torch.div(weights, norms, out=centers), norms

    def _terms(self, tile: Tile, centers: Tensor, running_max: Tensor, keep_in: Tensor | None) -> TileTerms:
        """The tile's terms, with `dexp_dproduct` in the centres' dtype, and in `keep_in` if that is given."""
        job, batch_size, out = tile.workspace.job, len(running_max), keep_in
        products, in_place = tile.take("products", batch_size, running_max.dtype), not self.fused
        if keep_in is None and (centers.dtype != products.dtype or not in_place):
            out = tile.take("rounded", batch_size, centers.dtype)
        elif keep_in is not None and centers.dtype == products.dtype and in_place and not job.uses_autograd:
            products, out = keep_in, None  # worked on in place, so it needs no copy
        if self.fused and out is not None and not out.is_cuda:  # a CPU reduces fast only along contiguous memory
            products, out = (matrix.view(batch_size, -1).T.detach() for matrix in (products, out))
        product(centers, self.rounded_features.T, products)  # [T * K, B]
        target_row, is_here = tile.find(self.target_index)
        terms = self.fused.tile_terms if self.fused else tile_terms
        return terms(products, target_row, is_here, running_max, out, job.sub_centers, self.adjust, self.smoothing)
