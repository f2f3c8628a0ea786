"""A step that runs out of memory is undone whole, and tried again in more micro-batches."""

import gc
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from models.replay import Rewind
from utils.distributed.cluster import Cluster
from utils.errors import UserError, is_out_of_memory, may_be_out_of_memory

from .components import Components


class _ElsewhereOutOfMemory(Exception):
    """Another node ran out."""


class MemoryGuard:
    """Nodes agree twice in each try: when the backbone's forward pass is done, and when its backward pass is.

    In between they exchange tensors. A node that failed there would leave the others waiting, so that ends the run.
    """

    def __init__(self, components: Components, cluster: Cluster, batch_size: int) -> None:
        self._components, self._cluster, self._batch_size = components, cluster, batch_size
        self._exchanging = False
        self._complaint, self._is_certain = "on another node", True

    def retrying(self, forward_and_backward: Callable[[], Tensor], undo: Callable[[], None]) -> Tensor:
        all_replicas = self._components.replicas()
        rewind, pieces_at_first = Rewind(self._components.devices), all_replicas[0].micro_batches
        pieces = pieces_at_first
        while (result := self._try(forward_and_backward)) is None:
            self._drop_the_failed_step()
            undo()
            rewind()
            most = min(each.most_micro_batches(self._batch_size // self._cluster.count) for each in all_replicas)
            if pieces >= most and not self._is_certain:
                raise UserError(
                    f"cuDNN fails even in {most} micro-batches ({self._complaint}): it may not support a layer in "
                    "this --precision, its installation may be broken, or other programs may fill the GPU"
                )
            if pieces >= most:
                raise UserError(
                    f"a step runs out of GPU memory even in {most} micro-batches ({self._complaint}): "
                    "lower --workspace_mib, --image_size or --batch_size, drop --plain_head, or name more --gpus"
                )
            pieces = min(2 * pieces, most)
            for replicas in all_replicas:
                replicas.micro_batches = pieces
        if pieces != pieces_at_first and self._cluster.is_main:
            cause = "a GPU ran out of memory" if self._is_certain else f"cuDNN failed ({self._complaint})"
            message = f"{cause}; going on with --micro_batches {pieces}"
            tqdm.write(f"warning: {message}, and the same global batch", file=sys.stderr)
        return result

    def all_gather(self, rows: Tensor) -> tuple[Tensor, slice]:
        """Every node's rows of the batch, and which of them are this node's. With one process, `rows` itself."""
        nodes = self._cluster.nodes
        if nodes.count > 1 and not self._exchanging:
            self._agree_that_all_fits()
            self._exchanging = True
        mine = nodes.mine(self._batch_size)
        return nodes.gather(rows, self._batch_size), slice(mine.start, mine.stop) if nodes.count > 1 else slice(None)

    def exchanges_are_over(self) -> None:
        self._exchanging = False

    def _try(self, forward_and_backward: Callable[[], Tensor]) -> Tensor | None:
        """None if memory ran out. The failed step's tensors live until this returns."""
        try:
            result = forward_and_backward()
            self._agree_that_all_fits()
        except RuntimeError as error:
            if not may_be_out_of_memory(error):
                raise
            self._complaint, self._is_certain = str(error).split(". ")[0], is_out_of_memory(error)
            if self._exchanging:
                raise UserError("the loss ran out of GPU memory: resume with more --micro_batches") from None
            self._cluster.anyone(True)
            return None
        except _ElsewhereOutOfMemory:
            return None
        return result

    def _agree_that_all_fits(self) -> None:
        """What comes next can't be undone, so first take and free as much as it will allocate."""
        for branch in (branch for head in self._components.heads() for branch in head.am_branches):
            if branch.device.type == "cuda":
                batch_tensors = 12 * self._batch_size * branch.sub_centers * 4 * branch.weight.shape[1]
                passing = branch.engine.workspace.passing_bytes if branch.engine.workspace else 0
                torch.empty(batch_tensors + passing, dtype=torch.uint8, device=branch.device)
        if self._cluster.anyone(False):
            raise _ElsewhereOutOfMemory

    def _drop_the_failed_step(self) -> None:
        gc.collect()  # an error that crossed threads holds its frames in a cycle
        for device in set(self._components.devices):  # other GPUs' autograd threads may still be writing gradients
            (torch.zeros((), device=device, requires_grad=True) * 1).backward()
        self._components.drop_graphs()
        gc.collect()
        torch.cuda.empty_cache()  # blocks cut for the large pieces would fragment the small ones
