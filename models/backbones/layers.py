"""Layers that the published recipes need, and torch.nn lacks."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn


class GeM(nn.Module):
    """Generalised-mean pooling with a learnt exponent (Radenović et al., 2018, https://arxiv.org/abs/1711.02512)."""

    def __init__(self, p: float = 3.0) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.tensor([p]))

    def forward(self, maps: Tensor) -> Tensor:  # [B, C, H, W] -> [B, C]
        maps = maps.to(self.p.dtype).clamp(min=1e-6)  # a cube would overflow fp16
        return maps.pow(self.p).mean((2, 3)).pow(1 / self.p)


class IBN(nn.Module):
    """InstanceNorm on half the channels, BatchNorm on the rest (Pan et al., 2018, arxiv.org/abs/1807.09441)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.IN = nn.InstanceNorm2d(channels // 2, affine=True)  # the names are those of the published weights
        self.BN = nn.BatchNorm2d(channels - channels // 2)

    def forward(self, maps: Tensor) -> Tensor:
        first, second = maps.split([self.IN.num_features, self.BN.num_features], 1)
        return torch.cat([self.IN(first), self.BN(second)], 1)


class Float32Linear(nn.Linear):
    """It ignores autocast, and so a BatchNorm after it works in float32 too."""

    def forward(self, features: Tensor) -> Tensor:
        with nullcontext() if features.is_meta else torch.autocast(features.device.type, enabled=False):
            return super().forward(features.to(self.weight.dtype))
