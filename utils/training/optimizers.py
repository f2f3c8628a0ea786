"""One fused PyTorch optimiser for each replica, stepped together."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from heads.links import move
from models import Replicas


class ReplicaOptimizer:
    """Its `step` takes what HeadSGD's takes. `make` builds a fused SGD or AdamW for one replica's parameters."""

    def __init__(self, replicas: Replicas, make: Callable[[Sequence[Tensor]], torch.optim.Optimizer]) -> None:
        self.devices = replicas.devices
        self.optimizers = [make(gradient.parameters) for gradient in replicas.gradients]
        # The state exists before step 1: no update may run out of memory, and fused SGD leaves its
        # momentum uninitialised if its first step is skipped.
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    optimizer.state[parameter] = _zero_state(parameter, group)

    @property
    def param_groups(self) -> list[dict]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, grad_scale: Tensor, found_inf: Tensor) -> None:
        both = torch.stack([grad_scale, found_inf])
        for optimizer, flags in zip(self.optimizers, [move(both, device) for device in self.devices], strict=True):
            optimizer.grad_scale, optimizer.found_inf = flags  # type: ignore[attr-defined]  # as GradScaler does
            optimizer.step()


def _zero_state(parameter: Tensor, group: dict) -> dict[str, Tensor]:
    if "betas" not in group:
        return {"momentum_buffer": torch.zeros_like(parameter)} if group["momentum"] else {}
    step = torch.zeros((), device=parameter.device)
    return {"step": step, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
