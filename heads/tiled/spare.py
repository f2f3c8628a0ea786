"""Memory that a step leaves unused. Kept in it, a branch's probabilities save the fourth matrix product."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from ..branch import Branch

# What is left is for fragmentation, and for what CUDA's libraries allocate by themselves.
SHARE, LEFT_ON_A_GPU = 0.75, 256 * 2**20
_CGROUP_FILES = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}


def spare_for(branches: Iterable[Branch]) -> dict[Branch, int]:
    """The bytes that each may take, of those that can use any. Ask when a whole step has had its peak."""
    wanting = [each for each in branches if each.engine.workspace and each.engine.workspace.could_keep_more]
    sharing = Counter(branch.device for branch in wanting)
    spare = {device: _on_gpu(device) if device.type == "cuda" else _on_host() for device in sharing}
    return {each: int(SHARE * spare[each.device] / sharing[each.device]) for each in wanting if spare[each.device] > 0}


def most_for_pytorch(device: torch.device) -> int:
    """What its allocator could hold of that GPU's memory, beside what other programs hold now."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed)


def _on_gpu(device: torch.device) -> int:
    return most_for_pytorch(device) - torch.cuda.max_memory_reserved(device) - LEFT_ON_A_GPU


def _on_host() -> int:
    """Only Linux says. A host that runs out kills the process, so a container's or a job's limit counts too."""
    if not os.path.exists("/proc/meminfo"):
        return 0
    available = min([_field("/proc/meminfo", "MemAvailable"), *_room_in_cgroups()])
    below_the_peak = _field("/proc/self/status", "VmHWM") - _field("/proc/self/status", "VmRSS")
    return available // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - below_the_peak


def _field(file: str, name: str) -> int:
    return 1024 * int(Path(file).read_text().partition(f"{name}:")[2].split()[0])


def _room_in_cgroups() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:  # those of version 2, and of version 1
            continue
        for folder in (Path(group), *Path(group).parents):
            limit, used = (Path(f"/sys/fs/cgroup/{controller}{folder}", name) for name in _CGROUP_FILES[controller])
            if limit.exists() and limit.read_text().strip() != "max":
                yield int(limit.read_text()) - int(used.read_text())
