"""A sharded head for each horizontal stripe of the image, as in PCB (Sun et al., 2018).

python -m examples.part_heads --gpus 0,1,2,3
"""

import sys

from torch import Tensor, nn

from data import Batch
from heads import ShardedHead
from models import Backbone, build_backbone, register
from train import Trainer, main

PARTS = 2  # --feature_dim must be a multiple of it


class StripePool(nn.Linear):
    def forward(self, maps: Tensor) -> Tensor:  # [B, C, h, w] -> [B, D], with the top stripe's features first
        stripes = nn.functional.adaptive_avg_pool2d(maps, (PARTS, 1)).flatten(2).mT  # [B, PARTS, C]
        return super().forward(stripes).flatten(1)


@register("stripes")
class Stripes(Backbone):
    def __init__(self, feature_dim: int, image_size: tuple[int, int]) -> None:
        convolutions = list(build_backbone("tiny", feature_dim, image_size).body.children())[:-3]
        body = nn.Sequential(*convolutions, StripePool(128, feature_dim // PARTS, bias=False))
        super().__init__(body, nn.BatchNorm1d(feature_dim))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        pooled = self.body(images)
        return {"features": self.neck(pooled), "stripes": pooled}


class PartHeads(Trainer):
    def build(self) -> None:
        super().build()
        width, classes = self.options.feature_dim // PARTS, self.head.num_classes
        self.parts = [self.add(f"part{i}", ShardedHead(width, classes, self.devices)) for i in range(PARTS)]

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:
        loss = super().compute_loss(features, batch)
        stripes = self.replicas.outputs.get("stripes", features)  # with another --backbone, parts of its features
        for i, stripe in enumerate(stripes.chunk(PARTS, dim=1)):  # [B, D / PARTS]
            self.scalars[f"train/part{i}"] = part_loss = self.parts[i](stripe, batch.labels).loss
            loss = loss + part_loss / PARTS
        return loss


if __name__ == "__main__":
    main(["--backbone", "stripes", *sys.argv[1:]], trainer=PartHeads)
