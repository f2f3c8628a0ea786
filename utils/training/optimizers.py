"""Any torch optimiser, made to follow the schedule, to skip a step whole, and to resume exactly."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from heads.optimizers import TiledOptimizer
from utils.errors import UserError


class ScheduledOptimizer:
    """Wraps the `optimizer` of one copy of the module that was added as `name`."""

    def __init__(self, name: str, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.name, self.optimizer = name, optimizer
        self._names = {parameter: key for key, parameter in module.named_parameters()}
        self.device = next(iter(self._names)).device
        self._left_out = self._names.keys() - set(self._parameters())
        self.skips_on_device = isinstance(optimizer, TiledOptimizer) or _is_fused(optimizer)
        self._as_built = [copy.deepcopy(_settings(group)) for group in optimizer.param_groups]
        self._factor, self._scheduled = 1.0, dict[int, Any]()
        self.state_dict()  # it fails now, and not at the first save, if a parameter is another module's
        self.allocate_state()

    @property
    def lr(self) -> float:
        group = self.optimizer.param_groups[0]
        return self._factor * group.get("initial_lr", 0.0) * group.get("lr_scale", 1.0)

    def set_lr_factor(self, factor: float) -> None:
        """Each group's rate becomes that share of its own peak, times its "lr_scale" if it has one, as timm's do."""
        for index, group in enumerate(self.optimizer.param_groups):
            if group["lr"] is None:  # the optimiser chooses its own
                continue
            scale = group.get("lr_scale", 1.0)
            if index in self._scheduled and group["lr"] != self._scheduled[index] and self._factor * scale:
                group["initial_lr"] = group["lr"] / (self._factor * scale)  # other code set it; the schedule goes on
            peak = group.setdefault("initial_lr", float(group["lr"])) * scale
            group["lr"] = self._scheduled[index] = factor * peak
        self._factor = factor

    def step(self, found_inf: Tensor, grad_scale: Tensor) -> None:
        """Divides the gradient by `grad_scale`, and changes nothing if `found_inf`."""
        self._require_all_gradients_are_used()
        optimizer: Any = self.optimizer
        if isinstance(optimizer, TiledOptimizer):  # the head's
            optimizer.step(found_inf=found_inf, grad_scale=grad_scale)
        elif self.skips_on_device:
            optimizer.found_inf, optimizer.grad_scale = found_inf, grad_scale  # as GradScaler passes them
            optimizer.step()
            del optimizer.found_inf, optimizer.grad_scale
        elif not found_inf:  # the host waits
            if gradients := [p.grad for p in self._parameters() if p.grad is not None]:
                torch._foreach_div_(gradients, grad_scale)
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        """Its state by parameter name. Of the groups it has only what has changed, since flags set the rest."""
        saved, names = dict(self.optimizer.state_dict()), [self._names[p] for p in self._parameters()]
        saved["state"] = {names[key] if isinstance(key, int) else key: state for key, state in saved["state"].items()}
        as_built = self._as_built + [{}] * len(saved["param_groups"])
        saved["param_groups"] = [
            {key: value for key, value in _settings(group).items() if _differs(value, first.get(key, _settings))}
            for group, first in zip(self.optimizer.param_groups, as_built, strict=False)
        ]
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """State that the checkpoint lacks stays as it is."""
        saved, present = copy.deepcopy(saved), self.optimizer.state_dict()
        positions = {self._names[parameter]: position for position, parameter in enumerate(self._parameters())}
        if lost := sorted(saved["state"].keys() & set(self._names.values()) - positions.keys()):
            raise UserError(
                f'the checkpoint has optimiser state for {lost[0]} of "{self.name}", which its optimiser lacks: '
                "give the optimiser all parameters from the start, and freeze some by requires_grad"
            )
        state = {positions.get(key, key): value for key, value in saved["state"].items()}
        groups, changes = present["param_groups"], saved["param_groups"]
        if len(changes) == len(groups):
            groups = [group | changed for group, changed in zip(groups, changes, strict=True)]
        self.optimizer.load_state_dict(present | saved | {"state": present["state"] | state, "param_groups": groups})
        for position, parameter in enumerate(self._parameters()):  # PyTorch casts all state to its parameter's dtype
            for key, value in state.get(position, {}).items():
                if isinstance(value, Tensor) and key != "step" and value.dtype != parameter.dtype:
                    self.optimizer.state[parameter][key] = value.to(parameter.device)

    def allocate_state(self) -> None:
        """Makes zero state now, so that the update allocates none. Fused SGD would get garbage if it skipped step 1."""
        if isinstance(self.optimizer, TiledOptimizer) or not self.skips_on_device:
            return
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad and not self.optimizer.state.get(parameter):
                    self.optimizer.state[parameter] = _zero_state(parameter, group)

    def _parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _require_all_gradients_are_used(self) -> None:
        if any(parameter.grad is not None for parameter in self._left_out):
            self._left_out -= set(self._parameters())  # a group may have been added since
            if unused := sorted(self._names[p] for p in self._left_out if p.grad is not None):
                raise UserError(
                    f'{unused[0]} of "{self.name}" has a gradient, but is in no group of its optimiser: '
                    "put it into one, or freeze it by requires_grad_(False)"
                )


def _is_fused(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it reads `found_inf` on the device, and may start from zero momentum, as SGD with dampening may not."""
    is_known = type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
    return is_known and all(group["fused"] and not group.get("dampening") for group in optimizer.param_groups)


def _zero_state(parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
    if "betas" not in group:
        return {"momentum_buffer": torch.zeros_like(parameter)} if group["momentum"] else {}
    moments = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if group["amsgrad"] else ["exp_avg", "exp_avg_sq"]
    return {"step": torch.zeros((), device=parameter.device)} | {key: torch.zeros_like(parameter) for key in moments}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings, without the present rate, which the schedule sets."""
    rest = {key: value for key, value in group.items() if key not in ("params", "param_names", "lr")}
    return rest if group["lr"] is None else {"initial_lr": float(group["lr"])} | rest


def _differs(value: Any, other: Any) -> bool:
    return isinstance(value, Tensor) or value != other
