"""One shard of the last layer: a contiguous range of classes on one device."""

from collections.abc import Generator

import torch
from torch import Tensor, nn

from .centers import Centers, initial_centers
from .negatives import NegativeLogits
from .reduction import summarize
from .tiled.engine import Engine
from .tiled.gradients import stand_in
from .tiled.tile_math import best_sub_center, row_norms


class Branch(nn.Module):
    """Its methods take `scaled_features` [B, D]: features scaled so that a product with a centre is a logit.

    `centers` is what the method of that name gave. `target_index` [B] is the labels, counted from this branch's first
    class. Most lie outside it. A parameter or buffer that you add must have a row for each class, so that it can be cut
    into other shards.
    """

    def __init__(
        self,
        classes: range,
        feature_dim: int,
        device: torch.device,
        seed: int,
        engine: Engine,
        *,
        sub_centers: int,
        normalize: bool,
        dtype: torch.dtype,
        std: float,
    ) -> None:
        super().__init__()
        self.classes, self.sub_centers, self.normalize = classes, sub_centers, normalize
        self.engine = engine  # the tiled path's memory, and the gradient that waits for the optimiser
        rows = range(classes.start * sub_centers, classes.stop * sub_centers)
        self.weight = Centers(initial_centers(rows, feature_dim, std, seed, device, dtype))  # [classes * K, D]

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.weight.dtype, torch.float32)

    def centers(self) -> Tensor:
        """[classes * K, D], asked for once a batch. Anything derived from `weight` gives it a dense gradient."""
        return self.weight

    def target_logits(self, scaled_features: Tensor, target_index: Tensor, centers: Tensor, tiled: bool) -> Tensor:
        """[B] each sample's target logit before the margin, never in half precision. 0 for other shards' classes."""
        own, is_here = target_centers(centers, target_index, self.sub_centers)  # [B, K, D]
        if tiled and self._defers(centers):
            own = stand_in(own.detach(), target_index, self.engine.pending.targets)
        products = (own * scaled_features[:, None]).sum(2, keepdim=True)
        if self.normalize:
            products = products / row_norms(own)
        return best_sub_center(products.view(-1, 1), self.sub_centers).view(-1) * is_here

    def sweep(
        self,
        scaled_features: Tensor,
        target_index: Tensor,
        centers: Tensor,
        adjust: NegativeLogits | None,
        rate: float,
        dtype: torch.dtype,
        tiled: bool,
    ) -> Generator[None, None, Tensor]:
        """The pass over the negatives, or a `rate` of them, with products in `dtype`. `in_rounds` runs it.

        It returns the differentiable summary [3, B] that `merge_shards` takes.
        """
        if tiled:
            arguments = scaled_features, target_index, self.normalize, adjust, rate, dtype, self._defers(centers)
            return (yield from self.engine.sweep(centers.contiguous(), *arguments))
        products, is_target = self.products(centers, scaled_features.to(dtype)), self.is_target(target_index)
        hardest = products.detach().masked_fill(is_target, torch.finfo(products.dtype).min).amax(0)
        return summarize(adjust(products) if adjust else products, is_target, hardest)

    def products(self, centers: Tensor, scaled_features: Tensor, rows: slice = slice(None)) -> Tensor:
        """[classes, B], all at once and differentiable. The tiled path does not run this."""
        centers = centers[rows].to(self.compute_dtype)
        if self.normalize:
            centers = centers / row_norms(centers)
        products = centers.to(scaled_features.dtype) @ scaled_features.T
        return best_sub_center(products.to(self.compute_dtype), self.sub_centers)

    def is_target(self, target_index: Tensor) -> Tensor:  # [classes, B]
        return torch.arange(len(self.classes), device=self.device)[:, None] == target_index

    def _defers(self, centers: Tensor) -> bool:
        return centers is self.weight and self.engine.defers(centers)

    def state_by_class(self) -> dict[str, Tensor]:
        """The centres, and whatever else the state dict has. Each is cut into shards along its first dimension."""
        state = self.state_dict(keep_vars=True)
        for name, tensor in state.items():
            if not isinstance(tensor, Tensor) or tensor.shape[:1] not in [(len(self.classes),), self.weight.shape[:1]]:
                raise ValueError(
                    f"{name} of a Branch needs a row for each of the branch's classes, or it can't be saved for "
                    "other shards: give it that shape, or keep it on the head or its margin"
                )
        return state

    def extra_repr(self) -> str:
        return f"classes {self.classes.start} to {self.classes.stop - 1} on {self.device}"


def target_centers(weight: Tensor, target_index: Tensor, sub_centers: int) -> tuple[Tensor, Tensor]:
    """Each sample's target centres [B, K, D], in at least float32, and [B] whether this shard holds that class."""
    by_class = weight.unflatten(0, (-1, sub_centers))
    index = target_index.clamp(0, len(by_class) - 1)
    return by_class.index_select(0, index).to(torch.promote_types(weight.dtype, torch.float32)), index == target_index
