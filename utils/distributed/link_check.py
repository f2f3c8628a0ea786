"""On some machines a copy between GPUs silently delivers zeros, or hangs. Find out before training."""

import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from itertools import combinations, permutations

import torch

from heads.links import all_reduce, move, routes
from utils.errors import UserError

PATIENCE_SECONDS = 120.0  # for each check; NCCL can take a minute to start on a large machine


def check_links(devices: list[torch.device]) -> None:
    """Try every ordered pair and one collective, and set `routes` to avoid what fails."""
    routes.through_host, routes.nccl = set(), True
    gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]
    if len(gpus) < 2:
        return
    print(f"links:      checking copies between {len(gpus)} GPUs", flush=True)
    strangers = [
        f"{a.index}-{b.index}" for a, b in combinations(gpus, 2) if not torch.cuda.can_device_access_peer(a, b)
    ]
    if strangers:
        print(f"note: GPUs {', '.join(strangers)} are not peers, so the driver takes their copies through the host")
    for source, target in permutations(gpus, 2):
        link, check = f"the copy from GPU {source.index} to GPU {target.index}", partial(_copy_arrives, source, target)
        if not _passes(check, link):
            routes.through_host.add(frozenset((source.index, target.index)))
            if not _passes(check, link):
                raise UserError(f"{link} fails even through the host: leave one of them out of --gpus")
            print(f"warning: {link} is broken, so this pair's traffic goes through the host, which is slower")
    routes.nccl = not routes.through_host  # NCCL chooses its own links, and might choose a broken one
    if routes.nccl and not _passes(partial(_sum_arrives, gpus), "NCCL's all_reduce"):
        routes.nccl = False
        print("warning: NCCL's all_reduce is broken here, so gradients are summed by copies, which is slower")


def _fresh_numbers(rows: int) -> torch.Tensor:
    """Never the same twice, or stale memory could pass for a copy. Whole numbers, so that sums are exact."""
    generator = torch.Generator()
    generator.seed()
    return torch.randint(1, 2**16, (rows, 2**16), generator=generator).float()


def _copy_arrives(source: torch.device, target: torch.device) -> bool:
    numbers = _fresh_numbers(1)
    return torch.equal(move(numbers.to(source), target).cpu(), numbers)


def _sum_arrives(gpus: list[torch.device]) -> bool:
    numbers = _fresh_numbers(len(gpus))
    parts = [row.to(gpu) for row, gpu in zip(numbers, gpus, strict=True)]
    all_reduce(parts)
    return all(torch.equal(part.cpu(), numbers.sum(0)) for part in parts)


def _passes(check: Callable[[], bool], what: str) -> bool:
    """A watchdog ends the process if the check hangs: a stuck CUDA call can't be interrupted."""

    def give_up() -> None:
        print(
            f"error: {what} hangs. The usual causes are the IOMMU and PCIe ACS: turn them off in the BIOS or boot "
            "with iommu=pt; for NCCL alone, try NCCL_P2P_DISABLE=1; or leave a GPU out of --gpus",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    watchdog = threading.Timer(PATIENCE_SECONDS, give_up)
    watchdog.start()
    try:
        return check()
    except RuntimeError as error:
        print(f"warning: {what} raised: {str(error).splitlines()[0]}")
        return False
    finally:
        watchdog.cancel()
