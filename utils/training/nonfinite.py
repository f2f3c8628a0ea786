"""A step that saw NaN or inf anywhere is skipped everywhere. The GPU decides, so the host never waits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from heads.links import move
from utils.errors import UserError

from .learner import Learner

MOST_SKIPS_IN_A_ROW = 50  # fp16 can need 24 to find its loss scale


class RunningState:
    """What a forward pass moves: BatchNorm's statistics and the margin's buffers."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._saved = [tensor.clone() for tensor in self._tensors()]

    def save(self) -> None:
        for saved, tensor in zip(self._saved, self._tensors(), strict=True):
            saved.copy_(tensor)

    def restore(self) -> None:
        for saved, tensor in zip(self._saved, self._tensors(), strict=True):
            tensor.copy_(saved)

    def restore_if(self, condition: Tensor) -> None:
        conditions = {device: move(condition, device) for device in {saved.device for saved in self._saved}}
        for saved, tensor in zip(self._saved, self._tensors(), strict=True):
            torch.where(conditions[tensor.device], saved, tensor, out=tensor)

    def _tensors(self) -> list[Tensor]:
        """Looked up each time, because a margin may replace a buffer instead of changing it."""
        replicas = self._learner.replicas
        statistics = [] if replicas.freeze_bn else [flat for flats in replicas.statistics for flat in flats]
        return [*statistics, *self._learner.head.margin.buffers()]


class SkipGuard:
    def __init__(self, learner: Learner, running_state: RunningState, clip_grad_norm: float) -> None:
        self._learner, self._running_state, self._clip = learner, running_state, clip_grad_norm
        self._counts = torch.zeros(2, dtype=torch.long, device=learner.replicas.devices[0])  # in all, in a row
        self.grad_norm = torch.zeros(())

    @contextmanager
    def judging(self, loss: Tensor, gradient: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Gives `found_inf` for the optimisers, and what to divide the backbone's gradient by to unscale and clip it.

        All shards' troubles reach the loss or the features' gradient, and all replicas' reach their summed `gradient`.
        """
        loss_scale = self._learner.loss_scale
        self.grad_norm = torch.linalg.vector_norm(gradient) / loss_scale.scale
        margin_gradients = [p.grad.sum() for p in self._learner.head.margin.parameters() if p.grad is not None]
        skip = ~sum(margin_gradients, self.grad_norm + loss.detach()).abs().lt(torch.inf)
        divisor = loss_scale.scale * (self.grad_norm / self._clip).clamp(min=1) if self._clip else loss_scale.scale
        yield skip.float(), divisor
        self._running_state.restore_if(skip)
        loss_scale.update(skip)
        self._counts += skip
        self._counts[1].mul_(skip)

    def skipped(self) -> list[int]:
        """Steps skipped in all, and in a row. This waits for the GPU, and ends a run that only skips."""
        counts = self._counts.tolist()
        if counts[1] >= MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"the last {counts[1]} steps all gave NaN or inf, and were skipped; the last checkpoint is sound: "
                "resume it with a lower --lr, with --clip_grad_norm or with --precision bf16"
            )
        return counts

    def resume(self, counts: list[int]) -> None:
        self._counts.copy_(torch.tensor([counts[0], 0]))
