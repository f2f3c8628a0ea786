"""A step that goes wrong is undone whole: skipped if it saw NaN or inf, and tried again if it ran out of memory."""

import gc
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from heads import LossScale
from models.replay import Rewind
from utils.cluster import Cluster
from utils.devices import empty_cache
from utils.errors import UserError, first_sentence, is_out_of_memory, may_be_out_of_memory
from utils.messages import warn
from utils.options import Options

from .components import Components
from .optimizers import Verdict
from .plan import warn_of_few_images


class Skips(NamedTuple):
    in_all: int
    in_a_row: int
    hopeless: bool  # the latest is not one that a lower loss scale would have prevented


class SkipGuard:
    """A step that saw NaN or inf anywhere is skipped everywhere. The GPU decides, so the host never waits."""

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


class _ElsewhereOutOfMemory(RuntimeError):
    """Another node ran out."""


class MemoryGuard:
    """Nodes agree twice in each try that all fits: after the backbone's forward pass, and at the end.

    In between they exchange tensors. A node that failed there would leave the others waiting, so that ends the run.
    """

    def __init__(self, components: Components, cluster: Cluster, options: Options) -> None:
        self._components, self._cluster, self._options = components, cluster, options
        self._exchanging = False
        self._complaint, self._is_certain = "on another node", True

    def begin_step(self) -> None:
        self._rewind, self._has_split = Rewind(self._components.devices), False

    def begin_exchanges(self) -> None:
        if self._cluster.count > 1:
            self._agree_that_all_fits()
            self._exchanging = True

    def end_exchanges(self) -> None:
        self._exchanging = False

    def confirm_fit(self) -> None:
        """The end of a try. What follows can't be undone."""
        self._agree_that_all_fits()
        if self._has_split and self._cluster.is_main:
            cause = "a GPU ran out of memory" if self._is_certain else f"cuDNN failed ({self._complaint})"
            pieces = self._components.replicas()[0].micro_batches
            warn(f"{cause}; going on with --micro_batches {pieces}, and the same global batch")
            warn_of_few_images(self._components.replicas()[0], self._options)

    def can_retry(self, error: RuntimeError) -> bool:
        """Whether less memory might mend it. If so, the other nodes are told to try again too."""
        if isinstance(error, _ElsewhereOutOfMemory):
            return True
        if not may_be_out_of_memory(error):
            return False
        self._complaint, self._is_certain = first_sentence(error), is_out_of_memory(error)
        if self._exchanging:
            raise UserError("the loss ran out of GPU memory: resume with more --micro_batches") from None
        self._cluster.anyone(True)
        return True

    def undo_and_make_room(self) -> None:
        """Call it after the `except` block, which keeps the failed try's tensors alive."""
        self._free_the_failed_try()
        self._components.restore_buffers()
        self._rewind()

        all_replicas = self._components.replicas()
        pieces = all_replicas[0].micro_batches
        most = min(each.most_micro_batches(self._options.batch_size // self._cluster.count) for each in all_replicas)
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
        for replicas in all_replicas:
            replicas.micro_batches = min(2 * pieces, most)
        self._has_split = True

    def _agree_that_all_fits(self) -> None:
        """What comes next can't be undone, so first take and free as much as it will allocate."""
        for head in self._components.heads():
            for branch in head.am_branches:
                if branch.device.type == "cuda":
                    batch_tensors = 12 * self._options.batch_size * branch.sub_centers * 4 * branch.weight.shape[1]
                    passing = branch.engine.workspace.passing_bytes if branch.engine.workspace else 0
                    torch.empty(batch_tensors + passing, dtype=torch.uint8, device=branch.device)
        if self._cluster.anyone(False):
            raise _ElsewhereOutOfMemory

    def _free_the_failed_try(self) -> None:
        gc.collect()  # an error that crossed threads holds its frames in a cycle
        for device in set(self._components.devices):  # other GPUs' autograd threads may still be writing gradients
            (torch.zeros((), device=device, requires_grad=True) * 1).backward()
        self._components.free_memory()
        empty_cache()  # blocks cut for the large pieces would fragment the small ones
