"""A new backbone. The factory is called once for each GPU.

python -m examples.new_backbone --gpus 0,1,2,3
"""

import sys

from torch import nn

from models import Backbone, register
from train import main


@register("mine")
def mine(feature_dim: int, image_size: tuple[int, int]) -> Backbone:
    body = nn.Sequential(  # [B, 3, H, W] -> [B, feature_dim]
        nn.Conv2d(3, 64, 5, stride=2, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(64 * 9, feature_dim, bias=False),
    )
    return Backbone(body, neck=nn.BatchNorm1d(feature_dim))


if __name__ == "__main__":
    main(["--backbone", "mine", *sys.argv[1:]])
