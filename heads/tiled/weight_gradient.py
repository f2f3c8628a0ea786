"""The backward pass of a sweep to the centres, one tile at a time."""

import torch
from torch import Tensor

from .fused import GradientTerms
from .sweep import Sweep
from .tile_math import product, through_normalization
from .tiles import Tile, find_sorted


class WeightGradient:
    """Each tile's result lies in the workspace, where the next tile's overwrites it."""

    def __init__(self, sweep: Sweep, grad_output: Tensor) -> None:  # the summary's gradient [3, B]
        # A loss scale would overflow fp16, and a small probability vanish in it. So the largest
        # coefficient becomes 1 before rounding, and its size is restored in float32.
        coefficients = grad_output[0] / sweep.sum_of_exps  # [B]
        self._sweep = sweep
        self._largest = coefficients.abs().amax().clamp_(min=torch.finfo(grad_output.dtype).tiny)
        self._weighted_features = sweep.scaled_features * coefficients.div_(self._largest)[:, None]
        self._rounded = torch.empty_like(sweep.rounded_features)
        self._smoothed_features = sweep.scaled_features * grad_output[1, :, None] if sweep.smoothing else None

    def terms(self, tile: Tile, weights: Tensor) -> GradientTerms:
        """The matrix products. The elementwise work remains."""
        dim, dtype = weights.shape[1], self._largest.dtype
        (dexp_dproduct, running_max, norms), dtotal_dproduct = self._sweep.recall(tile, weights)
        rescale = (running_max - self._sweep.running_max).exp_()
        torch.mul(self._weighted_features, rescale[:, None], out=self._rounded)
        unscaled = product(dexp_dproduct, self._rounded, tile.take("rows", dim, dtype))
        smoothing = None
        if self._smoothed_features is not None and dtotal_dproduct is None:
            smoothing = self._smoothed_features.sum(0)
        elif self._smoothed_features is not None and dtotal_dproduct is not None:
            smoothing = product(dtotal_dproduct, self._smoothed_features, tile.take("products", dim, dtype))
        return GradientTerms(unscaled, self._largest, norms, smoothing)

    def __call__(self, tile: Tile, weights: Tensor) -> Tensor:  # [T * K, D]
        gradient, factor, norms, smoothing = self.terms(tile, weights)
        gradient *= factor if norms is None else factor / norms
        scratch = tile.take("products", weights.shape[1], weights.dtype)
        if smoothing is not None:
            gradient += smoothing if norms is None else torch.div(smoothing, norms, out=scratch)
        if norms is not None:
            through_normalization(gradient, weights, norms, scratch)
        sampled = self._sweep.classes
        if isinstance(sampled, Tensor) and not self._sweep.walked(tile):  # the tile holds other batches' classes too
            classes = (
                torch.arange(tile.start, tile.stop, device=sampled.device) if tile.sampled is None else tile.sampled
            )
            _, was_sampled = find_sorted(sampled, classes)
            gradient.view(len(classes), -1).masked_fill_(~was_sampled[:, None], 0)
        return gradient
