"""The same rows of a head, cut into other shards."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .links import move


def take_rows(shards: Sequence[Tensor], rows: range, device: torch.device) -> Tensor:
    """Those rows of the shards laid end to end."""
    starts = accumulate(map(len, shards), initial=0)
    parts = (shard[max(0, rows.start - at) : max(0, rows.stop - at)] for shard, at in zip(shards, starts, strict=False))
    return torch.cat([move(part, device) for part in parts])


def recut(shards: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """The rows of `shards`, in order, with the lengths and on the devices of `like`."""
    rows = [sum(map(len, each)) for each in (shards, like)]
    if rows[0] != rows[1]:
        raise ValueError(f"the state has {rows[0]} centres, and this head {rows[1]}: give it the same classes")
    stops = accumulate(map(len, like))
    return [
        take_rows(shards, range(stop - len(each), stop), each.device) for each, stop in zip(like, stops, strict=True)
    ]


def recut_optimizer_state(
    state_dict: dict[str, Any], size: int, first: int, by_shard: Sequence[Sequence[Tensor]]
) -> dict[str, Any]:
    """For an optimiser whose first group has `size` parameters, with each shard's from place `first` on."""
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
