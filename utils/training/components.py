"""What `Trainer.add` was given. The step, the guards and the checkpoint ask each component, and treat all alike."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from heads import LossScale, Nodes, ShardedHead
from heads.links import move
from heads.snapshot import Snapshot
from models import MovingAverage, Replicas
from models.flat import FlatBuffers
from models.replay import Rewind, keeping_modes
from models.replicas import BATCH_NORMS
from utils.checkpoint.head_state import HeadState
from utils.checkpoint.storage import Checkpoint
from utils.errors import UserError, explained
from utils.messages import note

from .optimizers import ManagedOptimizer, Verdict

MakeOptimizer = Callable[[Any], torch.optim.Optimizer]  # from a module
BUILT_IN = ("backbone", "head", "loss_scale")  # `build` may replace these


class Component:
    """An ordinary module on the first GPU. Under torchrun, every node computes the same gradient for it."""

    module: Any  # each kind below names its own type
    is_replicated = False

    def __init__(self, name: str, module: object, make_optimizer: MakeOptimizer, nodes: Nodes) -> None:
        self.name, self.module, self.nodes = name, module, nodes
        self.is_backbone = name == "backbone"  # whose gradient is clipped, and whose rate is plain train/lr
        self._make_optimizer = make_optimizer
        self.optimizers: list[ManagedOptimizer] = []

    def copies(self) -> list[nn.Module]:
        """Each has an optimiser of its own."""
        return [self.module]

    def place(self, device: torch.device) -> None:
        self.module.to(device)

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
        self.optimizers = [ManagedOptimizer(self.name, copy, self._make_optimizer(copy)) for copy in trained]

    def _make_copies_equal(self) -> None:
        self.nodes.broadcast([tensor.detach() for tensor in (*self.module.parameters(), *self.module.buffers())])

    # A step, in its order

    def buffers(self) -> list[Tensor]:
        """What a forward pass may change. Looked up each time, because a module may replace a buffer."""
        moving = (layer for layer in self.module.modules() if layer.training or not isinstance(layer, BATCH_NORMS))
        return [buffer for layer in moving for buffer in layer.buffers(recurse=False)]

    def zero_grad(self) -> None:
        self.module.zero_grad()

    def backward(self) -> None:
        """Whatever `loss.backward()` has left to do."""
        for optimizer in self.optimizers:
            optimizer.allocate_state()  # of what has just been unfrozen, while a lack of memory can still be mended

    def sum_gradients(self, dtype: torch.dtype) -> Tensor | None:
        """Returns the gradient's norm. Node 0's gradient serves all nodes, since GPUs differ in rounding."""
        parameters = [parameter for parameter in self.module.parameters() if parameter.grad is not None]
        for parameter in parameters:
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        gradients = [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters]
        if self.nodes.count > 1:
            self.nodes.broadcast([*gradients, *self.buffers()])
        return nn.utils.get_total_norm(gradients) if gradients else None

    def step(self, verdict: Verdict) -> None:
        for optimizer in self.optimizers:
            verdict.on(optimizer.device)  # all copies between GPUs come first, or the GPUs would take turns
        for optimizer in self.optimizers:
            optimizer.step(verdict, self.is_backbone)

    def after_step(self, verdict: Verdict) -> None:
        """Runs when every component has taken its step, or has been rolled back."""

    # A checkpoint

    def kind(self) -> str:
        """Saved state carries over only to the same kind of optimiser, loss or loss scale."""
        return f"the optimiser {type(self.optimizers[0].optimizer).__name__}" if self.optimizers else "none"

    def save(self) -> dict[str, Any]:
        """What all processes have in common. All of them must call it."""
        state = {"module": self._state_dict(), "kind": self.kind()}
        if self.optimizers:
            state["optimizer"] = self.optimizers[0].state_dict()
        return state

    def pieces(self) -> Iterable[tuple[str, object]]:
        """The names and contents of files that only this process can write."""
        return ()

    def own_buffers(self) -> list[FlatBuffers]:
        """For each replica, the buffers in which it differs from the others."""
        return []

    def load(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        """`saved` is what `save` returned."""
        self._load_into(self.module, checkpoint, saved)
        if saved["kind"] != self.kind():
            self._note_another_kind(saved)
            return
        for optimizer in self.optimizers:
            optimizer.load_state_dict(saved["optimizer"])

    def start_afresh(self) -> None:
        """In place of `load`, if the checkpoint lacks it."""
        note(f'the checkpoint has no "{self.name}", so that starts afresh')

    def _state_dict(self) -> Mapping[str, Any]:
        return self.module.state_dict()

    def _load_into(self, module: nn.Module | Replicas, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        try:
            module.load_state_dict(saved["module"])
        except RuntimeError as error:
            cause = str(error).splitlines()[:2][-1].strip()
            way_out = "Restore --image_size or the code" if self.is_backbone else "Restore the code"
            raise UserError(f"{checkpoint.folder} doesn't fit the {self.name}: {cause} {way_out}") from None

    def _note_another_kind(self, saved: dict[str, Any]) -> None:
        note(f'"{self.name}" was saved with {saved["kind"]}, and now has {self.kind()}, which starts afresh')


class ReplicasComponent(Component):
    """A network with a replica on every GPU."""

    module: Replicas
    is_replicated = True

    def copies(self) -> list[nn.Module]:
        return list(self.module.backbones)

    def place(self, device: torch.device) -> None:
        """Each replica stays on its GPU."""

    def _make_copies_equal(self) -> None:
        first = self.module.backbones[0]
        self.module.prepare()
        if self.nodes.count > 1:
            self.nodes.broadcast([tensor.detach() for tensor in (*first.parameters(), *first.buffers())])
            self.module.load_state_dict(self.module.state_dict())

    def buffers(self) -> list[Tensor]:
        return [flat for buffers in self.module.buffers for flat in buffers.all()]

    def backward(self) -> None:
        self.module.backward()
        super().backward()

    def sum_gradients(self, dtype: torch.dtype) -> Tensor | None:
        return torch.linalg.vector_norm(self.module.sum_gradients(dtype))

    def own_buffers(self) -> list[FlatBuffers]:
        return self.module.buffers

    def _state_dict(self) -> Mapping[str, Any]:
        with self.module.averaged():
            return self.module.state_dict()


class HeadComponent(Component):
    """A ShardedHead."""

    module: ShardedHead

    def place(self, device: torch.device) -> None:
        """Each branch stays on its GPU."""

    def prepare(self) -> None:
        self.module.take_class_margins()
        for branch in self.module.am_branches:
            branch.state_by_class()  # refuses now what no checkpoint could hold
        super().prepare()

    def _make_copies_equal(self) -> None:
        if self.module.nodes.count != self.nodes.count:
            self.module.shard_over(self.nodes)

    def sum_gradients(self, dtype: torch.dtype) -> Tensor | None:
        """Nothing needs a sum. A NaN in a pending gradient also reaches the loss or the features' gradient."""
        branches = self.module.am_branches
        centers = {branch.weight for branch in branches if branch.weight.grad is None}
        others = [parameter for parameter in self.module.parameters() if parameter not in centers]
        if not others:
            return None
        first = branches[0].device
        norms = [move(torch.linalg.vector_norm(p.grad), first) for p in others if p.grad is not None]
        return self.nodes.sum(sum(norms, torch.zeros((), device=first)))  # so that all nodes skip together

    def kind(self) -> str:
        return f"the loss {type(self.module.margin).__name__}"

    def save(self) -> dict[str, Any]:
        return {"module": self.module.margin.state_dict(), "kind": self.kind(), **self._state().small_state()}

    def pieces(self) -> Iterable[tuple[str, object]]:
        return self._state().pieces()

    def load(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        margin = self.module.margin
        same_loss = saved["kind"] == self.kind()
        if same_loss:
            self._load_into(margin, checkpoint, saved)
        elif margin.state_dict():
            self._note_another_kind(saved)
        self._state().load(checkpoint, saved, same_loss)

    def _state(self) -> HeadState:
        return HeadState(self.name, self.module, self.optimizers[0].optimizer)


class LossScaleComponent(Component):
    module: LossScale

    def buffers(self) -> list[Tensor]:
        """None is rolled back, because the scale must fall when a step is skipped."""
        return []

    def after_step(self, verdict: Verdict) -> None:
        self.module.update(verdict.found_inf)

    def kind(self) -> str:
        return "fp16" if self.module.enabled else "no loss scaling"

    def load(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        if saved["kind"] != self.kind():
            self._note_another_kind(saved)
        elif self.module.enabled:
            self._load_into(self.module, checkpoint, saved)


class AverageComponent(Component):
    """The moving average of --ema."""

    module: MovingAverage

    def after_step(self, verdict: Verdict) -> None:
        self.module.update(verdict.found_inf)

    def save(self) -> dict[str, Any]:
        return super().save() | {"steps": self.module.steps}

    def load(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        super().load(checkpoint, saved)
        self.module.steps = saved["steps"]

    def start_afresh(self) -> None:
        super().start_afresh()
        self.module.restart()


KINDS: dict[type, type[Component]] = {  # the first that fits
    Replicas: ReplicasComponent,
    ShardedHead: HeadComponent,
    LossScale: LossScaleComponent,
    MovingAverage: AverageComponent,
    nn.Module: Component,
}


class Components:
    """In the order in which they were added."""

    def __init__(self, devices: list[torch.device], nodes: Nodes) -> None:
        self.devices, self._nodes = devices, nodes
        self.by_name: dict[str, Component] = {}
        self.owners: dict[Tensor, Component] = {}
        self.closed = False
        self._before_the_step = Snapshot()

    def __iter__(self) -> Iterator[Component]:
        return iter(self.by_name.values())

    def add(self, name: str, module: nn.Module | Replicas, make_optimizer: MakeOptimizer) -> None:
        self._require_addable(name, module)
        kind = next(kind for of_module, kind in KINDS.items() if isinstance(module, of_module))
        self.by_name[name] = kind(name, module, make_optimizer, self._nodes)
        self.by_name[name].place(self.devices[0])

    def prepare(self) -> None:
        for component in self:
            with explained(f'"{component.name}"'):
                component.prepare()
            for parameter in component.module.parameters():
                owner = self.owners.setdefault(parameter, component)
                if owner is not component:
                    raise UserError(f'"{owner.name}" and "{component.name}" share a parameter: add it only once')

    def replicas(self) -> list[Replicas]:
        """The backbone's come first."""
        return [component.module for component in self if component.is_replicated]

    def heads(self) -> list[ShardedHead]:
        return [component.module for component in self if isinstance(component, HeadComponent)]

    def save_buffers(self) -> None:
        """BatchNorm's statistics and all other buffers, so that the step can be undone."""
        self._before_the_step.save(self._buffers())

    def restore_buffers(self) -> None:
        self._before_the_step.restore(self._restorable_buffers())

    def restore_buffers_if_skipped(self, verdict: Verdict) -> None:
        buffers = self._restorable_buffers()
        skipped = {device: verdict.on(device)[0].bool() for device in {buffer.device for buffer in buffers}}
        self._before_the_step.restore_if(skipped, buffers)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For a user's metric. All modules are in evaluation mode, and the random generators keep no trace of it."""
        modules, rewind = [copy for each in self for copy in each.copies()], Rewind(self.devices)
        try:
            with keeping_modes(modules), torch.no_grad():
                for module in modules:
                    for layer in module.modules():
                        layer.training = False
                yield
        finally:
            rewind()

    def zero_grad(self) -> None:
        for component in self:
            component.zero_grad()

    def free_memory(self) -> None:
        """That of the last step's tensors, and of the compiler's CUDA graphs, which a later step would record anew."""
        self.zero_grad()
        if any(replicas.compiled for replicas in self.replicas()):
            torch.compiler.reset()

    def set_lr_factor(self, factor: float) -> None:
        for component in self:
            for optimizer in component.optimizers:
                optimizer.set_lr_factor(factor)

    def rates(self) -> dict[str, float]:
        """The rate of each optimiser's first group, by TensorBoard's tag."""
        return {
            "train/lr" if each.is_backbone else f"train/{each.name}_lr": each.optimizers[0].lr
            for each in self
            if each.optimizers
        }

    def _buffers(self) -> list[Tensor]:
        return [buffer for component in self for buffer in component.buffers()]

    def _restorable_buffers(self) -> list[Tensor]:
        buffers = self._buffers()
        if not self._before_the_step.fits(buffers):
            raise UserError(
                "a buffer changed its shape or dtype during the step, or a BatchNorm its mode, so the step could not "
                "be undone: give buffers their full size in build(), and switch modes before train_step()"
            )
        return buffers

    def _require_addable(self, name: str, module: object) -> None:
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
