"""Everything that learns, and so everything that a checkpoint holds."""

from dataclasses import dataclass

from heads import HeadAdamW, HeadSGD, LossScale, ShardedHead
from models import Replicas

from .optimizers import ReplicaOptimizer


@dataclass
class Learner:
    replicas: Replicas
    head: ShardedHead
    backbone_optimizer: ReplicaOptimizer
    head_optimizer: HeadSGD | HeadAdamW
    loss_scale: LossScale
