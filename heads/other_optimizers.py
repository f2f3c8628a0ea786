"""While a HeadSGD or HeadAdamW is alive the centres get no `.grad`, so another optimiser would skip them unseen."""

from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .tiled.engine import OTHER_OPTIMIZER

HEAD_OPTIMIZERS: WeakSet[Any] = WeakSet()


def _notice_other_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """One that holds a whole model may work beside the head's own. It is refused if that then takes no step."""
    if optimizer in HEAD_OPTIMIZERS:
        return
    for head in [each.head for each in HEAD_OPTIMIZERS]:
        if waiting := [branch for branch in head.am_branches if branch.engine.pending.sweeps]:
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            for branch in waiting:
                if id(branch.weight) in held and held <= set(map(id, head.parameters())):
                    raise RuntimeError(OTHER_OPTIMIZER)
                branch.engine.was_skipped |= id(branch.weight) in held


register_optimizer_step_pre_hook(_notice_other_optimizer)
