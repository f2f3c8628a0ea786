"""What `Trainer.add` was given. The step, the guards and the checkpoint treat every entry alike."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from heads import Nodes, ShardedHead
from heads.links import move
from models import MovingAverage, Replicas
from models.flat import FlatGradient
from models.replicas import BATCH_NORMS
from utils.errors import UserError, explained
from utils.graphs.cache import CudaGraphs
from utils.graphs.head import GraphedEngine
from utils.graphs.replicas import capture_replicas

from .optimizers import ManagedOptimizer, Verdict

MakeOptimizer = Callable[[Any], torch.optim.Optimizer]  # from a module
BUILT_IN = ("backbone", "head", "loss_scale")  # `build` may replace these


class Component:
    """An ordinary module on the first GPU. Under torchrun, every node computes the same gradient for it."""

    def __init__(self, name: str, module: Any, make_optimizer: MakeOptimizer, nodes: Nodes, graphs: CudaGraphs) -> None:
        self.name, self.module, self.nodes, self.graphs = name, module, nodes, graphs
        self._make_optimizer = make_optimizer
        self.optimizers: list[ManagedOptimizer] = []

    def copies(self) -> list[nn.Module]:
        """Each has an optimiser of its own."""
        return [self.module]

    def prepare(self) -> None:
        """Runs when `build` is over, so that it sees all that `build` changed after `add`."""
        for copy in self.copies():
            if any(isinstance(layer, nn.SyncBatchNorm) for layer in copy.modules()):
                raise UserError(
                    f'"{self.name}" has SyncBatchNorm, which needs a process for each GPU and would not synchronise '
                    "here: use BatchNorm, with --freeze_bn if each GPU's share of the batch is small"
                )
        self._make_copies_equal()
        trained = [copy for copy in self.copies() if list(copy.parameters())]
        self.optimizers = [
            ManagedOptimizer(self.name, copy, self._make_optimizer(copy), self.graphs) for copy in trained
        ]

    def buffers(self) -> list[Tensor]:
        """What a forward pass may change. Looked up each time, because a module may replace a buffer."""
        moving = (layer for layer in self.module.modules() if layer.training or not isinstance(layer, BATCH_NORMS))
        return [buffer for layer in moving for buffer in layer.buffers(recurse=False)]

    def zero_grad(self) -> None:
        self.module.zero_grad()

    def backward(self) -> None:
        """Whatever `loss.backward()` has left to do."""

    def sum_gradients(self, dtype: torch.dtype) -> Tensor | None:
        """Returns the gradient's norm. Node 0's gradient serves all nodes, since GPUs differ in rounding."""
        parameters = [parameter for parameter in self.module.parameters() if parameter.grad is not None]
        for parameter in parameters:
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        gradients = [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters]
        if self.nodes.count > 1 and self.name != "loss_scale":
            self.nodes.broadcast([*gradients, *self.buffers()])
        return nn.utils.get_total_norm(gradients) if gradients else None

    def step(self, verdict: Verdict) -> None:
        for optimizer in self.optimizers:
            verdict.on(optimizer.device)  # all copies between GPUs come first, or the GPUs would take turns
        for position, optimizer in enumerate(self.optimizers):
            optimizer.step(verdict, self.name == "backbone", self._flat_gradient(position))

    def state_dict(self) -> Mapping[str, Any]:
        return self.module.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.module.load_state_dict(state)

    def _flat_gradient(self, position: int) -> FlatGradient | None:
        return None

    def _make_copies_equal(self) -> None:
        if not isinstance(self.module, MovingAverage):
            self.nodes.broadcast([tensor.detach() for tensor in (*self.module.parameters(), *self.module.buffers())])


class ReplicasComponent(Component):
    """A network with a replica on every GPU."""

    module: Replicas

    def prepare(self) -> None:
        super().prepare()
        if self.graphs.enabled:
            self.module.graphs = partial(capture_replicas, self.graphs, self.module)

    def copies(self) -> list[nn.Module]:
        return list(self.module.backbones)

    def buffers(self) -> list[Tensor]:
        return [flat for buffers in self.module.buffers for flat in buffers.all()]

    def backward(self) -> None:
        if self.nodes.count > 1:  # a term on the weights themselves was computed on every node, and must count once
            for parameter in self.module.parameters():
                if parameter.grad is not None:
                    parameter.grad /= self.nodes.count
        self.module.backward()

    def sum_gradients(self, dtype: torch.dtype) -> Tensor | None:
        return torch.linalg.vector_norm(self.module.sum_gradients(dtype))

    def state_dict(self) -> Mapping[str, Any]:
        with self.module.averaged():
            return self.module.state_dict()

    def _flat_gradient(self, position: int) -> FlatGradient | None:
        return self.module.gradients[position]

    def _make_copies_equal(self) -> None:
        first = self.module.backbones[0]
        self.module.prepare()
        if self.nodes.count > 1:
            self.nodes.broadcast([tensor.detach() for tensor in (*first.parameters(), *first.buffers())])
            self.module.load_state_dict(self.module.state_dict())


class HeadComponent(Component):
    """A ShardedHead. Its state dict is only its margin's: utils/checkpoint/head_state.py takes the rest."""

    module: ShardedHead

    def prepare(self) -> None:
        for branch in self.module.am_branches:
            branch.state_by_class()  # refuses now what no checkpoint could hold
            if self.graphs.enabled:
                branch.engine = GraphedEngine(branch.engine, self.graphs)
        super().prepare()

    def sum_gradients(self, dtype: torch.dtype) -> Tensor | None:
        """The centres need no sum. Any NaN among their gradients also reaches the loss or the features' gradient."""
        branches = self.module.am_branches
        centers = {branch.weight for branch in branches}
        others = [parameter for parameter in self.module.parameters() if parameter not in centers]
        if not others:
            return None
        first = branches[0].device
        norms = [move(torch.linalg.vector_norm(p.grad), first) for p in others if p.grad is not None]
        return self.nodes.sum(sum(norms, torch.zeros((), device=first)))  # so that all nodes skip together

    def state_dict(self) -> Mapping[str, Any]:
        return self.module.margin.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.module.margin.load_state_dict(state)

    def _make_copies_equal(self) -> None:
        if self.module.nodes.count != self.nodes.count:
            self.module.shard_over(self.nodes)


