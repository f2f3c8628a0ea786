"""Backbones, and their replicas on the GPUs. It knows nothing of the data or the head."""

from .backbone import Backbone, BackboneError
from .backbones import iresnet, mobilefacenet, resnet, tiny  # noqa: F401  (they fill the registry)
from .moving_average import MovingAverage
from .pretrained import load_weights, read_weights
from .registry import BACKBONES, build_backbone, register
from .replicas import Replicas

__all__ = [
    "BACKBONES",
    "Backbone",
    "BackboneError",
    "MovingAverage",
    "Replicas",
    "build_backbone",
    "load_weights",
    "read_weights",
    "register",
]
