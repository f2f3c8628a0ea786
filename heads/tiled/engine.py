"""How one branch's tiled work is carried out: its workspace, its sample, and where its gradient goes."""

import math
import weakref
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..negatives import NeedsPlainHead, NegativeLogits
from .fused import Fused
from .gradients import PendingGradient, SweepFunction, stand_in
from .sweep import Sweep
from .tiles import Job, Tile, Workspace

OTHER_OPTIMIZER = (
    "another optimiser holds the head's centres, but their gradient goes to a HeadSGD or HeadAdamW that is still "
    "alive: step that one, or call its detach() before the forward pass"
)


class Engine:
    """`weight` is always its branch's centres [classes * K, D]."""

    def __init__(self, sub_centers: int, adjusts: bool, smoothing: bool, workspace_bytes: int) -> None:
        self.sub_centers, self.adjusts, self.smoothing = sub_centers, adjusts, smoothing
        self.workspace_bytes = workspace_bytes
        self.spare_bytes = 0  # beyond those, for probabilities alone; see heads/memory.py
        self.workspace: Workspace | None = None
        self.fused: Fused | None = None  # set by `head.compile()`
        self.generator: torch.Generator | None = None  # for sampling, if not the device's own
        self.pending = PendingGradient()
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._momentum_dtype: torch.dtype | None = None
        self.missed_by_optimizer = False  # another optimiser has stepped over the centres, and ours has not since

    # Forward

    def sweep(
        self,
        weight: Tensor,
        scaled_features: Tensor,
        target_index: Tensor,
        normalize: bool,
        adjust: NegativeLogits | None,
        rate: float,
        dtype: torch.dtype,
        deferred: bool,
    ) -> Generator[None, None, Tensor]:
        """With `deferred`, the centres' gradient goes to `pending`."""
        workspace = self.reserve(weight, len(scaled_features), rate, dtype)
        num_classes = len(weight) // self.sub_centers
        classes: int | Tensor = num_classes
        if workspace.job.classes < num_classes:
            classes = sample_classes(target_index, num_classes, workspace.job.classes, self.generator)
        sweep = Sweep(
            weight.detach(), scaled_features.detach(), target_index, classes, workspace,
            normalize, adjust, self.smoothing, self.fused,
            for_features=torch.is_grad_enabled() and scaled_features.requires_grad,
            for_weights=torch.is_grad_enabled() and weight.requires_grad,
        )  # fmt: skip
        yield from sweep.forward()
        sink, inputs = weight, adjust.inputs.values() if adjust else ()
        if deferred:
            sweep.weight_version = _version(weight)
            sink = stand_in(torch.empty_like(sweep.summary), sweep, self.pending.sweeps)
        return SweepFunction.apply(scaled_features, sink, sweep, deferred, *inputs)

    def defers(self, weight: Tensor) -> bool:
        """Whether the centres' gradient waits in `pending`, and so no `.grad` is formed."""
        attached = self.optimizer is not None
        if attached and self.missed_by_optimizer and torch.is_grad_enabled():
            raise RuntimeError(OTHER_OPTIMIZER)
        return attached and weight.requires_grad and torch.is_grad_enabled()

    # For the optimiser

    @property
    def optimizer(self) -> Optimizer | None:
        """The HeadSGD or HeadAdamW that takes `pending`, for as long as that is alive."""
        return self._optimizer() if self._optimizer else None

    def attach(self, optimizer: Optimizer, momentum_dtype: torch.dtype | None) -> None:
        self._optimizer, self._momentum_dtype, self.missed_by_optimizer = weakref.ref(optimizer), momentum_dtype, False

    def detach(self) -> None:
        self._optimizer, self.missed_by_optimizer = None, False
        self.pending.clear()

    def require_unchanged(self, weight: Tensor) -> None:
        if any(sweep.weight_version != _version(weight) for sweep, _ in self.pending.sweeps):
            raise NeedsPlainHead(
                "the head's centres have changed between its forward pass and its optimiser's step, which computes "
                "their gradient from them: change them after the step, or use head.plain (--plain_head), which "
                "fills their .grad in the backward pass"
            )

    def tile_gradients(self, weight: Tensor) -> Iterator[tuple[Tile, Tensor, Tensor]]:
        """Each tile that has a gradient, with its weights and that gradient."""
        pending, dense, num_classes = self.pending, weight.grad, len(weight) // self.sub_centers
        if dense is None and pending.is_empty():
            return
        workspace = self.reserve_for_update(weight)
        classes = pending.classes(num_classes) if dense is None else num_classes
        for tile, weights, gradient in pending.by_tile(weight.detach(), classes, workspace):
            yield tile, weights, gradient if dense is None else gradient.add_(dense[tile.rows])

    # Planning the workspace

    def reserve(self, weight: Tensor, batch_size: int, rate: float, dtype: torch.dtype) -> Workspace:
        num_classes = len(weight) // self.sub_centers
        classes = sample_size(num_classes, rate, batch_size)
        copies_rows = classes < num_classes or self._is_narrow(weight)
        return self._workspace_for(weight, batch_size, classes, dtype, copies_rows)

    def reserve_for_update(self, weight: Tensor) -> Workspace:
        """The workspace of the pending sweeps; or, for a `.grad` alone or batches of several sizes, one for all."""
        sweeps = [sweep for sweep, _ in self.pending.sweeps]
        if not sweeps and self.workspace and (self.workspace.job.copies_rows or not self._is_narrow(weight)):
            return self.workspace
        if len({sweep.workspace.job for sweep in sweeps}) == 1:
            return sweeps[0].workspace
        batch_size = max((len(sweep.scaled_features) for sweep in sweeps), default=1)
        dtypes = [sweep.workspace.job.product_dtype for sweep in sweeps]
        narrowest = min(dtypes, key=lambda dtype: dtype.itemsize, default=_compute_dtype(weight))
        return self._workspace_for(weight, batch_size, len(weight) // self.sub_centers, narrowest, copies_rows=True)

    def _is_narrow(self, weight: Tensor) -> bool:
        """Whether the centres or their momentum are stored in bf16."""
        momentum_dtype = self._momentum_dtype if self.optimizer is not None else None
        return {weight.dtype, momentum_dtype or weight.dtype} != {_compute_dtype(weight)}

    def _workspace_for(
        self, weight: Tensor, batch_size: int, classes: int, dtype: torch.dtype, copies_rows: bool
    ) -> Workspace:
        num_classes, uses_autograd = len(weight) // self.sub_centers, self.adjusts or self.sub_centers > 1
        for_sampling = sampling_bytes(num_classes, classes) if classes < num_classes else 0
        job = Job(
            device=weight.device,
            classes=classes,
            sub_centers=self.sub_centers,
            batch_size=batch_size,
            feature_dim=weight.shape[1],
            compute_dtype=_compute_dtype(weight),
            product_dtype=dtype,
            budget=max(self.workspace_bytes - for_sampling, self.workspace_bytes // 8),
            spare=self.spare_bytes,
            copies_rows=copies_rows,
            uses_autograd=uses_autograd,
            can_keep=not (self.smoothing and uses_autograd),  # that would take a second matrix
            fused=self.fused is not None,
        )
        if self.workspace is None or self.workspace.job != job:
            self.workspace = None  # free the old one first
            with torch.inference_mode(False):  # or training could not write to it afterwards
                self.workspace = Workspace(job)
        return self.workspace

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the settings, but not the optimiser or the step in progress."""
        return Engine, (self.sub_centers, self.adjusts, self.smoothing, self.workspace_bytes), {"fused": self.fused}


def _compute_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _version(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), weight._version


def sample_size(num_classes: int, rate: float, batch_size: int) -> int:
    """Never fewer than the batch size: counting the batch's distinct classes would make the host wait."""
    return max(math.ceil(rate * num_classes), min(batch_size, num_classes))


def sampling_bytes(num_classes: int, size: int) -> int:
    return 4 * num_classes + 40 * size  # the scores; then topk's and sort's results


def sample_classes(target_index: Tensor, num_classes: int, size: int, generator: torch.Generator | None) -> Tensor:
    """Partial FC (An et al., 2022): each step meets the batch's target classes and a random share of the rest.

    It gives [size] sorted classes. Those of `target_index` [B] that lie in 0 to num_classes - 1 are among them.
    """
    # The two scores at the ends take other shards' classes.
    scores = torch.rand(num_classes + 2, device=target_index.device, generator=generator)
    scores.index_fill_(0, target_index.clamp(-1, num_classes) + 1, 2.0)
    return scores[1:-1].topk(size, sorted=False).indices.sort().values
