"""Optimisers that form each tile's gradient, apply it and drop it, so that no full `.grad` exists; and loss scaling."""

import weakref
from collections.abc import Callable, Generator, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.sgd import sgd

from .branch import Branch
from .centers import recut_optimizer_state
from .head import ShardedHead
from .links import move
from .tiled.engine import OTHER_OPTIMIZER
from .tiled.gradients import TargetGradients, WeightGradient
from .tiled.tile_math import round_stochastically, rounding_noise
from .tiled.tiles import in_rounds, walk

_SETTINGS = ("momentum", "nesterov", "betas", "eps", "weight_decay")

HEAD_OPTIMIZERS: "weakref.WeakSet[TiledOptimizer]" = weakref.WeakSet()


class TiledOptimizer(torch.optim.Optimizer):
    """The walk over the tiles. A subclass names its state, and gives its update in two forms.

    `_update` calls PyTorch's own fused kernel. `_rule` is the same as plain arithmetic, which `head.compile()`
    fuses with the rest of the tile's work. `after_update` follows both.
    """

    _rule: Any
    _step_supports_amp_scaling = True  # so GradScaler sets `grad_scale` and `found_inf`, by which `step` notices it

    def __init__(self, head: ShardedHead, defaults: dict[str, Any], momentum_dtype: torch.dtype | None) -> None:
        if min(defaults["lr"], defaults["weight_decay"]) < 0:
            raise ValueError("lr and weight_decay must not be negative")
        super().__init__(head.parameters(), defaults)
        self.head, self.momentum_dtype = head, momentum_dtype
        self._branches = {id(branch.weight): branch for branch in head.am_branches}
        for branch in head.am_branches:
            branch.engine.attach(self, momentum_dtype)
        HEAD_OPTIMIZERS.add(self)
        _watch_other_optimizers()
        for parameter in head.parameters():  # now, so that a step never allocates it
            self._state_of(parameter, self.param_groups[0])

    @torch.no_grad()
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Tensor] | None = None,
        *,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> Tensor | None:
        """Divide the gradient by `grad_scale`, and change nothing if `found_inf`. Neither costs a wait."""
        with torch.enable_grad():
            loss = closure() if closure else None
        if grad_scale is None and found_inf is None and hasattr(self, "found_inf"):
            grad_scale, found_inf = self._from_grad_scaler()
        for branch in self.head.am_branches:
            branch.engine.require_unchanged(branch.weight)
            branch.engine.missed_by_optimizer = False
        on_first = torch.stack([_as_flag(found_inf, 0.0, self.head), _as_flag(grad_scale, 1.0, self.head)])
        devices = {parameter.device for group in self.param_groups for parameter in group["params"]}
        flags = {device: move(on_first, device) for device in devices}
        in_rounds(self._step_one(p, group, flags[p.device]) for group in self.param_groups for p in group["params"])
        return loss

    @staticmethod
    def after_update(centers: Tensor) -> Tensor:
        """A tile's centres [rows, D] as they are to be stored. A skipped step discards the result."""
        return centers

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.head.zero_grad(set_to_none)

    def detach(self) -> None:
        """From now on the head fills `.grad`, so that any other optimiser can take over."""
        for branch in self.head.am_branches:
            branch.engine.detach()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It may come from a head with another number of shards."""
        parameters = self.param_groups[0]["params"]
        by_shard = [list(branch.parameters()) for branch in self.head.am_branches]
        places = {id(parameter): place for place, parameter in enumerate(parameters)}
        state_dict = recut_optimizer_state(state_dict, len(parameters), places[id(by_shard[0][0])], by_shard)
        super().load_state_dict(state_dict)  # which rounds all state to its parameter's dtype
        for weight in (branch.weight for branch in self.head.am_branches):
            key = places[id(weight)]
            for name in state_dict["state"][key].keys() & self._state_names(self.param_groups[0]):
                saved = state_dict["state"][key][name]
                if saved.shape != weight.shape:
                    raise ValueError(f"a shard's {name} is {list(saved.shape)}, and its centres {list(weight.shape)}")
                self.state[weight][name] = saved.to(weight.device, self._state_dtype(weight, name))

    def _from_grad_scaler(self) -> tuple[Tensor | None, Tensor]:
        if any(branch.engine.pending.sweeps for branch in self.head.am_branches):
            del self.found_inf  # type: ignore[attr-defined]
            raise RuntimeError(
                "torch.amp.GradScaler can't unscale or check the head's gradient, which is not in .grad: use "
                "heads.LossScale, and call step(grad_scale=..., found_inf=...), as docs/extend/own-loop.md shows"
            )
        return getattr(self, "grad_scale", None), torch.as_tensor(self.found_inf)  # type: ignore[attr-defined]

    def _step_one(self, parameter: Tensor, group: dict[str, Any], flags: Tensor) -> Generator[None, None, None]:
        """`flags` are found_inf and the loss scale. It yields after each tile."""
        states, count = self._state_of(parameter, group), self.state[parameter].get("step")
        settings = {name: group[name] for name in self.defaults if name in _SETTINGS}
        branch = self._branches.get(id(parameter))
        if branch is None:  # one of the margin's, or one that was added to the head
            if parameter.grad is not None:
                self._update(parameter, parameter.grad, states, count, flags, group["lr"], settings)
                _count_step(count, flags)
            return

        pending = branch.engine.pending
        if parameter.grad is not None or not pending.is_empty():
            is_one_batch = len(pending.sweeps) == len(pending.targets) == 1 and parameter.grad is None
            tiles = self._fused_tiles if is_one_batch and pending.sweeps[0][0].fused else self._eager_tiles
            yield from tiles(branch, states, count, flags, group["lr"], settings)
            _count_step(count, flags)
            torch.autograd.graph.increment_version(parameter)  # which not every kernel does
        pending.clear()

    def _eager_tiles(
        self, branch: Branch, states: list[Tensor], count: Any, flags: Tensor, lr: Any, settings: Any
    ) -> Iterator[None]:
        for tile, weights, gradient in branch.engine.tile_gradients(branch.weight):
            tile_states = [tile.read(state, f"state{i}") for i, state in enumerate(states)]
            self._update(weights, gradient, tile_states, count, flags, lr, settings)
            if (changed := self.after_update(weights)) is not weights:
                torch.where(flags[0] != 0, weights, changed, out=weights)
            if branch.weight.dtype == torch.bfloat16:
                noise = rounding_noise(len(weights), weights.shape[1], weights.device)
                weights.copy_(round_stochastically(weights, noise))
            for whole, rows in zip([branch.weight, *states], [weights, *tile_states], strict=True):
                tile.write(whole, rows)
            yield

    def _fused_tiles(
        self, branch: Branch, states: list[Tensor], count: Any, flags: Tensor, lr: Any, settings: Any
    ) -> Iterator[None]:
        pending = branch.engine.pending
        sweep, grad_output = pending.sweeps[0]
        gradient, targets = WeightGradient(sweep, grad_output), TargetGradients(*pending.targets[0])
        lr = lr if isinstance(lr, Tensor) else grad_output.new_full((), lr)  # a number would be compiled in
        wholes = dict(zip(["weight", "state0", "state1"], [branch.weight, *states], strict=False))
        assert sweep.fused is not None
        for tile in walk(sweep.classes, sweep.workspace):
            matrices = [tile.read(whole, buffer, widen=False) for buffer, whole in wholes.items()]
            rows, columns = matrices[0].shape
            noise = rounding_noise(rows, columns, branch.device) if branch.weight.dtype == torch.bfloat16 else None
            terms, slots = gradient.terms(tile, matrices[0]), targets.slots(tile)
            sweep.fused.update_tile(
                matrices, terms, targets.table, slots, noise, flags, self._rule, self.after_update, count, lr, settings
            )
            for whole, matrix in zip(wholes.values(), matrices, strict=True):
                tile.write(whole, matrix)
            yield

    def _state_of(self, parameter: Tensor, group: dict[str, Any]) -> list[Tensor]:
        state, names = self.state[parameter], self._state_names(group)
        for name in names:
            if name not in state:
                state[name] = torch.zeros_like(parameter, dtype=self._state_dtype(parameter, name))
        return [state[name] for name in names]

    def _state_dtype(self, parameter: Tensor, name: str) -> torch.dtype:
        if id(parameter) not in self._branches:
            return parameter.dtype
        if self.momentum_dtype is None or name == "exp_avg_sq":  # which moves by 0.1% a step, too little for bf16
            return self._branches[id(parameter)].compute_dtype
        return self.momentum_dtype

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        raise NotImplementedError

    def _update(
        self, weights: Tensor, gradient: Any, states: Any, count: Any, flags: Tensor, lr: Any, settings: Any
    ) -> None:
        raise NotImplementedError


def _as_flag(flag: Tensor | None, default: float, head: ShardedHead) -> Tensor:
    device = head.am_branches[0].device
    if flag is None:
        return torch.full((), default, dtype=torch.float32, device=device)  # as the fused kernels require
    return move(flag.float().view(()), device)


def _count_step(count: Tensor | None, flags: Tensor) -> None:
    if count is not None:
        count += flags[0] == 0


class HeadSGD(TiledOptimizer):
    """`torch.optim.SGD` for a ShardedHead. `momentum_dtype=torch.bfloat16` halves its memory."""

    def __init__(
        self,
        head: ShardedHead,
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        momentum_dtype: torch.dtype | None = None,
    ) -> None:
        if momentum < 0 or (nesterov and momentum == 0):
            raise ValueError("momentum must not be negative, and nesterov needs some")
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(head, defaults, momentum_dtype)

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def _update(
        self, weights: Tensor, gradient: Any, states: Any, count: Any, flags: Tensor, lr: Any, settings: Any
    ) -> None:
        sgd(
            [weights], [gradient], states or [None], lr=lr, found_inf=flags[0], grad_scale=flags[1],
            fused=True, dampening=0.0, maximize=False, **settings,
        )  # fmt: skip

    @staticmethod
    def _rule(weights: Tensor, gradient: Tensor, states: Any, count: Any, lr: Tensor, settings: Any) -> list[Tensor]:
        gradient = gradient + settings["weight_decay"] * weights
        if not states:
            return [weights - lr * gradient]
        momentum = settings["momentum"] * states[0] + gradient
        direction = gradient + settings["momentum"] * momentum if settings["nesterov"] else momentum
        return [weights - lr * direction, momentum]


class HeadAdamW(TiledOptimizer):
    """`torch.optim.AdamW` for a ShardedHead. `momentum_dtype` applies to the first moment."""

    decoupled_weight_decay = True

    def __init__(
        self,
        head: ShardedHead,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        momentum_dtype: torch.dtype | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True}
        super().__init__(head, defaults, momentum_dtype)  # "fused": a loaded step count stays on its GPU
        for parameter in head.parameters():
            self.state[parameter]["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        return ["exp_avg", "exp_avg_sq"]

    def _update(
        self, weights: Tensor, gradient: Any, states: Any, count: Any, flags: Tensor, lr: Any, settings: Any
    ) -> None:
        steps = [count.clone()]  # adam advances what it is given, and every tile must see the same step
        adam(
            [weights], [gradient], states[:1], states[1:], [], steps, lr=lr, found_inf=flags[0], grad_scale=flags[1],
            beta1=settings["betas"][0], beta2=settings["betas"][1], eps=settings["eps"],
            weight_decay=settings["weight_decay"], decoupled_weight_decay=self.decoupled_weight_decay,
            fused=True, amsgrad=False, maximize=False,
        )  # fmt: skip

    @classmethod
    def _rule(
        cls, weights: Tensor, gradient: Tensor, states: Any, count: Any, lr: Tensor, settings: Any
    ) -> list[Tensor]:
        (beta1, beta2), step = settings["betas"], count.to(weights.dtype) + 1
        if cls.decoupled_weight_decay:
            weights = weights * (1 - lr * settings["weight_decay"])
        else:
            gradient = gradient + settings["weight_decay"] * weights
        mean, mean_square = beta1 * states[0] + (1 - beta1) * gradient, beta2 * states[1] + (1 - beta2) * gradient**2
        spread = (mean_square / (1 - beta2**step)).sqrt() + settings["eps"]
        return [weights - lr / (1 - beta1**step) * mean / spread, mean, mean_square]


class HeadAdam(HeadAdamW):
    """`torch.optim.Adam` for a ShardedHead: the decay is an L2 term in the gradient."""

    decoupled_weight_decay = False

    def __init__(
        self,
        head: ShardedHead,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        momentum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(head, lr, betas, eps, weight_decay, momentum_dtype=momentum_dtype)


def _notice_other_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Runs before every optimiser's step. Another may hold the centres too, unless their own then takes no step."""
    if optimizer in HEAD_OPTIMIZERS:
        return
    for head in [each.head for each in HEAD_OPTIMIZERS]:
        waiting = [branch for branch in head.am_branches if branch.engine.pending.sweeps]
        if not waiting:
            continue
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for branch in waiting:
            if id(branch.weight) in held:
                if held <= set(map(id, head.parameters())):
                    raise RuntimeError(OTHER_OPTIMIZER)
                branch.engine.missed_by_optimizer = True


