"""How much of a device the head may take for its probabilities. Kept there, they save a fourth matrix product."""

import os
from collections.abc import Sequence

import torch

from .branch import Branch


def device_bytes(device: torch.device) -> int:
    """The most that PyTorch could hold there, beside what other programs hold of a GPU now."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed)


def use_spare_memory(branches: Sequence[Branch]) -> None:
    """Those on one device share an eighth of it, as far as they stay within half of it in all."""
    for device in {branch.device for branch in branches}:
        size, sharing = device_bytes(device), [branch for branch in branches if branch.device == device]
        taken = sum(3 * branch.weight.nbytes + branch.engine.workspace_bytes for branch in sharing)  # as with Adam
        for branch in sharing:
            branch.engine.spare_bytes = max(0, min(size // 8, size // 2 - taken)) // len(sharing)
