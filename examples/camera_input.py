"""The camera as an input of the backbone, which adds a learnt vector for it, as TransReID (He et al., 2021) does.

python -m examples.camera_input --gpus 0,1,2,3 --data_path Market-1501
"""

import sys

from torch import Tensor, nn

from models import Backbone, build_backbone, register
from train import main

MOST_CAMERAS = 64  # raise it for a set that has more


@register("camera_aware")
class CameraAware(Backbone):
    inputs = ("cameras",)  # training, validation, embed.py and the ONNX file all pass it to `forward`

    def __init__(self, feature_dim: int, image_size: tuple[int, int]) -> None:
        super().__init__(build_backbone("tiny", feature_dim, image_size).body, nn.BatchNorm1d(feature_dim))
        self.camera_vectors = nn.Embedding(1 + MOST_CAMERAS, feature_dim, padding_idx=0)  # row 0 stays zero
        nn.init.zeros_(self.camera_vectors.weight)

    def forward(self, images: Tensor, cameras: Tensor) -> Tensor:  # cameras [B]; one that training never saw is -1
        return self.neck(self.body(images) + self.camera_vectors(cameras + 1))


if __name__ == "__main__":
    main(["--backbone", "camera_aware", *sys.argv[1:]])
