"""A stretch of one GPU's work, and the CUDA graph that captures and replays it."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from heads.snapshot import copy_all

Outputs = tuple[Any, ...]
Backward = Callable[..., Outputs]  # from a gradient for each of the outputs


class CannotCapture(Exception):
    """Its message says why, in words that follow "the backbone"."""


class NotYet(CannotCapture):
    """The next step may succeed."""


@dataclass
class Work:
    """What `forward` takes from its own closure is frozen, unless it is in `reads` or in the caller's signature."""

    forward: Callable[..., tuple[Outputs, Backward | None]]
    inputs: list[Tensor]  # for the graph alone: each call copies its arguments into them
    reads: Sequence[object]  # all that the code can reach from these, or from its globals, is watched
    apart: Sequence[object] = ()  # except through these
    spared: Sequence[Tensor] = ()  # too large to back up, or copies of the caller's: the check must not change them
    trains: Sequence[Tensor] | None = None  # with a backward pass: the parameters whose gradient that delivers
    recomputes: bool = False  # the backward pass runs the forward pass again, and needs its random numbers
    before_check: Callable[[], object] = lambda: None  # runs before each of the runs that are compared
    is_update: bool = False  # so it runs for its check alone, and not to warm up or to be compared again

    @property
    def device(self) -> torch.device:
        return self.inputs[0].device


def fill_with_waves(tensor: Tensor) -> Tensor:
    """Any finite values will do for a check, but no generator may move. `tensor` is contiguous, and not in half."""
    return torch.arange(tensor.numel(), out=tensor.view(-1)).sin_().div_(64).view_as(tensor)


def fingerprint(value: Any) -> Any:
    """For a signature: a copy of any lists and dicts, with each tensor's address in place of the tensor."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.dtype
    if isinstance(value, dict):
        return [(key, fingerprint(each)) for key, each in value.items()]
    return list(map(fingerprint, value)) if isinstance(value, list | tuple) else value


class Graph:
    """Calling it copies the arguments into `inputs`, and gives `outputs`, which the next call overwrites."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs, self._numbers = list(inputs), dict[int, float]()
        self.outputs: Outputs = ()
        self.is_destroyed = False
        self._graph = torch.cuda.CUDAGraph()

    def capture(self, function: Callable[..., Outputs], shares_memory_with: "Graph | None" = None) -> None:
        """The current stream must be a side stream."""
        pool = shares_memory_with._graph.pool() if shares_memory_with else None
        was_collecting = gc.isenabled()
        gc.disable()  # destroying some old graph would spoil this capture
        try:
            # In the default mode, the loader's pinning thread would spoil it too.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.outputs = function(*self.inputs)
            except BaseException:
                with suppress(RuntimeError):  # the first error says more
                    self._graph.capture_end()
                raise
            self._graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()

    def __call__(self, *arguments: Tensor | float) -> Outputs:
        """Tensors of one dtype and device are copied in one launch. A number costs one only when it has changed."""
        targets, sources = [], []
        for position, (static, argument) in enumerate(zip(self.inputs, arguments, strict=True)):
            if isinstance(argument, Tensor):
                targets.append(static)
                sources.append(argument)
                self._numbers.pop(position, None)
            elif self._numbers.get(position) != argument:
                static.fill_(argument)
                self._numbers[position] = argument
        copy_all(targets, sources, non_blocking=True)
        return self.replay()

    def replay(self) -> Outputs:
        self._graph.replay()
        return self.outputs


class AllGraphs:
    """Destroying a graph frees its stream's cuBLAS workspace, which that stream's other graphs still use.

    So each is kept alive here, used or not, until all are destroyed together.
    """

    def __init__(self) -> None:
        self.graphs: list[Graph] = []

    def new(self, inputs: Sequence[Tensor]) -> Graph:
        self.graphs.append(Graph(inputs))
        return self.graphs[-1]

    def destroy(self) -> None:
        for graph in self.graphs:
            graph._graph.reset()
            graph.outputs, graph.is_destroyed = (), True
        self.graphs = []
