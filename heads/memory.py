"""How much memory the head may use to keep its probabilities, which saves computing them again for the update."""

import os
from collections.abc import Sequence

import torch

from .branch import Branch


def device_bytes(device: torch.device) -> int:
    """The most that PyTorch could allocate on the device. On a GPU, that excludes what other programs hold now."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed)


def use_spare_memory(branches: Sequence[Branch]) -> None:
    """Gives the branches on each device up to an eighth of its memory, while the head stays within half of it."""
    for device in {branch.device for branch in branches}:
        size, sharing = device_bytes(device), [branch for branch in branches if branch.device == device]
        taken = sum(3 * branch.weight.nbytes + branch.engine.workspace_bytes for branch in sharing)  # as with Adam
        for branch in sharing:
            branch.engine.spare_bytes = max(0, min(size // 8, size // 2 - taken)) // len(sharing)
