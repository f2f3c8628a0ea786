"""How a timm model cuts an image into patches: the sizes that it covers, and its positions for another size."""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from utils.errors import UserError

from .backbone import Backbone

Size = tuple[int, int]  # height, width
_POSITIONS = ("pos_embed", "rel_pos", "relative_position_bias")  # parts of the names that timm's models give them


def grid_of(size: Sequence[int], patch: Sequence[int], stride: Sequence[int]) -> Size:
    """Rows and columns of patches."""
    return (size[0] - patch[0]) // stride[0] + 1, (size[1] - patch[1]) // stride[1] + 1


def require_whole_patches(backbone: Backbone, size: Size) -> None:
    trunk = timm_model(backbone)
    first = next((layer for layer in trunk.modules() if isinstance(layer, nn.Conv2d)), None) if trunk else None
    if type(first) is not nn.Conv2d or first.padding != (0, 0) or min(first.kernel_size) < 4:  # no patches
        return
    if getattr(getattr(trunk, "patch_embed", None), "dynamic_img_pad", False):
        return
    below, above = [], []
    for side, patch, stride in zip(size, first.kernel_size, first.stride, strict=True):
        below.append(max(patch, side - (side - patch) % stride))
        above.append(max(patch, side + (patch - side) % stride))
    if tuple(below) != size:
        nearest = " or ".join(dict.fromkeys(f"{height}x{width}" for height, width in (below, above)))
        cause = f"patches of {first.kernel_size[0]} pixels, one every {first.stride[0]}, don't cover it exactly"
        raise UserError(f"--image_size {size[0]}x{size[1]}: {cause}, so pixels would be left out; use {nearest}")


def resized_positions(
    backbone: Backbone, weights: Mapping[str, Tensor], size: Size | None, is_published: bool
) -> dict[str, Tensor]:
    """The position embeddings in `weights` that were trained at another image size, resized for the backbone.

    `weights` has the backbone's keys, and `size` is their image size, if it is known. For a file that `is_published`
    by others, timm assumes the model's usual size.
    """
    trunk = timm_model(backbone)
    if trunk is None:
        return {}
    prefix, ours = str(backbone.published[""]), trunk.state_dict()
    theirs = {name: weights[prefix + name] for name in ours if prefix + name in weights}
    names = [name for name in theirs if any(part in name for part in _POSITIONS)]
    # Equal shapes can hide different grids, such as 14x14 and 28x7.
    names = [name for name in names if theirs[name].shape != ours[name].shape or (name == "pos_embed" and is_published)]
    resized: dict[str, Tensor] = {}
    if names:
        with suppress(Exception):  # timm can't resize this model or this grid, so `load_weights` will refuse
            resized = sys.modules[type(trunk).__module__].checkpoint_filter_fn(dict(theirs), trunk)
    resized = {name: resized[name] for name in names if name in resized}
    old_grid = size and _old_grid(trunk, theirs.get("pos_embed"), size)
    if old_grid and old_grid != tuple(trunk.patch_embed.grid_size):  # timm would take it for a square
        from timm.layers import resample_abs_pos_embed

        grid = trunk.patch_embed.grid_size
        others = trunk.pos_embed.shape[1] - math.prod(grid)  # such as a class token
        resized["pos_embed"] = resample_abs_pos_embed(theirs["pos_embed"], grid, old_grid, others)
    changed = [name for name, value in resized.items() if value is not theirs[name] and value.shape == ours[name].shape]
    return {prefix + name: resized[name] for name in changed}


def require_known_grid(backbone: Backbone, weights: Mapping[str, Tensor], size: Size | None, source: str) -> None:
    """A row of positions doesn't show its grid. Unless `size` does, only one of two likely grids may fit its length."""
    trunk = timm_model(backbone)
    positions = weights.get(f"{backbone.published.get('')}pos_embed")
    if (count := _patches_in(trunk, positions)) is None:
        return
    patch = trunk.patch_embed.patch_size
    likely = {tuple(trunk.patch_embed.grid_size), grid_of(trunk.pretrained_cfg["input_size"][1:], patch, patch)}
    is_known = _old_grid(trunk, positions, size) if size else sum(math.prod(grid) == count for grid in likely) == 1
    if not is_known:
        doubt = f"don't fit images of {size[0]}x{size[1]}" if size else "don't show their rows and columns"
        way_out = "give the size of image that it was trained on, as in --backbone_args trained_size=256x128"
        raise UserError(f"{source} has positions for {count} patches, which {doubt}: {way_out}")


def _old_grid(trunk: Any, positions: Tensor | None, size: Size) -> Size | None:
    """The grid of patches that `positions` had at `size`, with whichever stride."""
    if (count := _patches_in(trunk, positions)) is None:
        return None
    patch = trunk.patch_embed.patch_size
    grids = (grid_of(size, patch, (stride, stride)) for stride in range(max(patch), 0, -1))
    return next((grid for grid in grids if math.prod(grid) == count), None)


def _patches_in(trunk: Any, positions: Tensor | None) -> int | None:
    """The number of patches in a ViT's `positions` [1, tokens, W], and None for any other model's."""
    if positions is None or positions.dim() != 3 or not hasattr(getattr(trunk, "patch_embed", None), "grid_size"):
        return None
    return positions.shape[1] - trunk.pos_embed.shape[1] + math.prod(trunk.patch_embed.grid_size)


def timm_model(backbone: Backbone) -> Any:
    """The timm model inside the backbone, or None."""
    path = (backbone.published.get("") or "").rstrip(".")
    trunk = dict(backbone.named_modules()).get(path)
    return trunk if hasattr(trunk, "pretrained_cfg") else None
