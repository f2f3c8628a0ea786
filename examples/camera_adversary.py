"""A classifier learns to tell the camera from the features, and its reversed gradient teaches the backbone to hide it.

python -m examples.camera_adversary --gpus 0,1,2,3 --data_path Market-1501
"""

import sys

import torch
from torch import Tensor, nn

from data import Batch
from train import Trainer, main
from utils.errors import UserError

STRENGTH = 0.1


class CameraAdversary(Trainer):
    def build(self) -> None:
        super().build()
        if not (cameras := self.datasets.train.num_cameras):
            raise UserError("--data_path names no cameras: use a re-identification set, such as Market-1501")
        classifier = nn.Linear(self.options.feature_dim, cameras)
        self.adversary = self.add("adversary", classifier, optimizer=lambda p: torch.optim.Adam(p, 1e-2, fused=True))

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:
        reversed_features = features.detach() - STRENGTH * (features - features.detach())  # only the gradient changes
        camera_loss = nn.functional.cross_entropy(self.adversary(reversed_features), batch.cameras, ignore_index=-1)
        self.scalars["train/camera"] = camera_loss
        return super().compute_loss(features, batch) + camera_loss


if __name__ == "__main__":
    main(sys.argv[1:], trainer=CameraAdversary)
