"""The class centres as the rows of one matrix that is cut into shards: making, finding and recutting them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .links import Nodes, move

_BLOCK_ROWS = 4096
_GROUP = 16  # classes


class Centers(nn.Parameter):
    """A parameter whose version also counts the edits made through `.data`, which PyTorch leaves out.

    HeadSGD computes the gradient from the centres as they are at its step, so it must know of any change.
    """

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]


def initial_centers(
    rows: range, feature_dim: int, std: float, seed: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Initial values from N(0, std^2) for `rows` of the whole head, which are the same however it is sharded."""
    centers = torch.empty(len(rows), feature_dim, device=device, dtype=dtype)

    def fill(first: int) -> None:  # each block of rows has a generator of its own
        generator = torch.Generator().manual_seed(seed + first // _BLOCK_ROWS)
        block = torch.empty(_BLOCK_ROWS, feature_dim).normal_(0, std, generator=generator)
        start, stop = max(first, rows.start), min(first + _BLOCK_ROWS, rows.stop)
        centers[start - rows.start : stop - rows.start].copy_(block[start - first : stop - first])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # one thread takes minutes for 50 million
        list(pool.map(fill, range(rows.start - rows.start % _BLOCK_ROWS, rows.stop, _BLOCK_ROWS)))
    return centers


class Shard(Protocol):
    """Some classes on one device."""

    classes: range
    sub_centers: int

    @property
    def device(self) -> torch.device: ...

    def products(self, features: Tensor, rows: slice, /) -> Tensor:
        """The products [classes, B] of the features with the classes whose centres are `rows`."""


def nearest_classes(
    features: Tensor, shards: Sequence[Shard], k: int, tile_classes: int, nodes: Nodes
) -> tuple[Tensor, Tensor]:
    """Each feature's k largest products [B, k] over all shards, and their classes, on the first shard's device.

    With fewer than k classes, the last places hold -inf.
    """
    copies = [move(features, shard.device) for shard in shards]
    products = [x.new_full((len(x), k), -torch.inf) for x in copies]  # each shard's best so far
    classes = [torch.zeros_like(best, dtype=torch.long) for best in products]
    for start in range(0, max(len(shard.classes) for shard in shards), tile_classes):
        for i, shard in enumerate(shards):  # one tile of each in turn, so that all GPUs have work
            if tile := shard.classes[start : start + tile_classes]:
                rows = slice(start * shard.sub_centers, (start + len(tile)) * shard.sub_centers)
                best, places = _contenders(shard.products(copies[i], rows), k)
                products[i], classes[i] = largest([products[i], best], [classes[i], places + tile.start], k)

    def of_all_shards(parts: list[Tensor]) -> list[Tensor]:
        stacked = torch.stack([move(part, shards[0].device) for part in parts])
        return list(nodes.gather(stacked, len(shards) * nodes.count))

    return largest(of_all_shards(products), of_all_shards(classes), k)


def _contenders(products: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A shortlist [B, any] of a tile's products [T, B] that includes each feature's k largest, and its indices.

    The k largest lie in the k groups of classes with the largest maxima, and `amax` is far cheaper than `topk`.
    """
    groups, device = len(products) // _GROUP, products.device
    if groups < 4 * k:
        return products.T.topk(min(k, len(products)))
    maxima = products[: groups * _GROUP].unflatten(0, (groups, _GROUP)).amax(1)  # [groups, B]
    chosen = maxima.T.topk(k, sorted=False).indices  # [B, k]
    places = torch.arange(_GROUP, device=device).add(chosen[:, :, None], alpha=_GROUP).flatten(1)
    if groups * _GROUP < len(products):
        left_over = torch.arange(groups * _GROUP, len(products), device=device)
        places = torch.cat([places, left_over.expand(len(places), -1)], 1)
    return products.T.gather(1, places), places


def largest(products: list[Tensor], classes: list[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Of several sets of candidates [B, any], the k largest products and their classes."""
    best, places = torch.cat(products, 1).topk(k)
    return best, torch.cat(classes, 1).gather(1, places)


def take_rows(shards: Sequence[Tensor], rows: range, device: torch.device) -> Tensor:
    """`torch.cat(shards)[rows]`, without copying the other rows."""
    parts, first = [], 0
    for shard in shards:
        parts.append(move(shard[max(0, rows.start - first) : max(0, rows.stop - first)], device))
        first += len(shard)
    return torch.cat(parts)


def recut(shards: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """The rows of `shards`, in order, with the lengths and on the devices of `like`."""
    saved, wanted = sum(map(len, shards)), sum(map(len, like))
    if saved != wanted:
        raise ValueError(f"the state has {saved} centres, and this head {wanted}: give it the same classes")
    parts, first = [], 0
    for shard in like:
        parts.append(take_rows(shards, range(first, first + len(shard)), shard.device))
        first += len(shard)
    return parts


def recut_optimizer_state(
    state_dict: dict[str, Any], size: int, first: int, by_shard: Sequence[Sequence[Tensor]]
) -> dict[str, Any]:
    """An optimiser's saved state, recut for the shards whose parameters are `by_shard`.

    The optimiser's first group has `size` parameters, and the shards' begin at index `first`.
    """
    groups = [[state_dict["state"].get(key, {}) for key in group["params"]] for group in state_dict["param_groups"]]
    if len(groups[0]) != size:
        per_shard = len(by_shard[0])
        after = size - first - len(by_shard) * per_shard
        of_shards = slice(first, len(groups[0]) - after)
        saved = groups[0][of_shards]
        by_parameter = [_recut_states(saved[i::per_shard], like) for i, like in enumerate(zip(*by_shard, strict=True))]
        groups[0][of_shards] = [state for states in zip(*by_parameter, strict=True) for state in states]
    ends = accumulate(map(len, groups))
    return {
        "state": dict(enumerate(state for group in groups for state in group)),
        "param_groups": [
            settings | {"params": list(range(end - len(group), end))}
            for settings, group, end in zip(state_dict["param_groups"], groups, ends, strict=True)
        ],
    }


def _recut_states(saved: Sequence[dict[str, Tensor]], like: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    """One parameter's optimiser state on each shard."""
    states = [dict[str, Tensor]() for _ in like]
    for name, value in saved[0].items():
        shards = recut([each[name] for each in saved], like) if value.dim() else [value.clone() for _ in like]
        for state, shard in zip(states, shards, strict=True):
            state[name] = shard
    return states
