"""A branch's work in a training step as CUDA graphs: its target logits and their gradient, its sweep, its update."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .gradients import PendingGradient, collect
from .sweep import Sweep
from .tiles import in_rounds

if TYPE_CHECKING:
    from ..branch import Branch


class GraphedBranch:
    """Each method returns None or False where the branch must work eagerly, as for a second batch in one step.

    `graphs` is the trainer's `CudaGraphs`, which captures a function, checks it, and keeps it for the next step.
    """

    def __init__(self, branch: "Branch", graphs: Any) -> None:
        self._branch, self._graphs = branch, graphs
        self.release()

    def release(self) -> None:
        """The step is over, so the next may overwrite the graphs' outputs."""
        self._targets: Any = None  # the graph that holds this step's features and labels
        self._sweep: Sweep | None = None
        self._batch: Tensor | None = None

    def target_logits(self, scaled_features: Tensor, target_index: Tensor) -> Tensor | None:
        branch, inputs = self._branch, list[Tensor]()
        if self._targets is not None:
            return None

        def forward(*batch: Tensor) -> tuple[Tensor]:
            inputs[:] = batch
            with torch.no_grad():
                return (branch.logits_of_targets(batch[0], *branch.target_centers(batch[1])),)

        def backward(grad_output: Tensor) -> tuple[Tensor, ...]:  # it computes forward again, which costs little
            with torch.no_grad():
                centers, is_here = branch.target_centers(inputs[1])
            leaves = inputs[0].detach().requires_grad_(), centers.requires_grad_()
            return torch.autograd.grad(branch.logits_of_targets(*leaves, is_here), leaves, grad_output)

        stages = [(forward, [scaled_features, target_index]), (backward, None)]
        signature = branch.weight.data_ptr()
        if not (graphs := self._graphs.capture(self, "the head's target logits", branch.device, stages, signature)):
            return None
        self._targets, self._batch = graphs[0], target_index
        centers = scaled_features.new_empty(len(target_index), branch.sub_centers, scaled_features.shape[1])
        sink = collect(centers, target_index, branch.pending.targets, branch.weight)
        return _Replay.apply(scaled_features, sink, target_index, *graphs)

    def sweep(self, eager: Sweep) -> Sweep | None:
        """The same sweep, already run."""
        if eager.target_index is not self._batch:
            return None
        features, target_index = self._targets.inputs
        sampled = [eager.classes] if isinstance(eager.classes, Tensor) else []

        def forward(*inputs: Tensor) -> tuple[Tensor | None, Sweep]:
            classes = inputs[0] if sampled else eager.classes
            adjust = eager.adjust and eager.adjust.reading(inputs[len(sampled) :])
            sweep = replace(eager, scaled_features=features, target_index=target_index, classes=classes, adjust=adjust)
            in_rounds([sweep.forward()])
            return sweep.summary, sweep

        inputs = sampled + (eager.adjust.tensors() if eager.adjust else [])
        signature = self._targets, eager.workspace, eager.for_features, eager.adjust and eager.adjust.settings()
        if graphs := self._graphs.capture(self, "the head's tiles", features.device, [(forward, inputs)], signature):
            self._sweep = graphs[0](*inputs)[1]
        return self._sweep

    def update(
        self,
        apply: Callable[[PendingGradient, Tensor, Any], Iterator[None]],
        flags: Tensor,
        lr: float,
        settings: object,
    ) -> bool:
        """`apply(gradient, flags, lr)` walks over the tiles. `settings` is all else that it reads."""
        branch, sweep, pending = self._branch, self._sweep, self._branch.pending
        if sweep is None or branch.weight.grad is not None or not sweep.holds(sweep.workspace):
            return False
        if len(pending.sweeps) != 1 or len(pending.targets) != 1 or pending.sweeps[0][0] is not sweep:
            return False
        if pending.targets[0][0] is not self._batch:
            return False

        def update(grad_output: Tensor, target_gradient: Tensor, flags: Tensor, lr: Tensor) -> tuple[Tensor]:
            gradient = PendingGradient([(sweep, grad_output)], [(sweep.target_index, target_gradient)])
            in_rounds([apply(gradient, flags, lr)])
            return (sweep.workspace.take("rows", 1, branch.weight.shape[1], grad_output.dtype).clone(),)

        # There is no room to copy the centres. So the check takes a skipped step, and compares a row of the gradient.
        gradients = pending.sweeps[0][1], pending.targets[0][1]
        stages = [(update, lambda: [*gradients, torch.ones_like(flags), lr])]
        if graphs := self._graphs.capture(self, "the head's update", branch.device, stages, (id(sweep), settings)):
            graphs[0](*gradients, flags, lr)
        return bool(graphs)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, sink: Tensor, target_index: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.backward_graph = backward
        return forward(features, target_index)[0].detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return (*ctx.backward_graph(grad_output), None, None, None)
