"""The cost of a step: seconds on a CPU or on real GPUs, counts on virtual ones."""

import importlib
import os
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

Step = Callable[[], object]
LAUNCH_SECONDS = 8e-6  # what one operator costs the Python process, whichever GPU it is for
PATIENCE_SECONDS = 15  # no further repeat starts after this long
VIRTUAL = "VGPU_COUNT" in os.environ


def hardware(devices: Sequence[torch.device]) -> str:
    if devices[0].type == "cuda":
        name = f"{len(devices)} x {torch.cuda.get_device_name(devices[0])}"
    else:
        name = f"{torch.get_num_threads()} threads of {processor()}"
    return f"{name}, torch {torch.__version__}" + (" (simulated)" if VIRTUAL else "")


def processor() -> str:
    """A cloud's machines hide the model behind a brand's name, so this adds its numbers and its cache."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    about = {name.strip(): value.strip() for name, _, value in lines}
    details = ", ".join(f"{name} {about[name]}" for name in ("cpu family", "model", "cache size") if name in about)
    return f"{about.get('model name', platform.machine())} ({details})"


def measure(step: Step, devices: Sequence[torch.device], repeats: int, warm_ups: int = 1) -> dict[str, float]:
    """The fastest of the repeats, since other work on the machine only ever adds time."""
    for _ in range(warm_ups):  # these allocate, compile, tune and capture
        step()
    if VIRTUAL and devices[0].type == "cuda":
        counts = start_counting(devices)
        step()
        return counts()
    timings = [seconds(step, devices)]
    while len(timings) < repeats and sum(timings) < PATIENCE_SECONDS:
        timings.append(seconds(step, devices))
    return {"ms": 1e3 * min(timings)}


def seconds(step: Step, devices: Sequence[torch.device]) -> float:
    gpus = {device for device in devices if device.type == "cuda"}
    steps = 10 if gpus else 1  # in a row, so that launches overlap the GPUs' work as in training
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    start = time.perf_counter()
    for _ in range(steps):
        step()
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return (time.perf_counter() - start) / steps


def host_ms(step: Step, devices: Sequence[torch.device], launch_ms: float, repeats: int = 30) -> dict[str, float]:
    """The host's own time for a step. Real GPUs' launches are part of it, and virtual ones' `launch_ms` is added."""
    if VIRTUAL:
        python = 1e3 * importlib.import_module("vgpu_host").python_seconds(step, repeats)
        return {"Python ms": python, "host ms": python + launch_ms}
    timings = []
    for _ in range(repeats):
        for gpu in devices:  # from empty queues, the host blocks only after a thousand launches
            torch.cuda.synchronize(gpu)
        start = time.perf_counter()
        step()
        timings.append(time.perf_counter() - start)
    return {"host ms": 1e3 * min(timings)}


def start_counting(devices: Sequence[torch.device]) -> Callable[[], dict[str, float]]:
    """A function that gives the virtual GPUs' counts since now. tests/vgpu/README.md defines them."""
    counters = importlib.import_module("sitecustomize")
    start = counters.clock[counters.HOST] = max(counters.clock.values())
    live = counters.launches, counters.busy, counters.traffic, counters.syncs, counters.touched
    before = [counter.copy() for counter in live]

    def counts() -> dict[str, float]:
        launches, busy, traffic, waits, touched = (now - then for now, then in zip(live, before, strict=True))
        modelled = max(counters.clock.values()) - start
        return {
            "modelled ms": 1e3 * modelled,
            "launch ms": 1e3 * LAUNCH_SECONDS * launches.total(),
            "launches": launches.total(),
            "most on one GPU": max(launches.values()),
            "waits": waits.total(),
            "MiB between GPUs": traffic["gpu_to_gpu"] / 2**20,
            "MiB read and written": touched.total() / 2**20,
            "overlap": busy.total() / len(set(devices)) / modelled,
        }

    return counts


def peak_mib(devices: Sequence[torch.device]) -> float:
    """The fullest GPU's peak, or this process's peak of resident memory."""
    if devices[0].type == "cuda":
        return max(map(torch.cuda.max_memory_allocated, devices)) / 2**20
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines()[1:])
    return int(status["VmHWM"].split()[0]) / 1024


def forget_peak() -> float:
    """Starts this process's peak of resident memory anew, and returns it."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_mib([torch.device("cpu")])


def markdown(rows: Sequence[dict]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return f"{value:,}" if isinstance(value, int) else str(value)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