class Components:
    """In the order in which they were added."""

    def __init__(self, devices: list[torch.device], nodes: Nodes, graphs: CudaGraphs) -> None:
        self.devices, self._nodes, self.graphs = devices, nodes, graphs
        self.by_name: dict[str, Component] = {}
        self.owners: dict[nn.Parameter, str] = {}
        self.closed = False

    def __iter__(self) -> Iterator[Component]:
        return iter(self.by_name.values())

    def add(self, name: str, module: Any, make_optimizer: MakeOptimizer) -> None:
        self._require_addable(name, module)
        if isinstance(module, Replicas | ShardedHead):
            kind = ReplicasComponent if isinstance(module, Replicas) else HeadComponent
            self.by_name[name] = kind(name, module, make_optimizer, self._nodes, self.graphs)
        else:
            self.by_name[name] = Component(name, module.to(self.devices[0]), make_optimizer, self._nodes, self.graphs)

    def prepare(self) -> None:
        for component in self:
            with explained(f'"{component.name}"'):
                component.prepare()
            for parameter in component.module.parameters():
                if (owner := self.owners.setdefault(parameter, component.name)) != component.name:
                    raise UserError(f'"{owner}" and "{component.name}" share a parameter: add it only once')

    def drop_graphs(self) -> None:
        """And the last step's tensors, which would keep the graphs' memory alive."""
        for component in self:
            component.zero_grad()
        self.graphs.drop()

    def replicas(self) -> list[Replicas]:
        """The backbone's come first."""
        return [component.module for component in self if isinstance(component, ReplicasComponent)]

    def heads(self) -> list[ShardedHead]:
        return [component.module for component in self if isinstance(component, HeadComponent)]

    def set_lr_factor(self, factor: float) -> None:
        for component in self:
            for optimizer in component.optimizers:
                optimizer.set_lr_factor(factor)

    def rates(self) -> dict[str, float]:
        """The rate of each optimiser's first group, by TensorBoard's tag."""
        return {
            "train/lr" if each.name == "backbone" else f"train/{each.name}_lr": each.optimizers[0].lr
            for each in self
            if each.optimizers
        }

    def _require_addable(self, name: str, module: Any) -> None:
        call = f'self.add("{name}", ...)'
        if self.closed:
            raise UserError(f"{call} comes too late for a checkpoint to be restored into it: call it in build()")
        if not isinstance(module, nn.Module | Replicas):
            raise UserError(f"{call} takes a module: wrap parameters in nn.ParameterList, and modules in nn.ModuleList")
        if name in self.by_name and name not in BUILT_IN and self.by_name[name].module is not module:
            raise UserError(f"{call}: that name is taken by another module, so choose another")
        if name == "ema" and not isinstance(module, MovingAverage):
            raise UserError(f"{call}: that name belongs to --ema, so choose another")
        inside = list(module.modules())[1:] if isinstance(module, nn.Module) else []
        if any(isinstance(layer, ShardedHead) for layer in inside):
            raise UserError(f"{call} would move a ShardedHead inside it to one GPU: add each head by itself")
