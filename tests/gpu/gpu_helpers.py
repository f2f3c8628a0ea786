"""A small backbone for the tests of CUDA graphs, and how many graphs a step of it replays on two GPUs."""

from torch import nn

from models import Backbone

ALL = 2 * 7  # on each GPU: the replica's forward, backward and update, and the branch's four
BUT_THE_BACKBONE = ALL - 2 * 2


def small(feature_dim, *middle):
    layers = [nn.Conv2d(3, 4, 3, 2, bias=False), nn.BatchNorm2d(4), *middle, nn.Dropout(0.1), nn.AdaptiveAvgPool2d(2)]
    return Backbone(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, feature_dim, bias=False)), nn.BatchNorm1d(feature_dim)
    )


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0

    def forward(self, x):
        return self.function(self, x)
