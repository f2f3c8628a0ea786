"""What the head will take on each device, worked out before any of it is allocated."""

import math
import os
from collections import Counter
from dataclasses import replace

import torch

from utils.config.options import Options
from utils.errors import UserError


def size_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def shard_bytes(options: Options, num_classes: int, shards: int) -> tuple[int, int]:
    """The largest shard's weights with their optimiser state, and at most how much it works in."""
    rows = math.ceil(num_classes / shards) * options.sub_centers
    momentum = 2 if options.momentum_dtype == "bf16" else 4
    state = momentum + 4 if options.optimizer != "sgd" else momentum * (options.momentum > 0)
    workspace = min(int(options.workspace_mib * 2**20), rows * 4 * (13 * options.batch_size + 7 * options.feature_dim))
    plain_path = rows * 4 * (6 * options.batch_size + 3 * options.feature_dim) * options.plain_head
    return rows * options.feature_dim * ((2 if options.center_dtype == "bf16" else 4) + state), workspace + plain_path


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def require_room_for_head(options: Options, num_classes: int, devices: list[torch.device], shards: int) -> None:
    """`devices` hold this process's shards, of `shards` in all. The error lists what would fit."""
    for device, sharing in Counter(devices).items():
        room = free_bytes(device) // sharing
        needed = sum(shard_bytes(options, num_classes, shards))
        if needed > room:
            ways = ", or ".join(_what_would_fit(options, num_classes, shards, room, device)) or "fewer classes"
            shortage = f"{size_text(needed)} a shard on {device}, which has room for {size_text(room)}"
            raise UserError(f"the head of {num_classes:,} classes needs {shortage}; it would fit with {ways}")


def _what_would_fit(options: Options, num_classes: int, shards: int, room: int, device: torch.device) -> list[str]:
    def fits(shards: int, **changes: object) -> bool:
        return sum(shard_bytes(replace(options, **changes), num_classes, shards)) <= room  # type: ignore[arg-type]

    ways = []
    if device.type == "cuda" and (enough := next((n for n in range(shards + 1, 4097) if fits(n)), None)):
        ways.append(f"{enough} GPUs" + " and --model_parallel" * (not options.model_parallel))
    if fits(shards, momentum_dtype="bf16"):
        ways.append("--momentum_dtype bf16")
    if fits(shards, center_dtype="bf16"):
        ways.append("--center_dtype bf16")
    if not any("bf16" in way for way in ways) and fits(shards, center_dtype="bf16", momentum_dtype="bf16"):
        ways.append("--center_dtype bf16 --momentum_dtype bf16")
    if fits(shards, plain_head=False):
        ways.append("--no_plain_head")
    if fits(shards, workspace_mib=32):
        ways.append("--workspace_mib 32")
    if smaller := next(
        (d for d in range((options.feature_dim - 1) // 8 * 8, 0, -8) if fits(shards, feature_dim=d)), None
    ):
        ways.append(f"--feature_dim {smaller}")
    return ways
