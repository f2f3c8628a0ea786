"""Distillation from a frozen teacher, which is another run's backbone. It also shows flags of your own.

python -m examples.distillation --teacher runs/large --gpus 0,1,2,3
"""

import sys
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from data import Batch
from embed import load_model
from train import Trainer, main
from utils.errors import UserError


class Distillation(Trainer):
    @dataclass(frozen=True)
    class Options(Trainer.Options):
        teacher: str | None = field(default=None, metadata={"help": "the run to learn from"})
        teacher_weight: float = 10.0

    options: Options

    def build(self) -> None:
        super().build()
        if not self.options.teacher:
            raise UserError("--teacher is missing: name the run to learn from")
        model = load_model(self.options.teacher, gpus="cpu")
        if model.size != self.options.size:  # both get the same pixels
            raise UserError(f"the teacher takes other images: pass --image_size {model.size[0]}x{model.size[1]}")
        teacher = self.replicate(model.backbone)  # one copy on each GPU
        self.teacher = self.add("teacher", teacher.requires_grad_(False).eval())
        self.projection = self.add("projection", nn.Linear(self.options.feature_dim, model.feature_dim))

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:
        with torch.no_grad():
            targets = self.teacher(batch.images, batch.columns)  # [B, the teacher's D]
        distance = 1 - torch.cosine_similarity(self.projection(features), targets).mean()
        self.scalars["train/distillation"] = distance
        return super().compute_loss(features, batch) + self.options.teacher_weight * distance


if __name__ == "__main__":
    main(sys.argv[1:], trainer=Distillation)
