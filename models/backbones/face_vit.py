"""InsightFace's vision transformer for faces (An et al., 2022). Layers have the names of its model.pt."""

from collections import OrderedDict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..backbone import Backbone
from ..registry import register


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.proj = heads, nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:  # [B, N, W]
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # each [B, heads, N, W / heads]
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), _Attention(width, heads), nn.LayerNorm(width)
        self.mlp = nn.Sequential(OrderedDict(fc1=nn.Linear(width, inner), act=nn.ReLU6(), fc2=nn.Linear(inner, width)))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._dropped(self.attn(self.norm1(x)))
        return x + self._dropped(self.mlp(self.norm2(x)))

    def _dropped(self, branch: Tensor) -> Tensor:
        """Stochastic depth: zeroes the residual branch for a random share of the images."""
        if not (self.training and self.drop_path):
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.drop_path)


class FaceViT(nn.Module):
    """A ViT without a class token, whose last layers take all tokens side by side."""

    def __init__(
        self,
        feature_dim: int,
        image_size: tuple[int, int],
        *,
        width: int,
        depth: int,
        heads: int = 8,
        patch_size: int = 9,  # which leaves out the last four rows and columns of 112
        mlp_ratio: float = 4,
        drop_path_rate: float = 0.05,
        mask_ratio: float = 0.0,
        has_mask_token: bool = True,  # InsightFace's files have it even without masking, and CVLface's don't
    ) -> None:
        super().__init__()
        tokens = (image_size[0] // patch_size) * (image_size[1] // patch_size)
        self.masks, self.kept, self.grad_checkpointing = mask_ratio != 0, int(tokens * (1 - mask_ratio)), False
        if not (0 < self.kept <= tokens and 0 <= drop_path_rate < 1 and width % heads == 0):
            raise ValueError("a patch must be left after masking, rates are from 0 to 1, and heads must divide width")
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, patch_size, stride=patch_size)))
        self.pos_embed = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, tokens, width), std=0.02))
        if has_mask_token or self.masks:
            self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width), requires_grad=self.masks)
        rates = (drop_path_rate * index / max(depth - 1, 1) for index in range(depth))
        self.blocks = nn.ModuleList(_Block(width, heads, int(mlp_ratio * width), rate) for rate in rates)
        self.norm = nn.LayerNorm(width)
        self.feature = nn.Sequential(
            nn.Linear(tokens * width, width, bias=False),
            nn.BatchNorm1d(width, eps=2e-5),
            nn.Linear(width, feature_dim, bias=False),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patch_embed(images).flatten(2).mT + self.pos_embed  # [B, N, W]
        if not (self.training and self.masks):
            return self.feature(self._encode(x).flatten(1))
        kept = torch.rand(x.shape[:2], device=x.device).argsort(1)[:, : self.kept]  # [B, n], each image's own
        kept = kept[:, :, None].expand(-1, -1, x.shape[2])
        encoded = self._encode(x.gather(1, kept))  # [B, n, W]
        return self.feature(self.mask_token.expand_as(x).scatter(1, kept, encoded).flatten(1))

    def _encode(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.grad_checkpointing else block(x)
        return self.norm(x)

    # As in timm's models, these serve --grad_checkpointing, --no_decay_norm_bias and --layer_decay.

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        return {"pos_embed", "mask_token"}

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        """The layers for --layer_decay. Parameters that match no pattern count as the last layer."""
        return {"stem": r"^pos_embed|^patch_embed", "blocks": r"^blocks\.(\d+)"}


def face_vit(feature_dim: int, image_size: tuple[int, int], **settings: Any) -> Backbone:
    body, neck = FaceViT(feature_dim, image_size, **settings), nn.BatchNorm1d(feature_dim, eps=2e-5)
    return Backbone(body, neck, published={"feature.3.": "neck.", "": "body."})


SIZES: dict[str, dict[str, Any]] = {
    "face_vit_t": {"width": 256, "depth": 12},
    "face_vit_s": {"width": 512, "depth": 12},
    "face_vit_b": {"width": 512, "depth": 24, "mask_ratio": 0.1},
    "face_vit_l": {"width": 768, "depth": 24, "mask_ratio": 0.1},
    "cvlface_vit_b": {
        "width": 512, "depth": 24, "heads": 16, "patch_size": 8, "mlp_ratio": 3, "drop_path_rate": 0.1,
        "has_mask_token": False,
    },
}  # fmt: skip
for name, size in SIZES.items():
    register(name)(partial(face_vit, **size))
