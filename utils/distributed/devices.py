"""From `--gpus` to devices."""

import os
import random

import numpy as np
import torch

from heads import Nodes
from utils.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_gpus() -> str:
    return ",".join(map(str, range(_visible_gpus()))) or "cpu"


def _visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def parse_devices(gpus: str | None, cpu_stands_in: bool = False) -> list[torch.device]:
    """With `cpu_stands_in`, a machine that has no GPU at all runs the same shards on its CPU."""
    visible, gpus = _visible_gpus(), gpus or default_gpus()
    names = [name.strip() for name in gpus.split(",")]
    if set(names) == {"cpu"}:
        return [torch.device("cpu")] * len(_this_process_share(names, gpus))
    if not all(name.isdecimal() for name in names):
        raise UserError(f"--gpus {gpus}: give GPU indices, such as 0,1,2,3, or only CPUs, such as cpu,cpu")
    on_cpu = ",".join(["cpu"] * len(names))
    if visible == 0 and cpu_stands_in:
        banner = f"NO GPU FOUND: the {len(names)} shards of --gpus {gpus} run on the CPU, as with --gpus {on_cpu}"
        print("=" * len(banner), banner, "=" * len(banner), sep="\n")
        return parse_devices(on_cpu)
    if visible == 0:
        raise UserError(f"--gpus {gpus}: PyTorch sees no GPU; to run on the CPU all the same, pass --gpus {on_cpu}")
    if max(map(int, names)) >= visible:
        raise UserError(f"--gpus {gpus}: choose from 0 to {visible - 1}, which count the GPUs in CUDA_VISIBLE_DEVICES")
    return [torch.device("cuda", int(name)) for name in _this_process_share(names, gpus)]


def _this_process_share(names: list[str], gpus: str) -> list[str]:
    """Under `torchrun --nproc_per_node N`, a node's processes divide its devices."""
    processes, rank = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    if names == ["cpu"]:
        return names
    if len(names) % processes:
        raise UserError(f"--gpus {gpus}: name a multiple of --nproc_per_node {processes} devices")
    share = len(names) // processes
    return names[rank * share : (rank + 1) * share]


def prepare_devices(devices: list[torch.device], precision: str) -> None:
    if devices[0].type != "cuda":
        return
    torch.cuda.set_device(devices[0])  # or pinned memory, for one, would open a context on GPU 0
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = True  # code that reads this flag raises if only fp32_precision is set
    for device in devices:
        if precision == "bf16" and torch.cuda.get_device_capability(device)[0] < 8:
            raise UserError(f"--precision bf16: {torch.cuda.get_device_name(device)} has no bf16; use --precision fp16")


def seed_devices(devices: list[torch.device], seed: int, nodes: Nodes) -> None:
    """A stream of its own for each, or all replicas would drop the same units and all shards sample alike."""
    first = (seed * nodes.count + nodes.rank) * (len(devices) + 1)
    torch.default_generator.manual_seed(first + 1)
    for position, device in enumerate(devices):
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(first + 2 + position)


def seed_python(seed: int, step: int) -> None:
    """Python's and NumPy's generators start anew in each step. So they resume exactly, and agree on all nodes."""
    random.seed(f"step {step} of seed {seed}")
    np.random.seed([seed, step])


def autocast(devices: list[torch.device], precision: str) -> torch.autocast:
    """Reusable: `with mixed_precision:` in each step."""
    enabled = precision != "fp32"
    return torch.autocast(devices[0].type, DTYPES[precision] if enabled else None, enabled=enabled)
