"""Variational prototypes (Deng et al., 2021): a centre is mixed with the latest feature of its class.

python -m examples.vpl --gpus 0,1,2,3 --loss arcface --vpl_start 100
"""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch
from heads import Branch, move
from train import Trainer, main


class Remembering(Branch):
    memory: Tensor  # [classes, D]
    steps_left: Tensor  # [classes]

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.register_buffer("memory", torch.zeros(len(self.classes), self.weight.shape[1], device=self.device))
        self.register_buffer("steps_left", torch.zeros(len(self.classes), dtype=torch.long, device=self.device))

    def centers(self) -> Tensor:
        unit = F.normalize(self.weight.to(self.compute_dtype)).unflatten(0, (-1, self.sub_centers))  # [classes, K, D]
        share = 0.15 * (self.steps_left > 0)[:, None, None]
        return ((1 - share) * unit + share * self.memory[:, None]).flatten(0, 1)

    def remember(self, features: Tensor, labels: Tensor) -> None:  # [B, D], [B]
        features, labels = F.normalize(move(features, self.device).float()), move(labels, self.device)
        row = (labels - self.classes.start).clamp(0, len(self.classes) - 1)
        sample = torch.arange(len(labels), device=self.device).masked_fill(row + self.classes.start != labels, -1)
        latest = torch.full_like(self.steps_left, -1).scatter_reduce(0, row, sample, "amax")  # -1: not in the batch
        self.memory = torch.where(latest[:, None] >= 0, features[latest], self.memory)
        self.steps_left = torch.where(latest >= 0, 200, self.steps_left - 1)


class VPL(Trainer):
    branch_type = Remembering

    @dataclass(frozen=True)
    class Options(Trainer.Options):
        vpl_start: int = 8000

    options: Options

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:
        loss = super().compute_loss(features, batch)
        if self.step >= self.options.vpl_start:
            for branch in self.head.am_branches:
                branch.remember(features.detach(), batch.labels)  # type: ignore[operator]
        return loss


if __name__ == "__main__":
    main(sys.argv[1:], trainer=VPL)
