"""Mixup (Zhang et al., 2018): each image is blended with another of its batch, and the loss with that one's label.

python -m examples.mixup --gpus 0,1,2,3 --mixup_alpha 0.2
"""

import random
import sys
from dataclasses import dataclass

from torch import Tensor

from data import Batch
from train import Trainer, main


class Mixup(Trainer):
    @dataclass(frozen=True)
    class Options(Trainer.Options):
        mixup_alpha: float = 0.2

    options: Options

    def train_step(self, batch: Batch) -> None:  # here the batch is still on the host, with images in uint8
        self.share = random.betavariate(self.options.mixup_alpha, self.options.mixup_alpha)  # alike on all nodes
        batch.images.copy_((self.share * batch.images + (1 - self.share) * batch.images.roll(1, 0)).round())
        super().train_step(batch._replace(columns=batch.columns | {"other_labels": batch.labels.roll(1)}))

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:
        other = super().compute_loss(features, batch._replace(labels=batch.columns["other_labels"]))
        return self.share * super().compute_loss(features, batch) + (1 - self.share) * other


if __name__ == "__main__":
    main(sys.argv[1:], trainer=Mixup)
