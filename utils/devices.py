"""From `--gpus` to devices that are ready to train: usable, and with their links checked."""

import gc
import math
import os
import re
import shutil
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import combinations, permutations
from pathlib import Path

import torch

from data import Workers
from heads.links import all_reduce, move, routes, wait_for_gpus
from utils.errors import UserError, first_sentence, print_error
from utils.messages import note, warn
from utils.options import DTYPES

_NO_GPU = ("no NVIDIA driver", "No CUDA GPUs", "No HIP GPUs")  # PyTorch raises the same class for a GPU that fails
_OLDER_BUILD = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"

PATIENCE_SECONDS = 120.0  # for each check; NCCL can take a minute to start on a large machine


def default_gpus() -> str:
    return ",".join(map(str, range(_visible_gpus()))) or "cpu"


def _visible_gpus() -> int:
    """A GPU that this build of PyTorch can't use is an error: the run must not go to the CPU in its place."""
    with warnings.catch_warnings(action="ignore"):  # the message below says more
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    if torch.version.cuda is None and torch.version.hip is None:
        if os.path.exists("/proc/driver/nvidia/version"):
            raise UserError(f"this machine has an NVIDIA driver, but torch {torch.__version__} has no CUDA: "
                            "install a CUDA build from pytorch.org, or pass --gpus cpu")  # fmt: skip
        return 0
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if not any(words in str(error) for words in _NO_GPU):
            raise UserError(
                f"CUDA can't start ({' '.join(str(error).split())}): see nvidia-smi, or pass --gpus cpu. If the driver "
                f"is too old for CUDA {torch.version.cuda}, update it, or install a CUDA 12 build: {_OLDER_BUILD}"
            ) from None
    return 0


def parse_devices(gpus: str | None, cpu_stands_in: bool = False) -> list[torch.device]:
    """With `cpu_stands_in`, a machine that has no GPU at all runs the same shards on its CPU."""
    gpus = gpus or default_gpus()
    names = [name.strip() for name in gpus.split(",")]
    if set(names) == {"cpu"}:
        return [torch.device("cpu")] * len(_this_process_share(names, gpus))
    if not all(name.isdecimal() for name in names):
        raise UserError(f"--gpus {gpus}: give GPU indices, such as 0,1,2,3, or only CPUs, such as cpu,cpu")
    visible, on_cpu = _visible_gpus(), ",".join(["cpu"] * len(names))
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
    """For a script, which has the process to itself."""
    if devices[0].type != "cuda":
        return
    empty_cache()  # an earlier trainer of this process may still hold memory, as in a sweep over options
    torch.cuda.set_device(devices[0])  # or pinned memory, for one, would open a context on GPU 0
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = True  # code that reads this flag raises if only fp32_precision is set
    require_usable(devices, precision)


def empty_cache() -> None:
    """Give CUDA back all memory that no tensor needs."""
    gc.collect()
    wait_for_gpus()
    torch.cuda.empty_cache()


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """For matrix products. PyTorch has an older and a newer flag, and reading the older raises if they disagree."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.allow_tf32 = allowed  # which sets both
    try:
        yield
    finally:
        matmul.allow_tf32 = before == "tf32"
        matmul.fp32_precision = before


def require_usable(devices: list[torch.device], precision: str) -> None:
    for device in devices:
        if device.type != "cuda":
            continue
        if precision == "bf16" and torch.cuda.get_device_capability(device)[0] < 8:
            raise UserError(f"--precision bf16: {torch.cuda.get_device_name(device)} has no bf16; use --precision fp16")
        _require_kernels(device)


def _require_kernels(device: torch.device) -> None:
    """Kernels serve GPUs of their own major version that are no older, and PTX code any newer GPU."""
    have = torch.cuda.get_device_capability(device)
    built = [
        (kind, divmod(int(n), 10))
        for kind, n in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    if built and not any(version <= have and (kind == "compute" or version[0] == have[0]) for kind, version in built):
        is_older = have < min(version for _, version in built)
        way_out = _OLDER_BUILD if is_older else "install a newer build from pytorch.org"
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, of compute "
            f"capability {have[0]}.{have[1]}: {way_out}"
        )


def loader_workers(
    count: int | None, devices: list[torch.device], start_method: str | None = None, batch_bytes: int = 0
) -> Workers:
    """Without a `count`, it follows the GPUs, this process's share of the cores, and the room for their batches."""
    cores = usable_cores()
    if count is None:
        count = 4 * len(set(devices))
        if batch_bytes and os.path.isdir("/dev/shm"):  # each worker has two batches waiting there, and makes a third
            count = min(count, shutil.disk_usage("/dev/shm").free // (3 * batch_bytes))
        count, cores = max(8, count), max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return Workers(max(0, min(count, cores)), start_method, pin_memory=devices[0].type == "cuda")


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """A job scheduler limits them by affinity, and a container by a quota of time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    files = [cgroups / name for name in ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    words = [word for file in files if file.exists() for word in file.read_text().split()]  # the quota, and its period
    if len(words) == 2 and words[0].isdecimal():
        return min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def autocast(devices: list[torch.device], precision: str) -> torch.autocast:
    """Reusable: `with mixed_precision:` in each step."""
    enabled = precision != "fp32"
    return torch.autocast(devices[0].type, DTYPES[precision] if enabled else None, enabled=enabled)


def check_links(devices: list[torch.device]) -> None:
    """On some machines a copy between GPUs silently delivers zeros, or hangs.

    So try every ordered pair and one collective before training, and set `routes` to avoid what fails.
    """
    routes.through_host, routes.nccl = set(), True
    gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]
    if len(gpus) < 2:
        return
    print(f"links:      checking copies between {len(gpus)} GPUs", flush=True)
    strangers = [
        f"{a.index}-{b.index}" for a, b in combinations(gpus, 2) if not torch.cuda.can_device_access_peer(a, b)
    ]
    if strangers:
        note(f"GPUs {', '.join(strangers)} are not peers, so the driver takes their copies through the host")
    for source, target in permutations(gpus, 2):
        link, check = f"the copy from GPU {source.index} to GPU {target.index}", partial(_copy_arrives, source, target)
        if not _passes(check, link):
            routes.through_host.add(frozenset((source.index, target.index)))
            if not _passes(check, link):
                raise UserError(f"{link} fails even through the host: leave one of them out of --gpus")
            warn(f"{link} is broken, so this pair's traffic goes through the host, which is slower")
    routes.nccl = not routes.through_host  # NCCL chooses its own links, and might choose a broken one
    if routes.nccl and not _passes(partial(_sum_arrives, gpus), "NCCL's all_reduce"):
        routes.nccl = False
        warn("NCCL's all_reduce is broken here, so gradients are summed by copies, which is slower")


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
        way_out = (
            "turn them off in the BIOS or boot with iommu=pt; for NCCL alone, try NCCL_P2P_DISABLE=1; "
            "or leave a GPU out of --gpus"
        )
        print_error(UserError(f"{what} hangs. The usual causes are the IOMMU and PCIe ACS: {way_out}"))
        os._exit(1)

    watchdog = threading.Timer(PATIENCE_SECONDS, give_up)
    watchdog.start()
    try:
        return check()
    except RuntimeError as error:
        warn(f"{what} raised: {first_sentence(error)}")
        return False
    finally:
        watchdog.cancel()
