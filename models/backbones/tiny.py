"""A small CNN that a CPU can train, made for images of about 32x32."""

import math

from torch import nn

from ..backbone import Backbone
from ..registry import register


@register("tiny")
def tiny(feature_dim: int, image_size: tuple[int, int]) -> Backbone:
    layers: list[nn.Module] = []
    channels = 3
    for width, halves in [(32, True), (64, True), (96, False), (96, True), (128, False), (128, False)]:
        layers.append(nn.Conv2d(channels, width, 3, padding=1, bias=False))
        if halves:  # before the BatchNorm, which then has a quarter of the work
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        channels = width
    rows, columns = (math.ceil(side / 8) for side in image_size)
    window = math.ceil(rows / 4), math.ceil(columns / 4)  # larger images are pooled down to at most 4x4
    cells = math.ceil(rows / window[0]) * math.ceil(columns / window[1])
    layers += [nn.AvgPool2d(window, ceil_mode=True), nn.Flatten(), nn.Linear(channels * cells, feature_dim, bias=False)]
    return Backbone(nn.Sequential(*layers), neck=nn.BatchNorm1d(feature_dim))
