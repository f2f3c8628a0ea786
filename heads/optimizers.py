"""Optimisers that form each tile's gradient, apply it and drop it, so that no full `.grad` exists."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from .head import ShardedHead
from .links import move
from .tiled.tiles import in_rounds


class _TiledOptimizer(torch.optim.Optimizer):
    """The walk over the tiles. A subclass names its state and calls PyTorch's fused update."""

    def __init__(self, head: ShardedHead, defaults: dict[str, Any], momentum_dtype: torch.dtype | None) -> None:
        if min(defaults["lr"], defaults["weight_decay"]) < 0:
            raise ValueError("lr and weight_decay must not be negative")
        super().__init__(head.parameters(), defaults)
        self.head, self.momentum_dtype = head, momentum_dtype
        self._branches = {id(branch.weight): branch for branch in head.am_branches}
        for branch in head.am_branches:
            branch.optimizer = weakref.ref(self)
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
        given = {"grad_scale": grad_scale, "found_inf": found_inf}
        devices = {parameter.device for group in self.param_groups for parameter in group["params"]}
        flags = {
            device: {name: move(flag.float().view(()), device) for name, flag in given.items() if flag is not None}
            for device in devices
        }
        in_rounds(self._step_one(p, group, flags[p.device]) for group in self.param_groups for p in group["params"])
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.head.zero_grad(set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)  # which casts all state to its parameter's dtype
        for parameter, state in self.state.items():
            for name in state.keys() & self._state_names(self.param_groups[0]):
                state[name] = state[name].to(self._state_dtype(parameter, name))

    def _step_one(self, parameter: Tensor, group: dict[str, Any], flags: dict[str, Tensor]) -> Iterator[None]:
        states, count = self._state_of(parameter, group), self.state[parameter].get("step")
        branch, updated = self._branches.get(id(parameter)), False
        if branch is not None:
            for tile, weights, gradient in branch.tile_gradients():
                tile_states = [tile.read(state, f"state{i}") for i, state in enumerate(states)]
                self._update(weights, gradient, tile_states, count, group, flags)
                for whole, rows in zip([parameter, *states], [weights, *tile_states], strict=True):
                    tile.write(whole, rows)
                updated = True
                yield
            branch.pending.clear()
        elif parameter.grad is not None:  # one of the margin's own
            self._update(parameter, parameter.grad, states, count, group, flags)
            updated = True
        if updated and count is not None:
            count += (flags["found_inf"] == 0) if "found_inf" in flags else 1

    def _state_of(self, parameter: Tensor, group: dict[str, Any]) -> list[Tensor]:
        state, names = self.state[parameter], self._state_names(group)
        for name in names:
            if name not in state:
                state[name] = torch.zeros_like(parameter, dtype=self._state_dtype(parameter, name))
        return [state[name] for name in names]

    def _state_dtype(self, parameter: Tensor, name: str) -> torch.dtype:
        # AdamW's second moment moves by 0.1% a step, which bf16 would round away.
        may_narrow = id(parameter) in self._branches and name != "exp_avg_sq"
        return self.momentum_dtype if self.momentum_dtype and may_narrow else parameter.dtype

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        raise NotImplementedError

    def _update(
        self, weights: Tensor, gradient: Tensor, states: list[Any], count: Any, group: dict[str, Any], flags: Any
    ) -> None:
        raise NotImplementedError


class HeadSGD(_TiledOptimizer):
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
        self, weights: Tensor, gradient: Tensor, states: list[Any], count: Any, group: dict[str, Any], flags: Any
    ) -> None:
        settings = {name: group[name] for name in ("lr", "momentum", "weight_decay", "nesterov")}
        sgd([weights], [gradient], states or [None], fused=True, dampening=0.0, maximize=False, **settings, **flags)


class HeadAdamW(_TiledOptimizer):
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
        self, weights: Tensor, gradient: Tensor, states: list[Any], count: Any, group: dict[str, Any], flags: Any
    ) -> None:
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        settings["beta1"], settings["beta2"] = group["betas"]
        steps = [count.clone()]  # adamw advances what it is given, and every tile must see the same step
        (adamw if self.decoupled_weight_decay else adam)(
            [weights], [gradient], states[:1], states[1:], [], steps,
            fused=True, amsgrad=False, maximize=False, **settings, **flags,
        )  # fmt: skip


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
