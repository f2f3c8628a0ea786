"""ArcFace's improved ResNet (Deng et al., 2019). Layers have the names of InsightFace's backbone.pth."""

import math
from collections import OrderedDict
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from ..backbone import Backbone
from ..registry import register

STAGE_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 14, 3), 100: (3, 13, 30, 3), 200: (6, 26, 60, 6)}


class Float32Linear(nn.Linear):
    """A linear layer that ignores autocast, so that the BatchNorm after it works in float32 too."""

    def forward(self, features: Tensor) -> Tensor:
        with nullcontext() if features.is_meta else torch.autocast(features.device.type, enabled=False):
            return super().forward(features.to(self.weight.dtype))


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.normal_(conv.weight, std=0.1)
    return conv


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, width, 3)
        self.bn2, self.prelu = nn.BatchNorm2d(width), nn.PReLU(width)
        self.conv2, self.bn3 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        shortcut = [_conv(inputs, width, 1, stride), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(x) + self.bn3(self.conv2(self.prelu(self.bn2(self.conv1(self.bn1(x))))))


def iresnet(depths: tuple[int, ...], feature_dim: int, image_size: tuple[int, int]) -> Backbone:
    layers = OrderedDict[str, nn.Module](conv1=_conv(3, 64, 3), bn1=nn.BatchNorm2d(64), prelu=nn.PReLU(64))
    inputs = 64
    for stage, (width, depth) in enumerate(zip((64, 128, 256, 512), depths, strict=True), 1):
        blocks = [_Block(inputs, width, 2), *(_Block(width, width, 1) for _ in range(depth - 1))]
        layers[f"layer{stage}"], inputs = nn.Sequential(*blocks), width
    cells = math.prod(math.ceil(side / 16) for side in image_size)
    layers.update(bn2=nn.BatchNorm2d(512), flatten=nn.Flatten(), fc=Float32Linear(512 * cells, feature_dim))
    neck = nn.BatchNorm1d(feature_dim)
    neck.weight.requires_grad_(False)
    return Backbone(nn.Sequential(layers), neck, published={"features.": "neck.", "": "body."})


for name, stage_depths in STAGE_DEPTHS.items():
    register(f"iresnet{name}")(partial(iresnet, stage_depths))