@cache
def _watch_other_optimizers() -> None:
    """While a head's optimiser is alive the centres get no `.grad`, so another optimiser would skip them unseen.

    The first such optimiser of a process therefore installs a hook. It does nothing unless a head's gradient waits.
    """
    register_optimizer_step_pre_hook(_notice_other_optimizer)


class LossScale(nn.Module):
    """For fp16, because `torch.amp.GradScaler` refuses an optimiser that has no `.grad`.

    It halves after a step that overflowed, and doubles after `growth_interval` that did not.
    """

    scale: Tensor
    good_steps: Tensor

    def __init__(self, enabled: bool = True, initial: float = 2.0**16, growth_interval: int = 2000) -> None:
        super().__init__()
        self.enabled, self.growth_interval = enabled, growth_interval
        self.register_buffer("scale", torch.tensor(initial if enabled else 1.0, dtype=torch.float32))
        self.register_buffer("good_steps", torch.tensor(0, dtype=torch.int32))

    def forward(self, loss: Tensor) -> Tensor:
        return loss * self.scale if self.enabled else loss

    def update(self, found_inf: Tensor) -> None:
        """Call it after the optimisers' steps. It decides on the device, so the host does not wait."""
        if not self.enabled:
            return
        # GradScaler's own kernel, which takes one launch.
        torch._amp_update_scale_(self.scale, self.good_steps, found_inf.float(), 2.0, 0.5, self.growth_interval)
        self.scale.clamp_(2.0**-8, 2.0**24)
