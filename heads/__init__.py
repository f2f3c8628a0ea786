"""The sharded classification head. It imports only torch, so the folder can be copied anywhere."""

from .branch import Branch
from .head import HeadOutput, ShardedHead
from .links import Nodes, move
from .losses import MARGINS, Margin, Targets, batch_hard_triplet, make_margin, margins_by_size, register
from .optimizers import HeadAdam, HeadAdamW, HeadSGD, LossScale
from .reduction import parallel_cross_entropy

__all__ = [
    "MARGINS",
    "Branch",
    "HeadAdam",
    "HeadAdamW",
    "HeadOutput",
    "HeadSGD",
    "LossScale",
    "Margin",
    "Nodes",
    "ShardedHead",
    "Targets",
    "batch_hard_triplet",
    "make_margin",
    "margins_by_size",
    "move",
    "parallel_cross_entropy",
    "register",
]
