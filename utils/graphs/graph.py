"""One function's work on one GPU, captured and replayed."""

import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from .work import Outputs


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
        copies = defaultdict(list)
        for position, (static, argument) in enumerate(zip(self.inputs, arguments, strict=True)):
            if isinstance(argument, Tensor):
                copies[argument.dtype, argument.device].append((static, argument.detach()))
                self._numbers.pop(position, None)
            elif self._numbers.get(position) != argument:
                static.fill_(argument)
                self._numbers[position] = argument
        for pairs in copies.values():
            torch._foreach_copy_([static for static, _ in pairs], [source for _, source in pairs], non_blocking=True)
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
