"""One shard of the last layer: a contiguous range of classes on one device."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .centers import initial_centers
from .tiled.fused import Fused
from .tiled.gradients import PendingGradient, SweepFunction, collect
from .tiled.graphed import GraphedBranch
from .tiled.negatives import NegativeLogits
from .tiled.sampling import sample_classes, sample_size, sampling_bytes
from .tiled.sweep import Sweep
from .tiled.tile_math import best_sub_center, row_norms
from .tiled.tiles import Tile
from .tiled.workspace import Job, Workspace

OTHER_OPTIMIZER = (
    "another optimiser holds the head's centres, but their gradient goes to a HeadSGD or HeadAdamW that is still "
    "alive: step that one, or call its detach() before the forward pass"
)


class Branch(nn.Module):
    """Its methods take `scaled_features` [B, D]: features scaled so that a product with a centre is a logit."""

    def __init__(
        self,
        classes: range,
        feature_dim: int,
        device: torch.device,
        seed: int,
        *,
        sub_centers: int,
        normalize: bool,
        adjusts: bool,
        smoothing: bool,
        workspace_bytes: int,
        dtype: torch.dtype,
        std: float,
    ) -> None:
        super().__init__()
        rows = range(classes.start * sub_centers, classes.stop * sub_centers)
        self.weight = nn.Parameter(initial_centers(rows, feature_dim, std, seed, device, dtype))  # [classes * K, D]
        self.classes, self.sub_centers, self.normalize, self.smoothing = classes, sub_centers, normalize, smoothing
        self.uses_autograd = adjusts or sub_centers > 1
        self.workspace_bytes = workspace_bytes
        self.fused: Fused | None = None  # set by `head.compile()`
        self.graphed: GraphedBranch | None = None  # set by the trainer
        self.generator: torch.Generator | None = None  # for sampling, if not the device's own
        self.pending = PendingGradient()
        self.workspace: Workspace | None = None
        self.optimizer: weakref.ref[Any] | None = None  # the HeadSGD or HeadAdamW that takes `pending`
        self.was_skipped = False  # by another optimiser's step, and ours has taken none since

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.weight.dtype, torch.float32)

    def target_logits(self, scaled_features: Tensor, target_index: Tensor, tiled: bool) -> Tensor:
        """[B] each sample's target logit before the margin, never in half precision. 0 for other shards' classes.

        `target_index` [B] is the labels, counted from this branch's first class.
        """
        if not (tiled and self._defers()):
            return self.logits_of_targets(scaled_features, *self.target_centers(target_index))
        if self.graphed and (logits := self.graphed.target_logits(scaled_features, target_index)) is not None:
            return logits
        with torch.no_grad():
            centers, is_here = self.target_centers(target_index)
        centers = collect(centers, target_index, self.pending.targets, self.weight)
        return self.logits_of_targets(scaled_features, centers, is_here)

    def target_centers(self, target_index: Tensor) -> tuple[Tensor, Tensor]:
        """Centres [B, K, D], and [B] whether they really are the sample's target."""
        by_class, index = self.weight.unflatten(0, (-1, self.sub_centers)), target_index.clamp(0, len(self.classes) - 1)
        return by_class.index_select(0, index).to(self.compute_dtype), index == target_index

    def logits_of_targets(self, scaled_features: Tensor, centers: Tensor, is_here: Tensor) -> Tensor:
        products = (centers * scaled_features[:, None]).sum(2, keepdim=True)
        if self.normalize:
            products = products / row_norms(centers)
        return best_sub_center(products.view(-1, 1), self.sub_centers).view(-1) * is_here

    def sweep(
        self,
        scaled_features: Tensor,
        target_index: Tensor,
        adjust: NegativeLogits | None,
        rate: float,
        dtype: torch.dtype,
    ) -> Sweep:
        """This batch's pass over the negatives, with products in `dtype`. Its `forward` has yet to be called."""
        workspace = self.reserve(len(scaled_features), rate, dtype)
        classes: int | Tensor = len(self.classes)
        if workspace.job.classes < len(self.classes):
            classes = sample_classes(target_index, len(self.classes), workspace.job.classes, self.generator)
        sweep = Sweep(
            self.weight.detach(), scaled_features.detach(), target_index, classes, workspace,
            self.normalize, adjust, self.smoothing, self.fused,
            for_features=torch.is_grad_enabled() and scaled_features.requires_grad,
            for_weights=torch.is_grad_enabled() and self.weight.requires_grad,
        )  # fmt: skip
        return (self.graphed and self.graphed.sweep(sweep)) or sweep

    def forward(self, scaled_features: Tensor, sweep: Sweep) -> Tensor:
        """The summary [3, B] of a sweep that has run, differentiable in the features and the weights."""
        sink: Tensor = self.weight
        if deferred := self._defers():
            sink = collect(scaled_features.new_empty(3, len(scaled_features)), sweep, self.pending.sweeps, self.weight)
        return SweepFunction.apply(scaled_features, sink, sweep, deferred)

    def drop_pending(self) -> None:
        self.pending.clear()
        if self.graphed:
            self.graphed.release()

    def products(self, scaled_features: Tensor, rows: slice = slice(None)) -> Tensor:
        """The plain path: [classes, B], all at once and differentiable."""
        centers = self.weight[rows].to(self.compute_dtype)
        if self.normalize:
            centers = centers / row_norms(centers)
        return best_sub_center((centers @ scaled_features.T).to(scaled_features.dtype), self.sub_centers)

    def topk(self, scaled_features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest products [B, k] and their classes. Places that a small shard can't fill hold -inf."""
        scores = scaled_features.new_full((len(scaled_features), k), -torch.inf)
        classes = torch.zeros_like(scores, dtype=torch.long)
        class_bytes = 3 * self.sub_centers * scaled_features.itemsize * sum(scaled_features.shape)
        step = max(1, self.workspace_bytes // 2 // class_bytes)
        for start in range(0, len(self.classes), step):
            rows = slice(start * self.sub_centers, (start + step) * self.sub_centers)
            products = self.products(scaled_features, rows)
            best, where = products.T.topk(min(k, len(products)))
            scores, order = torch.cat([scores, best], 1).topk(k)
            classes = torch.cat([classes, where + self.classes.start + start], 1).gather(1, order)
        return scores, classes

    def tile_gradients(self, pending: PendingGradient) -> Iterator[tuple[Tile, Tensor, Tensor]]:
        """For the optimiser: each tile that has a gradient, with its weights and that gradient."""
        dense = self.weight.grad
        if dense is None and not pending.sweeps:
            return
        workspace = self.reserve_for_update()
        classes = pending.classes(len(self.classes)) if dense is None else len(self.classes)
        for tile, weights, gradient in pending.by_tile(self.weight.detach(), classes, workspace):
            yield tile, weights, gradient if dense is None else gradient.add_(dense[tile.rows])

    def reserve(self, batch_size: int, rate: float, dtype: torch.dtype) -> Workspace:
        classes = sample_size(len(self.classes), rate, batch_size)
        optimizer = self.optimizer() if self.optimizer else None
        stored = {self.weight.dtype, optimizer and optimizer.momentum_dtype} - {None}
        return self._workspace_for(
            batch_size, classes, dtype, classes < len(self.classes) or stored != {self.compute_dtype}
        )

    def reserve_for_update(self) -> Workspace:
        """The workspace of the pending sweeps; or, for a `.grad` alone or batches of several sizes, one for all."""
        sweeps = [sweep for sweep, _ in self.pending.sweeps]
        if len({sweep.workspace.job for sweep in sweeps}) == 1:
            return sweeps[0].workspace
        batch_size = max((len(sweep.scaled_features) for sweep in sweeps), default=1)
        dtypes = [sweep.workspace.job.product_dtype for sweep in sweeps]
        narrowest = min(dtypes, key=lambda dtype: dtype.itemsize, default=self.compute_dtype)
        return self._workspace_for(batch_size, len(self.classes), narrowest, copies_rows=True)

    def _workspace_for(self, batch_size: int, classes: int, dtype: torch.dtype, copies_rows: bool) -> Workspace:
        for_sampling = sampling_bytes(len(self.classes), classes) if classes < len(self.classes) else 0
        job = Job(
            device=self.device,
            classes=classes,
            sub_centers=self.sub_centers,
            batch_size=batch_size,
            feature_dim=self.weight.shape[1],
            compute_dtype=self.compute_dtype,
            product_dtype=dtype,
            budget=max(self.workspace_bytes - for_sampling, self.workspace_bytes // 8),
            copies_rows=copies_rows,
            uses_autograd=self.uses_autograd,
            can_keep=not (self.smoothing and self.uses_autograd),  # that would take a second matrix
            fused=self.fused is not None,
        )
        if self.workspace is None or self.workspace.job != job:
            self.workspace = None  # free the old one first
            with torch.inference_mode(False):  # or training could not write to it afterwards
                self.workspace = Workspace(job)
        return self.workspace

    def _defers(self) -> bool:
        attached = self.optimizer is not None and self.optimizer() is not None
        if attached and self.was_skipped and torch.is_grad_enabled():
            raise RuntimeError(OTHER_OPTIMIZER)
        return attached and self.weight.requires_grad and torch.is_grad_enabled()

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has the weights, but not the optimiser or the step in progress."""
        return self.__dict__ | {"pending": PendingGradient(), "workspace": None, "optimizer": None, "graphed": None}

    def extra_repr(self) -> str:
        return f"classes {self.classes.start} to {self.classes.stop - 1} on {self.device}"
