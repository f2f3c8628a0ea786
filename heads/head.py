"""The last layer and its loss, with the classes sharded over devices."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .branch import Branch
from .centers import nearest_classes, recut, take_rows
from .links import Nodes, even_ranges, move
from .losses import MagFace, Margin, Softmax, Targets, make_margin
from .memory import use_spare_memory
from .negatives import NegativeLogits
from .reduction import LossTerms, ShardLogits, flag_unknown_labels, merge_shards, sum_shards
from .snapshot import Snapshot
from .tiled.engine import Engine, sample_size
from .tiled.fused import Fused
from .tiled.tile_math import TINY_NORM
from .tiled.tiles import WORKSPACE_MIB, in_rounds


class HeadOutput(NamedTuple):
    """Every field is on the features' device. With the `softmax` loss, cosines are raw products."""

    loss: Tensor
    accuracy: Tensor  # without the margin
    losses: Tensor  # [B], differentiable
    target_cos: Tensor  # [B]
    hardest_negative: Tensor  # [B] the largest cosine to another class


class ShardedHead(nn.Module):
    """`am_branches[i]` holds a range of the classes on `devices[i]`. docs/head.md has the arguments."""

    tiled = True  # False: each branch builds all its logits at once, and none samples

    def forward(self, features: Tensor, labels: Tensor) -> HeadOutput:  # [B, D], [B]
        """The loop over `am_branches`. docs/extend/head.md shows edits to it."""
        branches, first = self.am_branches, self.am_branches[0].device
        rate, dtype = self._rate(), self._product_dtype()
        _require_labels_for(features, labels)
        self._warn_of_low_rate(len(labels))
        with torch.autocast(first.type, enabled=False), self._per_sample_margins(labels):
            scaled_features, norm, scale = self._scale_features(features)  # times a unit centre, it is a logit

            # To every GPU. All copies come before all compute, or the GPUs would take turns.
            copies = [move(scaled_features, branch.device) for branch in branches]  # features.cuda(i)
            shard_labels = [move(labels.long(), branch.device) for branch in branches]  # labels.cuda(i)
            indices = [y - branch.classes.start for branch, y in zip(branches, shard_labels, strict=True)]
            centers = [branch.centers() for branch in branches]
            shards = list(zip(branches, copies, indices, centers, strict=True))

            # The target logits. One shard has each sample's class, and the others give 0.
            by_shard = [branch.target_logits(x, y, w, self.tiled) for branch, x, y, w in shards]
            target_cos = sum_shards(by_shard, first, self.nodes) / scale  # [B]

            # The margin.
            targets = Targets(target_cos, norm, shard_labels[0])
            self._update_margin(targets)
            target_logit = scale * self.margin.target(targets)  # [B]
            adjustment = self._adjustment(targets, scale)  # what it does to the negatives; for most losses, None
            adjustments = self._for_branches(adjustment, self.tiled)

            # Each branch's pass over its negatives, a tile of classes at a time, gives [3, B].
            summaries = in_rounds(
                branch.sweep(x, y, w, adjust, rate, dtype, self.tiled)
                for (branch, x, y, w), adjust in zip(shards, adjustments, strict=True)
            )

            # The reduction.
            negatives, total, hardest = merge_shards(summaries, first, self.nodes)  # [B] each
            losses = self.margin.loss(target_logit, negatives)

            if self.label_smoothing:
                total = total + target_logit
                if self.tiled:  # the tiles counted the target class as one more negative
                    counted = scale * target_cos
                    total = total - (adjustment.copy_on(first)(counted[None])[0] if adjustment else counted)
                classes = sum(sample_size(len(shard), rate, len(labels)) for shard in self._all_shards)
                losses = losses + self.label_smoothing * (target_logit - total / classes)
            penalty = self.margin.penalty(targets)
            if penalty is not None:
                losses = losses + penalty
            losses = flag_unknown_labels(losses, labels, self.num_classes)

            with torch.no_grad():
                cos, hardest = target_cos.detach(), hardest / scale
                accuracy = (cos > hardest).mean(dtype=cos.dtype)
            return HeadOutput(*(move(x, features.device) for x in (losses.mean(), accuracy, losses, cos, hardest)))

    def __init__(
        self,
        feature_dim: int,
        num_classes: int,
        devices: Sequence[str | torch.device],
        *,
        loss: str | Margin = "am",
        margin: float | Tensor | None = None,
        scale: float | None = None,
        label_smoothing: float = 0.0,
        sample_rate: float = 1.0,
        sub_centers: int = 1,
        workspace_mib: float = WORKSPACE_MIB,
        negative_filter: float | None = None,
        center_dtype: torch.dtype | None = None,
        center_std: float = 0.01,
        class_sizes: Tensor | None = None,
        nodes: Nodes | None = None,
        branch_type: type[Branch] = Branch,
    ) -> None:
        super().__init__()
        self.nodes = nodes or Nodes()
        if isinstance(loss, Margin) and (margin is not None or scale is not None):
            raise ValueError("give margin and scale to the Margin itself, not beside it")
        self.margin = loss if isinstance(loss, Margin) else make_margin(loss, margin, scale)
        shards = len(devices) * self.nodes.count
        for holds, complaint in [
            (len(devices) > 0, "devices is empty: name at least one"),
            (num_classes >= shards, f"{num_classes} classes can't fill {shards} shards: use fewer devices"),
            (0 <= label_smoothing < 1, f"label_smoothing must be in [0, 1), not {label_smoothing}"),
            (
                not label_smoothing or type(self.margin).loss is Margin.loss,
                f"{type(self.margin).__name__} replaces the cross-entropy, so it takes no label smoothing: "
                "pass --label_smoothing 0",
            ),
            (0 < sample_rate <= 1, f"sample_rate must be in (0, 1], not {sample_rate}"),
            (min(feature_dim, sub_centers) >= 1, "feature_dim and sub_centers must be at least 1"),
            (center_dtype != torch.float16, "center_dtype can be torch.bfloat16, but float16 has too small a range"),
            (center_std > 0, f"center_std must be positive, not {center_std}"),
            (workspace_mib > 0, f"workspace_mib must be positive, not {workspace_mib}"),
            (negative_filter is None or self.margin.normalize, "negative_filter needs a loss on cosines, such as am"),
            (class_sizes is not None or not self.margin.uses_class_sizes, "this loss needs class_sizes: pass them"),
            (class_sizes is None or len(class_sizes) == num_classes, "class_sizes must have one for each class"),
        ]:
            if not holds:
                raise ValueError(complaint)
        self.feature_dim, self.num_classes, self.sub_centers = feature_dim, num_classes, sub_centers
        self.label_smoothing, self.sample_rate, self.negative_filter = label_smoothing, sample_rate, negative_filter

        self._all_shards = even_ranges(num_classes, shards)
        seed = int(torch.randint(2**31, ()))
        adjusts = self.margin.changes_negatives or negative_filter is not None
        branches = nn.ModuleList(
            branch_type(
                self._all_shards[shard], feature_dim, torch.device(device), seed,
                Engine(sub_centers, adjusts, label_smoothing > 0, int(workspace_mib * 2**20)),
                sub_centers=sub_centers,
                normalize=self.margin.normalize,
                dtype=center_dtype or torch.get_default_dtype(),
                std=center_std,
            )
            for shard, device in zip(self.nodes.mine(shards), devices, strict=True)
        )  # fmt: skip
        self.am_branches = cast(Sequence[Branch], branches)
        if class_sizes is not None:
            self.margin.set_class_sizes(torch.as_tensor(class_sizes, dtype=torch.get_default_dtype(), device="cpu"))
        self.margin.set_num_classes(num_classes, sample_rate)
        margins = self._margin_vector()
        if margins is not None and not margins.requires_grad:  # now, and not in every step
            self.margin.margin = margins.to(self.am_branches[0].device, copy=True)
        self.take_class_margins()

    def plain(self, features: Tensor, labels: Tensor) -> HeadOutput:
        """`forward`, as if `tiled` were False."""
        tiled, self.tiled = self.tiled, False
        try:
            return self(features, labels)
        finally:
            self.tiled = tiled

    def logits(self, features: Tensor, labels: Tensor | None = None) -> list[Tensor]:
        """[B, classes of the shard] on each device, differentiable and never sampled.

        With labels the margin is applied, and moves its state.
        """
        branches, (scaled_features, norm, scale) = self.am_branches, self._scale_features(features)
        copies = [move(scaled_features, branch.device) for branch in branches]
        if labels is None:
            return [branch.products(branch.centers(), x).T for branch, x in zip(branches, copies, strict=True)]
        _require_labels_for(features, labels)
        shard_labels = [move(labels.long(), branch.device) for branch in branches]
        indices = [y - branch.classes.start for branch, y in zip(branches, shard_labels, strict=True)]
        shards = list(zip(branches, copies, indices, [branch.centers() for branch in branches], strict=True))
        by_shard = [branch.target_logits(x, y, w, tiled=False) for branch, x, y, w in shards]
        targets = Targets(sum_shards(by_shard, norm.device, self.nodes) / scale, norm, shard_labels[0])
        with self._per_sample_margins(labels):
            self._update_margin(targets)
            target_logit = flag_unknown_labels(scale * self.margin.target(targets), labels, self.num_classes)
            adjustments = self._for_branches(self._adjustment(targets, scale), tiled=False)
            penalty = self.margin.penalty(targets)
        target_logit = self.nodes.share(target_logit)
        target_logits, logits = [move(target_logit, branch.device) for branch in branches], ShardLogits()
        for (branch, x, y, w), adjust, own in zip(shards, adjustments, target_logits, strict=True):
            products = branch.products(w, x)  # [classes, B]
            logits.append(torch.where(branch.is_target(y), own, adjust(products) if adjust else products).T)
        loss = self._per_sample_margins(labels)(self.margin.loss)  # which then runs inside that block
        first_class = branches[0].classes.start
        logits.terms = LossTerms(self.num_classes, first_class, self.label_smoothing, penalty, self.nodes, loss)
        return logits

    @torch.no_grad()
    def topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The cosines [B, k] of each feature's nearest classes, best first, and those classes."""
        if not 1 <= k <= self.num_classes:
            raise ValueError(f"k must be from 1 to the {self.num_classes} classes, not {k}")
        scaled_features, _, scale = self._scale_features(features)
        class_bytes = 3 * self.sub_centers * scaled_features.itemsize * sum(scaled_features.shape)
        tile_classes = max(1, self.am_branches[0].engine.workspace_bytes // 2 // class_bytes)
        shards = [
            SimpleNamespace(
                classes=b.classes, sub_centers=b.sub_centers, device=b.device, products=partial(b.products, b.centers())
            )
            for b in self.am_branches
        ]
        products, classes = nearest_classes(scaled_features, shards, k, tile_classes, self.nodes)
        return move((products.T / scale).T, features.device), move(classes, features.device)

    def take_class_margins(self) -> None:
        """Before any batch, a vector as the margin can only be the classes'. That settles it where B equals C."""
        margins = self._margin_vector()
        self.margin.to(self.am_branches[0].device)
        self._has_class_margins = margins is not None
        if margins is not None and margins.shape != (self.num_classes,):
            raise ValueError(f"the margins are {list(margins.shape)}: give one for each of {self.num_classes} classes")

    def reserve(self, batch_size: int, *, plain: bool = False) -> None:
        """Allocate the workspaces now, not in the first step. Call it under the step's autocast."""
        self._batch_size = batch_size
        for branch in self.am_branches:
            if plain or not self.tiled:
                branch.engine.reserve_for_update(branch.weight)
            else:
                branch.engine.reserve(branch.weight, batch_size, self._rate(), self._product_dtype())

    def check_room(self) -> None:
        """After `reserve`: takes and frees what the loss or the update will allocate, so that a lack shows early."""
        for branch in self.am_branches:
            if branch.device.type == "cuda" and (workspace := branch.engine.workspace):
                batch_tensors = 12 * self._batch_size * self.sub_centers * self.feature_dim * 4  # bytes
                torch.empty(batch_tensors + workspace.temporary_bytes, dtype=torch.uint8, device=branch.device)

    def use_spare_memory(self) -> None:
        """Keep the probabilities that `workspace_mib` can't in up to an eighth of each device, which saves time."""
        use_spare_memory(self.am_branches)

    def shard_over(self, nodes: Nodes) -> None:
        """Keep only this process's share of a head that was built whole on each, and has no optimiser yet."""
        shards = len(self.am_branches) * nodes.count
        if self.num_classes < shards:
            raise ValueError(f"{self.num_classes} classes can't fill {shards} shards: use fewer devices")
        self.nodes, self._all_shards = nodes, even_ranges(self.num_classes, shards)
        states = [branch.state_by_class() for branch in self.am_branches]
        wholes = {name: [state[name].detach() for state in states] for name in states[0]}
        for branch, state, shard in zip(self.am_branches, states, nodes.mine(shards), strict=True):
            branch.classes = self._all_shards[shard]
            for name, whole in wholes.items():
                k = sum(map(len, whole)) // self.num_classes  # rows for each class
                state[name].data = take_rows(
                    whole, range(branch.classes.start * k, branch.classes.stop * k), branch.device
                )

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        """Fuse each tile's elementwise work, a margin's `negatives` included, with `torch.compile`."""
        fused = Fused(**options)
        for branch in self.am_branches:
            branch.engine.fused = fused

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for branch in self.am_branches:
            branch.engine.pending.clear()

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float | Tensor, together_with: Iterable[Tensor] = ()) -> Tensor:
        """`torch.nn.utils.clip_grad_norm_` over the head's parameters and those others. It returns their norm.

        That function does not see the gradient that waits for HeadSGD. This one costs another matrix product.
        """
        first = self.am_branches[0].device
        sharded = {parameter for branch in self.am_branches for parameter in branch.parameters()}
        parameters = dict.fromkeys([*self.parameters(), *together_with])  # each once, in a fixed order
        gradients = [p.grad for p in parameters if p.grad is not None and p not in sharded]
        squares = [branch.weight.new_zeros((), dtype=branch.compute_dtype) for branch in self.am_branches]
        for square, branch in zip(squares, self.am_branches, strict=True):
            branch.engine.require_unchanged(branch.weight)
            for _, _, gradient in branch.engine.tile_gradients(branch.weight):
                square += torch.linalg.vector_norm(gradient).square()
            for added in branch.parameters():
                if added is not branch.weight and added.grad is not None:
                    square += torch.linalg.vector_norm(added.grad).square()
        by_shard = self.nodes.gather(torch.stack([move(square, first) for square in squares]), len(self._all_shards))
        norm = (by_shard.sum() + move(torch.nn.utils.get_total_norm(gradients), first).square()).sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for branch in self.am_branches:
            branch.engine.pending.scale(move(factor, branch.device))
        for gradient in [p.grad for p in parameters if p.grad is not None]:
            gradient *= move(factor, gradient.device)
        return norm

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """The state may come from a head with another number of shards."""
        saved = 0
        while f"{prefix}am_branches.{saved}.weight" in state_dict:
            saved += 1
        if saved not in (0, len(self.am_branches)):
            states = [branch.state_by_class() for branch in self.am_branches]
            for name in [name for name in states[0] if f"{prefix}am_branches.0.{name}" in state_dict]:
                shards = [state_dict.pop(f"{prefix}am_branches.{i}.{name}") for i in range(saved)]
                for i, shard in enumerate(recut(shards, [state[name] for state in states])):
                    state_dict[f"{prefix}am_branches.{i}.{name}"] = shard
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _scale_features(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        """Unit features times the scale, on the first device; then the features' norms [B], and the scale."""
        if features.dim() != 2 or features.shape[1] != self.feature_dim:
            raise ValueError(f"features must be [batch, {self.feature_dim}], not {list(features.shape)}")
        first = self.am_branches[0]
        features = move(features, first.device).to(first.compute_dtype)
        norm = torch.linalg.vector_norm(features, dim=1)
        divisor = norm.masked_fill(norm < TINY_NORM, 1)  # a tiny divisor would overflow fp16 gradients
        scale = divisor if self.margin.scale is None else self.margin.scale
        if isinstance(scale, Tensor):
            scale = scale.expand_as(norm).clone()  # `update` may change a running scale in place
        factor = scale / divisor if self.margin.normalize else torch.ones_like(norm) * scale
        return self.nodes.share(features * factor[:, None]), norm, scale

    def _margin_vector(self) -> Tensor | None:
        """None if the margin is one number."""
        margin = self.margin
        if margin.margin is not None and type(margin) in (Softmax, MagFace):
            raise ValueError(f"{type(margin).__name__} has no margin to set: choose another loss, such as arcface")
        if not getattr(margin.margin, "ndim", isinstance(margin.margin, list)) or len(margin.margin) == 1:
            return None
        return torch.as_tensor(margin.margin)

    @contextmanager
    def _per_sample_margins(self, labels: Tensor) -> Iterator[None]:
        """Inside the block, a margin for each class [C] is that of each sample [B]. So any loss can have one."""
        given, first = self._margin_vector(), self.am_branches[0]
        if given is None:
            yield
            return
        if given.shape not in (labels.shape, (self.num_classes,)):
            each = f"each of the {self.num_classes} classes, or of the {len(labels)} samples"
            raise ValueError(f"the margins are {list(given.shape)}: give one for {each}")
        attributes = vars(self.margin)  # where a plain attribute hides a parameter or a buffer too
        plain, margins = attributes.get("margin"), move(given, first.device)
        if len(given) == self.num_classes and (self._has_class_margins or len(given) != len(labels)):
            margins = margins[move(labels.long(), first.device).clamp(0, self.num_classes - 1)]
        elif len(given) == self.num_classes:
            warnings.warn(
                "there are as many samples as classes, so margins that are set during a step count as "
                "the samples'; if they are the classes', index them by the labels",
                stacklevel=1,
            )
        attributes["margin"] = margins.to(first.compute_dtype)
        try:
            yield
        finally:
            attributes["margin"] = plain
            if plain is None:
                del attributes["margin"]

    def _adjustment(self, targets: Targets, scale: Tensor | float) -> NegativeLogits | None:
        """The function from products to the negatives' logits. None leaves them as they are."""
        adjusts = self.margin.changes_negatives or self.negative_filter is not None
        return NegativeLogits(self.margin, targets, scale, self.negative_filter) if adjusts else None

    def _for_branches(self, adjustment: NegativeLogits | None, tiled: bool) -> list[NegativeLogits | None]:
        if adjustment and tiled:
            adjustment = adjustment.for_tiles()
        if adjustment and self.nodes.count > 1:
            adjustment = adjustment.copy(self.nodes.share)
        return [adjustment and adjustment.copy_on(branch.device) for branch in self.am_branches]

    @torch.no_grad()
    def _update_margin(self, batch: Targets) -> None:
        """A batch with NaN or inf leaves the margin's running state as it was, or that would be NaN for good."""
        if not self.training:
            return
        batch = Targets(*(vector.detach() for vector in batch))
        before = Snapshot(lambda: list(self.margin.buffers()))
        self.margin.update(batch)
        if list(self.margin.buffers()):
            before.restore_if((batch.cos @ batch.norm).mul_(0) != 0)  # zero times inf or NaN is NaN

    def _rate(self) -> float:
        return self.sample_rate if self.training and self.tiled else 1.0

    def _product_dtype(self) -> torch.dtype:
        first = self.am_branches[0]
        autocast = torch.is_autocast_enabled(first.device.type) and first.compute_dtype == torch.float32
        return torch.get_autocast_dtype(first.device.type) if autocast else first.compute_dtype

    def _warn_of_low_rate(self, batch_size: int) -> None:
        classes, rate = len(self._all_shards[0]), self._rate()
        asked, taken = sample_size(classes, rate, 0), sample_size(classes, rate, batch_size)
        if taken > asked:
            warnings.warn(
                f"sample_rate {rate} gives a shard {asked} classes, too few for a batch of {batch_size} "
                f"to be sure of its target classes: each shard takes {taken}",
                stacklevel=1,
            )


def _require_labels_for(features: Tensor, labels: Tensor) -> None:
    if labels.shape != features.shape[:1] or labels.is_floating_point():
        raise ValueError(f"labels must be {len(features)} class indices, not {labels.dtype} {list(labels.shape)}")
