"""A step that goes wrong is undone whole: skipped if it saw NaN or inf, and tried again if it ran out of memory."""

import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from heads import LossScale
from models.replay import Rewind
from utils.cluster import Cluster
from utils.errors import UserError, is_out_of_memory, may_be_out_of_memory

from .components import Components
from .optimizers import Verdict

MOST_SKIPS_IN_A_ROW = 50  # fp16 can need 24 to find its loss scale


class Snapshot:
    """The buffers of every component, as they were before the step."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._saved: list[Tensor] = []
        self.save()

    def save(self) -> None:
        buffers = self._buffers()
        if _layout(buffers) != _layout(self._saved):
            self._saved = [torch.empty_like(buffer) for buffer in buffers]
        _copy(self._saved, buffers)

    def restore(self) -> None:
        _copy(self._matching_buffers(), self._saved)

    @torch.no_grad()
    def restore_if_skipped(self, verdict: Verdict) -> None:
        skipped = {device: verdict.on(device)[0].bool() for device in {saved.device for saved in self._saved}}
        for saved, buffer in zip(self._saved, self._matching_buffers(), strict=True):
            torch.where(skipped[buffer.device], saved, buffer, out=buffer)

    def _buffers(self) -> list[Tensor]:
        """The loss scale is left out, because it must fall when a step is skipped."""
        moving = (component for component in self._components if not isinstance(component.module, LossScale))
        return [buffer for component in moving for buffer in component.buffers()]

    def _matching_buffers(self) -> list[Tensor]:
        buffers = self._buffers()
        if _layout(buffers) != _layout(self._saved):
            raise UserError(
                "a buffer changed its shape or dtype during the step, or a BatchNorm its mode, so the step could not "
                "be undone: give buffers their full size in build(), and switch modes before train_step()"
            )
        return buffers


def _layout(tensors: Sequence[Tensor]) -> list[tuple]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


@torch.no_grad()
def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one launch for each device and dtype."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[target.device, target.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


class Skips(NamedTuple):
    in_all: int
    in_a_row: int
    hopeless: bool  # the latest is not one that a lower loss scale would have prevented


class SkipGuard:
    def __init__(self, device: torch.device, clip_grad_norm: float) -> None:
        self._clip = clip_grad_norm
        self._counts = torch.zeros(2, dtype=torch.long, device=device)  # in all, in a row
        self._latest: tuple[Tensor, LossScale] | None = None

    def judge(self, loss: Tensor, norms: Mapping[str, Tensor | None], loss_scale: LossScale) -> Verdict:
        """`norms` are those of each component's scaled gradient."""
        scale, backbone_norm = loss_scale.scale, norms["backbone"]
        assert backbone_norm is not None
        grad_norm = backbone_norm / scale if loss_scale.enabled else backbone_norm
        total = sum((norm for norm in norms.values() if norm is not None), loss.view(()))
        found_inf = (total * 0).ne_(0)  # zero times inf or NaN is NaN
        clipped_scale = scale * (grad_norm / self._clip).clamp(min=1) if self._clip else scale
        skipped = found_inf.long()
        self._counts += skipped
        self._counts[1].mul_(skipped)
        self._latest = loss, loss_scale
        return Verdict(torch.stack([found_inf.float(), scale, clipped_scale]), grad_norm)

    def counts(self) -> Skips:
        """This waits for the GPU."""
        in_all, in_a_row = self._counts.tolist()
        if not in_a_row or self._latest is None:
            return Skips(in_all, in_a_row, False)
        loss, loss_scale = self._latest
        return Skips(in_all, in_a_row, not (loss_scale.enabled and loss.isfinite() and loss_scale.scale >= 2**-4))

    def resume(self, in_all: int) -> None:
        self._counts.copy_(torch.tensor([in_all, 0]))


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
