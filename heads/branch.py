"""One shard of the last layer: a contiguous range of classes on one device."""

import torch
from torch import Tensor, nn

from .centers import Centers, initial_centers, target_centers
from .negatives import NegativeLogits
from .tiled.engine import Engine
from .tiled.sweep import Sweep
from .tiled.tile_math import best_sub_center, row_norms


class Branch(nn.Module):
    """Its methods take `scaled_features` [B, D]: features scaled so that a product with a centre is a logit.

    `target_index` [B] is the labels, counted from this branch's first class. Most lie outside it.
    A parameter or buffer that you add must have a row for each class, so that it can be cut into other shards.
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

    def target_logits(self, scaled_features: Tensor, target_index: Tensor, tiled: bool = True) -> Tensor:
        """[B] each sample's target logit before the margin, never in half precision. 0 for other shards' classes."""
        if tiled:
            return self.logits_of_targets(scaled_features, *self.engine.target_centers(self.weight, target_index))
        return self.logits_of_targets(scaled_features, *target_centers(self.weight, target_index, self.sub_centers))

    def logits_of_targets(self, scaled_features: Tensor, centers: Tensor, is_here: Tensor) -> Tensor:
        """`centers` [B, K, D] are each sample's own, where `is_here` [B] says that its class is this branch's."""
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
        """This batch's pass over that share of the negatives, with products in `dtype`. It has yet to be run."""
        return self.engine.sweep(self.weight, scaled_features, target_index, self.normalize, adjust, rate, dtype)

    def forward(self, sweep: Sweep) -> Tensor:
        """The summary [3, B] of a sweep that has run, differentiable in its features and the weights."""
        return self.engine.summary(self.weight, sweep)

    def products(self, scaled_features: Tensor, rows: slice = slice(None)) -> Tensor:
        """[classes, B], all at once and differentiable. Only the plain path and the head's `topk` run this."""
        centers = self.weight[rows].to(self.compute_dtype)
        if self.normalize:
            centers = centers / row_norms(centers)
        return best_sub_center((centers @ scaled_features.T).to(scaled_features.dtype), self.sub_centers)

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
