"""A small backbone, which compiles quickly."""

from torch import nn

from benchmarks.measure import VIRTUAL
from models import Backbone


def small(feature_dim, *middle):
    dropout = 0.1 if VIRTUAL else 0  # real compiled kernels draw other numbers than eager ones
    layers = [
        nn.Conv2d(3, 4, 3, 2, bias=False),
        nn.BatchNorm2d(4),
        *middle,
        nn.Dropout(dropout),
        nn.AdaptiveAvgPool2d(2),
    ]
    return Backbone(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, feature_dim, bias=False)), nn.BatchNorm1d(feature_dim)
    )


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.shift = function, 0

    def forward(self, x):
        return self.function(self, x)
