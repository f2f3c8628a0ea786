"""A branch's weight gradient, which is not formed until the optimiser asks for it.

1. In forward, small leaves stand in for the weights in the graph: one for the targets, one for the negatives.
2. Backward reaches those leaves, whose hooks put their gradients into the branch's `PendingGradient`.
3. The optimiser's step asks for `by_tile`, which turns those into one tile's gradient at a time.

With no such optimiser attached, `SweepFunction.backward` takes step 3 at once, into a full `.grad`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from .fused import GradientTerms
from .sweep import Sweep
from .tile_math import product, through_normalization
from .tiles import Tile, Workspace, find_sorted, walk

_Source = TypeVar("_Source")


def stand_in(leaf: Tensor, source: _Source, into: list[tuple[_Source, Tensor]]) -> Tensor:
    """Lets `leaf` stand in for the weights in autograd's graph. Each backward pass adds its gradient to the list."""

    def hand_over(leaf: Tensor) -> None:
        assert leaf.grad is not None
        into.append((source, leaf.grad))
        leaf.grad = None

    leaf.requires_grad_().register_post_accumulate_grad_hook(hand_over)
    return leaf


@dataclass
class PendingGradient:
    sweeps: list[tuple[Sweep, Tensor]] = field(default_factory=list)  # each with its summary's gradient
    targets: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # classes [B], gradient [B, K, D]

    def is_empty(self) -> bool:
        return not self.sweeps and not self.targets

    def clear(self) -> None:
        self.sweeps.clear()
        self.targets.clear()

    def scale(self, factor: Tensor) -> None:
        self.sweeps[:] = [(sweep, gradient * factor) for sweep, gradient in self.sweeps]
        self.targets[:] = [(classes, gradient * factor) for classes, gradient in self.targets]

    def classes(self, num_classes: int) -> int | Tensor:
        """Those that the gradient touches."""
        samples = [sweep.classes for sweep, _ in self.sweeps if isinstance(sweep.classes, Tensor)]
        if not samples or len(samples) < len(self.sweeps):
            return num_classes
        return samples[0] if len(samples) == 1 else torch.cat(samples).unique()  # `unique` waits

    def by_tile(
        self, weight: Tensor, classes: int | Tensor, workspace: Workspace
    ) -> Iterator[tuple[Tile, Tensor, Tensor]]:
        """Each tile with its weights and their gradient [T * K, D], which the next one overwrites."""
        parts = [WeightGradient(sweep, grad_output) for sweep, grad_output in self.sweeps]
        for tile in walk(classes, workspace):
            weights = tile.read(weight, "weight")
            if len(parts) == 1:
                gradient = parts[0](tile, weights)
            else:
                gradient = tile.take("sum", weights.shape[1], weights.dtype).zero_()
                for part in parts:
                    gradient += part(tile, weights)
            for target_index, target_gradient in self.targets:
                position, is_here = tile.find(target_index)
                by_class = gradient.view(-1, *target_gradient.shape[1:])
                by_class.index_add_(0, position, target_gradient * is_here[:, None, None])
            yield tile, weights, gradient


class TargetGradients:
    """For the fused update: the target centres' gradients as a table, in which each centre looks up its row."""

    def __init__(self, target_index: Tensor, gradient: Tensor) -> None:  # [B], [B, K, D]
        self._target_index, self._no_target = target_index, len(target_index)
        self._first_of_class = (target_index[:, None] == target_index).byte().argmax(1)  # its row takes the class's sum
        table = gradient.new_zeros(len(gradient) + 1, *gradient.shape[1:])
        self.table = table.index_add_(0, self._first_of_class, gradient).flatten(0, 1).detach()

    def slots(self, tile: Tile) -> Tensor:  # [T * K]
        position, is_here = tile.find(self._target_index)
        classes, k = tile.stop - tile.start, tile.workspace.job.sub_centers
        slots = position.new_full((classes + 1,), self._no_target)  # the last takes the classes of other tiles
        slots = slots.scatter_(0, position.masked_fill(~is_here, classes), self._first_of_class)[:-1]
        return (slots if k == 1 else (k * slots[:, None] + torch.arange(k, device=slots.device)).flatten()).detach()


class SweepFunction(torch.autograd.Function):
    """Joins a finished sweep to autograd. One for each branch, so that they can run on separate autograd threads."""

    @staticmethod
    def forward(ctx: Any, scaled_features: Tensor, sink: Tensor, sweep: Sweep, deferred: bool, *_: Tensor) -> Tensor:
        """`sink` takes the weights' gradient: it is the weights, or if `deferred` a `stand_in` leaf.

        The further arguments are the `inputs` of the sweep's `adjust`.
        """
        ctx.sweep, ctx.deferred = sweep, deferred
        ctx.save_for_backward(sink)
        return sweep.summary.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        sweep, (sink,) = ctx.sweep, ctx.saved_tensors
        grad_features = sweep.feature_gradient(grad_output) if ctx.needs_input_grad[0] else None
        grad_sink = grad_output if ctx.deferred else None
        if ctx.needs_input_grad[1] and not ctx.deferred:
            grad_sink = torch.zeros_like(sink)
            tiles = PendingGradient([(sweep, grad_output)]).by_tile(sweep.weight, sweep.classes, sweep.workspace)
            for tile, _, gradient in tiles:
                if tile.sampled is None:
                    grad_sink[tile.rows] = gradient
                else:
                    tile.write(grad_sink, gradient)
        return grad_features, grad_sink, None, None, *sweep.input_gradients(grad_output)


class WeightGradient:
    """A sweep's backward pass to the centres. Each tile's result lies in the workspace, until the next tile's."""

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
            classes = tile.sampled
            if classes is None:
                classes = torch.arange(tile.start, tile.stop, device=sampled.device)
            _, was_sampled = find_sorted(sampled, classes)
            gradient.view(len(classes), -1).masked_fill_(~was_sampled[:, None], 0)
        return gradient
