"""A step that runs out of memory is undone whole, and tried again in more micro-batches."""

import gc
import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from models.replay import random_states, set_random_states
from utils.distributed.cluster import Cluster
from utils.errors import UserError, is_out_of_memory

from .learner import Learner
from .nonfinite import RunningState

_Result = TypeVar("_Result")


class _ElsewhereOutOfMemory(Exception):
    """Another node ran out."""


class MemoryGuard:
    """Nodes agree twice in each try: when the backbone's forward pass is done, and when its backward pass is."""

    def __init__(self, learner: Learner, running_state: RunningState, cluster: Cluster, batch_size: int) -> None:
        self._learner, self._running_state = learner, running_state
        self._cluster, self._batch_size = cluster, batch_size
        self._in_the_head = False  # where nodes exchange tensors, and can't agree to stop
        self._complaint = "on another node"

    def retrying(self, forward_and_backward: Callable[..., _Result], *batch: Tensor) -> _Result:
        replicas = self._learner.replicas
        self._running_state.save()
        randomness, pieces_at_first = random_states(replicas.devices), replicas.micro_batches
        while (result := self._try(forward_and_backward, batch)) is None:
            self._undo()
            set_random_states(replicas.devices, randomness)
            most = replicas.most_micro_batches(self._batch_size // self._cluster.count)
            if replicas.micro_batches >= most:
                raise UserError(
                    f"a step runs out of GPU memory even in {most} micro-batches ({self._complaint}): "
                    "lower --workspace_mib, --image_size or --batch_size, drop --plain_head, or name more --gpus"
                )
            replicas.micro_batches = min(2 * replicas.micro_batches, most)
        if replicas.micro_batches != pieces_at_first and self._cluster.is_main:
            message = f"a GPU ran out of memory; going on with --micro_batches {replicas.micro_batches}"
            tqdm.write(f"warning: {message}, and the same global batch", file=sys.stderr)
        return result

    def whole_batch(self, rows: Tensor) -> Tensor:
        """Every node's rows of the batch. With one process, `rows` itself."""
        if self._cluster.count > 1 and not self._in_the_head:
            self._agree_that_all_fits()
            self._in_the_head = True
        if self._cluster.count > 1 and rows.requires_grad:
            rows.register_hook(lambda _: setattr(self, "_in_the_head", False))
        return self._cluster.whole_batch(rows, self._batch_size, self._learner.replicas.devices[0])

    def _try(self, forward_and_backward: Callable[..., _Result], batch: tuple[Tensor, ...]) -> _Result | None:
        """None if memory ran out. The failed step's tensors live until this returns."""
        try:
            result = forward_and_backward(*batch)
            self._agree_that_all_fits()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._complaint = str(error).split(". ")[0]
            if self._in_the_head:
                raise UserError("the head ran out of GPU memory: resume with more --micro_batches") from None
            self._cluster.anyone(True)
            return None
        except _ElsewhereOutOfMemory:
            return None
        return result

    def _agree_that_all_fits(self) -> None:
        """What comes next can't be undone, so first take and free as much as it will allocate."""
        head = self._learner.head
        for branch in head.am_branches:
            if branch.device.type == "cuda":
                batch_tensors = 12 * self._batch_size * branch.sub_centers * branch.weight[0].nbytes
                passing = branch.workspace.passing_bytes if branch.workspace else 0
                torch.empty(batch_tensors + passing, dtype=torch.uint8, device=branch.device)
        if self._cluster.anyone(False):
            raise _ElsewhereOutOfMemory

    def _undo(self) -> None:
        replicas = self._learner.replicas
        replicas.clear()
        gc.collect()  # an error that crossed threads holds its frames in a cycle
        for device in set(replicas.devices):  # other GPUs' autograd threads may still be writing gradients
            (torch.zeros((), device=device, requires_grad=True) * 1).backward()
        replicas.clear()
        self._learner.head_optimizer.zero_grad()
        self._running_state.restore()
        torch.cuda.empty_cache()  # blocks cut for the large pieces would fragment the small ones
