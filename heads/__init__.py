"""The sharded classification head. It imports only torch, so the folder can be copied anywhere."""

from . import losses as _losses  # noqa: F401  (fills the registry)
from .head import HeadOutput, ShardedHead
from .loss_scale import LossScale
from .margin import MARGINS, Margin, Targets, make_margin, register
from .nodes import Nodes
from .optimizers import HeadAdam, HeadAdamW, HeadSGD
from .reduction import parallel_cross_entropy

__all__ = [
    "MARGINS",
    "HeadAdam",
    "HeadAdamW",
    "HeadOutput",
    "HeadSGD",
    "LossScale",
    "Margin",
    "Nodes",
    "ShardedHead",
    "Targets",
    "make_margin",
    "parallel_cross_entropy",
    "register",
]
