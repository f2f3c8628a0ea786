"""Lion (Chen et al., 2023) for the backbone, with a lower rate for its body. Any torch optimiser works alike.

python -m examples.other_optimizer --gpus 0,1,2,3
"""

import sys
from typing import Any

import torch
from torch import nn

from train import Trainer, main


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters: Any, lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter -= group["lr"] * momentum.lerp(parameter.grad, 0.1).sign()
                momentum.lerp_(parameter.grad, 0.01)


class WithLion(Trainer):
    def build_optimizer(self, module: nn.Module, lr: float) -> torch.optim.Optimizer:
        """It is called for each replica of the backbone, and for any module that you add."""
        body = [p for name, p in module.named_parameters() if name.startswith("body.")]
        rest = [p for name, p in module.named_parameters() if not name.startswith("body.")]
        return Lion([{"params": rest}, {"params": body, "lr": lr / 10}], lr)


if __name__ == "__main__":
    main(sys.argv[1:], trainer=WithLion)
