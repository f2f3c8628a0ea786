"""The IR networks of AdaFace (Kim et al., 2022) and CVLface, with the layer names of their files.

Unlike InsightFace's, the first shortcut has no weights, and the neck neither scales nor shifts.
"""

import math
from collections import OrderedDict
from functools import partial

from torch import Tensor, nn

from ..backbone import Backbone
from ..registry import register

STAGE_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 14, 3), 101: (3, 13, 30, 3)}


class _BlueFirst(nn.Module):
    """Turns RGB into BGR inside the network, so that every script and every export takes RGB."""

    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        shortcut = [nn.MaxPool2d(1, stride)] if stride > 1 else []
        self.shortcut_layer = nn.Sequential(*(shortcut if inputs == width else _conv(inputs, width, 1, stride)))
        self.res_layer = nn.Sequential(
            nn.BatchNorm2d(inputs), *_conv(inputs, width, 3), nn.PReLU(width), *_conv(width, width, 3, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut_layer(x) + self.res_layer(x)


def ir(depth: int, bgr: bool, feature_dim: int, image_size: tuple[int, int], *, drop_rate: float = 0.4) -> Backbone:
    blocks, inputs = [], 64
    for width, count in zip((64, 128, 256, 512), STAGE_DEPTHS[depth], strict=True):
        blocks += [_Block(inputs, width, 2), *(_Block(width, width, 1) for _ in range(count - 1))]
        inputs = width
    last = nn.Linear(512 * math.prod(math.ceil(side / 16) for side in image_size), feature_dim)
    layers = OrderedDict[str, nn.Module](
        colours=_BlueFirst() if bgr else nn.Identity(),
        input_layer=nn.Sequential(*_conv(3, 64, 3), nn.PReLU(64)),
        body=nn.Sequential(*blocks),
        output_layer=nn.Sequential(nn.BatchNorm2d(512), nn.Dropout(drop_rate), nn.Flatten(), last),
    )
    body = nn.Sequential(layers)
    for layer in body.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    nn.init.zeros_(last.bias)
    neck = nn.BatchNorm1d(feature_dim, affine=False)
    return Backbone(body, neck, published={"output_layer.4.": "neck.", "": "body."})


for depth in STAGE_DEPTHS:
    register(f"adaface_ir{depth}")(partial(ir, depth, True))
    register(f"cvlface_ir{depth}")(partial(ir, depth, False))
