"""The whole of TransReID (He et al., 2021): overlapping patches, a learnt vector for the camera, and four parts.

python -m examples.transreid --gpus 0,1,2,3 --data_path Market-1501

For another ViT, add --backbone_args vit=NAME. Other scripts load the run with --code examples/transreid.py.
"""

import copy
import sys
from typing import Any

import torch
from timm.models import checkpoint_seq
from torch import Tensor, nn

from data import Batch
from heads import ShardedHead, batch_hard_triplet
from models import Backbone, build_backbone, register
from train import Trainer, main
from utils.errors import UserError

PARTS, SHIFT = 4, 5
MOST_CAMERAS = 64  # raise it for a set that has more


@register("transreid")
class TransReID(Backbone):
    inputs = ("cameras",)
    has_own_part_block: Tensor

    def __init__(
        self, feature_dim: int, size: tuple[int, int], vit: str = "vit_base_patch16_224.orig_in21k_ft_in1k", **args: Any
    ) -> None:
        base = build_backbone(f"timm:{vit}", feature_dim, size, {"patch_stride": 12, **args})
        super().__init__(base.body, base.neck, base.mean, base.std, base.published, base.imagenet)
        self.embed_before_neck = base.embed_before_neck
        trunk: Any = base.pretrained_body()
        if trunk.num_prefix_tokens != 1 or trunk.no_embed_class:
            raise ValueError("it needs a ViT with one class token that has a position, and no registers")
        self.camera_vectors = nn.Embedding(1 + MOST_CAMERAS, trunk.embed_dim, padding_idx=0)  # row 0 stays zero
        nn.init.trunc_normal_(self.camera_vectors.weight[1:], std=0.02)
        self.part_block = copy.deepcopy(nn.Sequential(trunk.blocks[-1], trunk.norm))
        self.register_buffer("has_own_part_block", torch.tensor(False))  # weights from a run of this network set it

    def forward(self, images: Tensor, cameras: Tensor) -> dict[str, Tensor]:  # an unknown camera is -1
        body: Any = self.body
        trunk, first_blocks = body.trunk, list(body.trunk.blocks)[:-1]
        x = trunk.patch_embed.proj(images).flatten(2).mT
        x = torch.cat([trunk.cls_token.expand(x.shape[0], -1, -1), x], 1)  # [B, 1 + N, W]
        x = trunk.norm_pre(x + trunk.pos_embed + 3 * self.camera_vectors(cameras + 1)[:, None])
        for block in first_blocks:
            x = checkpoint_seq([block], x) if trunk.grad_checkpointing else block(x)
        whole = body.projection(trunk.norm(trunk.blocks[-1](x))[:, 0])  # [B, D]

        # Shift the patches, and interleave their two halves, so that each part sees two distant places.
        patches = x[:, 1:].roll(1 - SHIFT, 1)
        half, length = patches.shape[1] // 2, patches.shape[1] // PARTS
        patches = torch.stack([patches[:, :half], patches[:, half : 2 * half]], 2).flatten(1, 2)
        groups = [torch.cat([x[:, :1], group], 1) for group in patches.split(length, 1)[:PARTS]]
        parts = torch.stack([body.projection(self.part_block(group)[:, 0]) for group in groups], 1)  # [B, PARTS, D]

        if self.embed_before_neck and not self.training:
            return {"features": torch.cat([whole, parts.flatten(1) / PARTS], 1)}
        return {"features": self.neck(whole), "parts": parts}


class WithParts(Trainer):
    def build(self) -> None:
        if self.options.backbone != "transreid":
            raise UserError(f"--backbone {self.options.backbone} has no parts: name a ViT by --backbone_args vit=NAME")
        super().build()
        backbone: Any
        for backbone in self.replicas.backbones:
            if not backbone.has_own_part_block:  # it starts as the pretrained last block
                trunk = backbone.body.trunk
                backbone.part_block.load_state_dict(nn.Sequential(trunk.blocks[-1], trunk.norm).state_dict())
                backbone.has_own_part_block.fill_(True)
        width, classes = self.options.feature_dim, self.head.num_classes
        self.part_necks = self.add("part_necks", nn.BatchNorm1d(PARTS * width))  # side by side
        self.part_necks.bias.requires_grad_(False)
        self.part_heads = [
            self.add(f"part{i}", ShardedHead(width, classes, self.devices, loss="softmax", center_std=0.001))
            for i in range(PARTS)
        ]

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:
        options, parts = self.options, self.replicas.outputs["parts"]
        after_necks = self.part_necks(parts.flatten(1)).chunk(PARTS, 1)
        losses = [
            head(after_neck, batch.labels).loss
            + options.triplet * batch_hard_triplet(part, batch.labels, options.triplet_margin)
            for head, part, after_neck in zip(self.part_heads, parts.unbind(1), after_necks, strict=True)
        ]
        self.scalars["train/parts"] = of_parts = torch.stack(losses).mean()
        return (super().compute_loss(features, batch) + of_parts) / 2


if __name__ == "__main__":
    # At a stride of 12, the source's 21x10 patches cover 124 of its 128 columns.
    defaults = ["--recipe", "transreid", "--backbone", "transreid", "--image_size", "256x124"]
    has_its_flags = "--resume" in sys.argv and "auto" not in sys.argv  # these would override the saved ones
    main(sys.argv[1:] if has_its_flags else defaults + sys.argv[1:], trainer=WithParts)
