"""A centre loss (Wen et al., 2016), with parameters and a learning rate of its own.

python -m examples.center_loss --gpus 0,1,2,3
"""

import sys

from torch import Tensor, nn

from data import Batch
from train import Trainer, main


class CenterLoss(Trainer):
    def build(self) -> None:
        super().build()
        centers = nn.Embedding(self.head.num_classes, self.options.feature_dim)
        self.centers = self.add("centers", centers, lr=0.5)

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:  # features [B, D], batch.labels [B]
        distance = (features - self.centers(batch.labels)).square().sum(1).mean()
        self.scalars["train/center"] = distance
        return super().compute_loss(features, batch) + 5e-4 * distance


if __name__ == "__main__":
    main(sys.argv[1:], trainer=CenterLoss)
