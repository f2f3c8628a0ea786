"""A step that saw NaN or inf anywhere is skipped everywhere. The GPU decides, so the host never waits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heads import LossScale
from utils.errors import UserError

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
