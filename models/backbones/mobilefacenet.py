"""MobileFaceNet (Chen et al., 2018), at the width and with the layer names of InsightFace's `mbf`."""

import math
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from ..backbone import Backbone
from ..registry import register


class _Unit(nn.Module):
    """An nn.Sequential under the name `layers`, as in the published keys, with an optional shortcut."""

    def __init__(self, *layers: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.layers, self.residual = nn.Sequential(*layers), residual

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)


def _conv(inputs: int, outputs: int, kernel: Any, linear: bool = False, **options: Any) -> _Unit:
    conv = nn.Conv2d(inputs, outputs, kernel, bias=False, **options)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return _Unit(conv, nn.BatchNorm2d(outputs), *([] if linear else [nn.PReLU(outputs)]))


def _bottleneck(inputs: int, inner: int, outputs: int, stride: int) -> _Unit:
    depthwise = _conv(inner, inner, 3, stride=stride, padding=1, groups=inner)
    return _Unit(_conv(inputs, inner, 1), depthwise, _conv(inner, outputs, 1, linear=True), residual=stride == 1)


@register("mobilefacenet")
def mobilefacenet(feature_dim: int, image_size: tuple[int, int]) -> Backbone:
    stages = [_conv(3, 128, 3, stride=2, padding=1), _conv(128, 128, 3, padding=1, groups=64)]
    for inputs, inner, width, depth in [(128, 128, 128, 4), (128, 256, 256, 6), (256, 512, 256, 2)]:
        stages.append(_bottleneck(inputs, inner, width, stride=2))
        stages.append(_Unit(*(_bottleneck(width, width, width, stride=1) for _ in range(depth))))
    whole_map = tuple(math.ceil(side / 16) for side in image_size)
    pool = _conv(512, 512, whole_map, linear=True, groups=512)  # a learnt weight for each position
    body = OrderedDict(
        layers=nn.Sequential(*stages),
        conv_sep=_conv(256, 512, 1),
        features=_Unit(pool, nn.Flatten(), nn.Linear(512, feature_dim, bias=False)),
    )
    published = {"features.layers.3.": "neck.", "": "body."}
    return Backbone(nn.Sequential(body), nn.BatchNorm1d(feature_dim), published=published)
