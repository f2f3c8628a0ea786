"""The time that a program's own Python takes on the host, with the kernels and the simulator taken out.

Subtracting the simulator's time would not do, because it also empties the host's caches. So one step is
simulated, and from then on each kind of call only allocates what it returned then.
"""

import time
from unittest.mock import patch

import sitecustomize as gpu
import torch


def python_seconds(step, repeats):
    """The least CPU time of all threads together for `step`. Afterwards the GPUs' tensors hold garbage."""
    scalar = torch.zeros((), device="cuda")
    way_in, _ = _time(lambda: [scalar.neg() for _ in range(200)], repeats)  # from PyTorch into the simulator
    seconds, operators = _time(step, repeats)
    return seconds - way_in / 200 * operators


def _time(step, repeats):
    simulate, stand_ins, timings = gpu.VirtualGPUs.__torch_dispatch__, {}, []

    def learn(mode, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        kind, result = _kind_of_call(func, args, kwargs), simulate(mode, func, types, args, kwargs)
        stand_ins[kind] = _stand_in(func, args, kwargs, result)
        return result

    def stand_in(mode, func, types, args=(), kwargs=None):
        start, kwargs = time.thread_time(), kwargs or {}
        has_no_kernel = func.is_view or func.overloadpacket.__name__ in gpu.NO_KERNEL
        result = (func if has_no_kernel else stand_ins[_kind_of_call(func, args, kwargs)])(*args, **kwargs)
        inside.append(time.thread_time() - start)
        return result

    with patch.object(gpu.VirtualGPUs, "__torch_dispatch__", learn):
        step()
    with (
        patch.object(gpu.VirtualGPUs, "__torch_dispatch__", stand_in),
        patch.object(gpu, "has_values", False),
        patch.object(torch.cuda.CUDAGraph, "replay", lambda _: None),
        patch.object(torch._C, "_nccl_all_reduce", lambda *_: None),
    ):
        for _ in range(repeats):
            inside, start = [], time.process_time()
            step()
            timings.append(time.process_time() - start - sum(inside))
    return min(timings), len(inside)


def _kind_of_call(func, args, kwargs):
    return func, *map(_kind, gpu.leaves((args, kwargs)))


def _kind(value):
    if isinstance(value, float):  # such as a rate, which is another in each step
        return float
    return (value.shape, value.dtype, value.device) if isinstance(value, torch.Tensor) else value


def _stand_in(func, args, kwargs, result):
    """A function that returns the same arguments as that call did, and new tensors of the same kind."""
    given = gpu.tensors_in(args, kwargs)
    if not any(tensor.is_cuda for tensor in gpu.tensors_in(given, result)):
        return func
    places = {id(tensor): place for place, tensor in enumerate(given)}

    def maker(value):
        if not isinstance(value, torch.Tensor):
            return lambda _: value
        if id(value) in places:
            place = places[id(value)]
            return lambda tensors: tensors[place]
        shape, stride, dtype, device = value.shape, value.stride(), value.dtype, value.device
        return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device=device)

    makers = gpu.mapped(maker, result)
    return lambda *args, **kwargs: gpu.mapped(lambda make: make(gpu.tensors_in(args, kwargs)), makers)
