"""Distillation from a frozen teacher, which is another run's backbone. It also shows a flag of your own.

python -m examples.distillation --teacher runs/large --gpus 0,1,2,3
"""

import argparse

import torch
from torch import Tensor, nn

from data import Batch
from embed import load_model
from train import Trainer, main
from utils.errors import UserError


class Distillation(Trainer):
    teacher_run: str

    def build(self) -> None:
        super().build()
        model = load_model(self.teacher_run, gpus="cpu")
        if model.size != self.options.size:  # both get the same pixels
            raise UserError(f"the teacher takes other images: pass --image_size {model.size[0]}x{model.size[1]}")
        teacher = self.replicate(model.backbone)  # one copy on each GPU
        self.teacher = self.add("teacher", teacher.requires_grad_(False).eval())
        self.projection = self.add("projection", nn.Linear(self.options.feature_dim, model.feature_dim))

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:
        with torch.no_grad():
            targets = self.teacher(batch.images)  # [B, the teacher's D]
        distance = 1 - torch.cosine_similarity(self.projection(features), targets).mean()
        self.scalars["train/distillation"] = distance
        return super().compute_loss(features, batch) + 10 * distance


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--teacher", required=True, metavar="RUN", help="all other flags are train.py's")
    args, flags = parser.parse_known_args()
    Distillation.teacher_run = args.teacher
    main(flags, trainer=Distillation)
