"""Backbones, and their replicas on the GPUs. It knows nothing of the data."""

# ruff: noqa: F401
from .backbone import Backbone
from .backbones import face_vit, ir, iresnet, mobilefacenet, resnet, tiny  # they fill the registry
from .ema import MovingAverage
from .outputs import features_of
from .pretrained import Loaded, load_weights, read_tensors, read_weights
from .probe import Probe
from .registry import BACKBONES, build_backbone, register
from .replicas import Replicas
from .weight_file import read_file
