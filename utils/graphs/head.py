"""A branch's work in a training step as CUDA graphs: its target logits and their gradient, its sweep, its update."""

import copy
import functools
import io
import pickle
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from heads.optimizers import TiledOptimizer
from heads.tiled.engine import Engine, LogitsOfTargets, Update
from heads.tiled.fused import Fused
from heads.tiled.gradients import PendingGradient, collect
from heads.tiled.sweep import Sweep
from heads.tiled.tiles import Workspace, in_rounds

from .cache import CudaGraphs
from .checked import Captured
from .graph import Backward, CannotCapture, Outputs, Work, fill_with_waves, fingerprint

_NOT_COPIED = (
    Workspace, Fused, type, property, weakref.ref, functools._lru_cache_wrapper,
    types.FunctionType, types.BuiltinFunctionType, types.CodeType,
)  # fmt: skip


class GraphedEngine(Engine):
    """Each graph serves the first batch of a step, and holds its results until the step ends. A second runs eagerly."""

    def __init__(self, eager: Engine, graphs: CudaGraphs) -> None:
        vars(self).update(vars(eager))
        self._graphs = graphs
        self._release()

    def drop_pending(self) -> None:
        super().drop_pending()
        self._release()

    def _release(self) -> None:
        self._targets_are_taken = False
        self._replayed: tuple[Sweep, Captured] | None = None  # this step's sweep, and the graph that ran it

    def _with_pending(self, pending: PendingGradient, function: Callable[..., Any], *arguments: Any) -> Any:
        """A graph runs the eager engine's own methods, but on a gradient at fixed addresses."""
        this_steps, self.pending = self.pending, pending
        try:
            return function(*arguments)
        finally:
            self.pending = this_steps

    def target_logits(
        self, logits_of: LogitsOfTargets, weight: Tensor, scaled_features: Tensor, target_index: Tensor
    ) -> Tensor:
        if self._targets_are_taken or not self.defers(weight):
            return super().target_logits(logits_of, weight, scaled_features, target_index)
        stand_in, inputs = weight.detach().requires_grad_(), [scaled_features, target_index]
        shape = len(target_index), self.sub_centers, weight.shape[1]

        def forward(features: Tensor, index: Tensor) -> tuple[Outputs, Backward]:
            leaf, pending = features.detach().requires_grad_(), PendingGradient()
            with torch.enable_grad():
                logits = self._with_pending(pending, Engine.target_logits, self, logits_of, stand_in, leaf, index)

            def backward(gradient: Tensor) -> Outputs:
                pending.clear()
                leaf.grad = torch.zeros_like(leaf)
                logits.backward(gradient, retain_graph=True)  # so that it can be replayed twice in a step
                if stand_in.grad is not None:
                    raise CannotCapture("uses the centres in a way whose gradient a replay would not deliver")
                return leaf.grad, sum((each for _, each in pending.targets), leaf.new_zeros(shape))

            return (logits.detach(),), backward

        def works() -> list[Work]:
            copies = _copies(inputs)
            return [Work(forward, copies, [self, logits_of], apart=[self.pending], spared=[weight, *copies], trains=())]

        signature = logits_of, fingerprint(weight), [(each.shape, each.dtype) for each in inputs]
        captured = self._graphs.capture(self, "the head's logits_of_targets", signature, works)
        if not captured:
            return super().target_logits(logits_of, weight, scaled_features, target_index)
        self._targets_are_taken = True
        sink = collect(scaled_features.new_empty(shape), target_index, self.pending.targets, weight)
        return _Replay.apply(scaled_features, sink, target_index, captured[0])

    def sweep(self, weight: Tensor, *arguments: Any, **keywords: Any) -> Sweep:
        sweep = super().sweep(weight, *arguments, **keywords)
        if self.defers(weight):
            sweep.replay = self._replay_sweep
        return sweep

    def _replay_sweep(self, sweep: Sweep) -> bool:
        """Every tensor that the sweep holds is an input of the graph, and every other value is in its signature."""
        if self._replayed is not None:
            return False
        given = {
            name: value for name, value in vars(sweep).items() if name not in ("replay", "differentiable_features")
        }
        weight = given.pop("weight")
        description = _Description(given)

        def works() -> list[Work]:
            inputs = _copies(description.tensors)
            stand_ins = {id(each): each for each in description.shared}
            stand_ins |= dict(zip(map(id, description.tensors), inputs, strict=True))
            fields = copy.deepcopy(given, stand_ins)

            def forward(*_: Tensor) -> tuple[Outputs, None]:
                fresh = Sweep.__new__(Sweep)
                vars(fresh).update(fields, weight=weight)
                in_rounds([fresh.forward()])
                return (fresh.summary, fresh.mean_center, fresh), None

            settings = [value for value in fields.values() if not isinstance(value, Tensor)]
            return [Work(forward, inputs, [Sweep, *settings], apart=[fields["workspace"]], spared=[weight, *inputs])]

        signature = fingerprint(weight), description.pickled, description.shared, len(sweep.workspace.kept)
        captured = self._graphs.capture(self, "the head's sweep", signature, works)
        if not captured:
            return False
        summary, _, results = captured[0](*description.tensors)
        vars(sweep).update(vars(results), summary=summary.clone())  # the caller may keep it
        sweep.workspace.claim = sweep.claim
        self._replayed = sweep, captured[0]
        return True

    def update(self, weight: Tensor, apply: Update, flags: Tensor, lr: Tensor | float) -> Iterator[None]:
        captured = self._captured_update(weight, apply, flags, lr)
        if captured:
            captured[0](self.pending.sweeps[0][1], *self.pending.targets[0], flags, lr)
        else:
            yield from super().update(weight, apply, flags, lr)

    def _captured_update(self, weight: Tensor, apply: Update, flags: Tensor, lr: Tensor | float) -> list[Captured]:
        pending = self.pending
        if self._replayed is None or weight.grad is not None or len(pending.sweeps) != 1 or len(pending.targets) != 1:
            return []
        (sweep, sweep_graph), (target_index, target_gradient) = self._replayed, pending.targets[0]
        if pending.sweeps[0][0] is not sweep or not sweep.holds(sweep.workspace) or sweep_graph.is_destroyed:
            return []
        closure = [cell.cell_contents for cell in apply.__closure__ or ()]

        def works() -> list[Work]:
            # There is no room to copy the centres. So the check takes a skipped step, and compares a tile's gradient.
            summary_gradient, made_up = (fill_with_waves(x) for x in _copies([pending.sweeps[0][1], target_gradient]))
            inputs = [summary_gradient, target_index.clone(), made_up, torch.ones_like(flags), flags.new_zeros(())]
            workspace, results = sweep.workspace, copy.copy(sweep)
            results.differentiable_features = None
            rows = min(workspace.tile_classes, workspace.job.classes) * self.sub_centers
            tile_gradient = workspace.take("rows", rows, weight.shape[1], made_up.dtype)

            def forward(summary: Tensor, index: Tensor, targets: Tensor, *rest: Tensor) -> tuple[Outputs, None]:
                static = PendingGradient([(results, summary)], [(index, targets)])
                self._with_pending(static, in_rounds, [Engine.update(self, weight, apply, *rest)])
                return (tile_gradient,), None

            assert isinstance(self.optimizer, TiledOptimizer)
            head = self.optimizer.head  # which leads to the other branches
            work = Work(
                forward,
                inputs,
                reads=[self, *closure, *sweep_graph.work.reads],
                apart=[pending, workspace, self._graphs, self._replayed, head],
                spared=[each for each in tree_leaves(closure) if isinstance(each, Tensor)],
                before_check=tile_gradient.zero_,
                is_update=True,
            )
            return [work]

        signature = sweep_graph.findings, fingerprint(closure), target_gradient.shape
        return self._graphs.capture(self, "the head's update", signature, works)


class _Description(pickle.Pickler):
    """Of a value that is made anew in each step: its GPU tensors, the code that it refers to, and all else as bytes."""

    def __init__(self, value: object) -> None:
        file = io.BytesIO()
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self.shared: list[object] = []
        self._places: dict[int, int] = {}
        self.dump(value)
        self.pickled = file.getvalue()

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, _NOT_COPIED):
            self.shared.append(value)
            return len(self.shared)
        if not isinstance(value, Tensor):
            return None
        if value.is_cpu:
            return str(value.dtype), value.tolist()
        if id(value) not in self._places:
            self._places[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._places[id(value)], str(value.dtype), tuple(value.shape)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, sink: Tensor, target_index: Tensor, captured: Captured) -> Tensor:
        ctx.captured = captured
        return captured(features, target_index)[0].clone()  # the caller may keep it

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return (*ctx.captured.backward(grad_output), None, None)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]
