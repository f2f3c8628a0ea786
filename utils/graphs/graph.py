"""One function's work on one GPU, captured and replayed."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor


class Graph:
    """Calling it copies the arguments into `inputs`, and gives `outputs`, which the next call overwrites."""

    def __init__(self, function: Callable[..., tuple], inputs: Sequence[Tensor], shares_memory_with: "Graph | None"):
        """The current stream must be a side stream, on which `function` has already run."""
        self.inputs, self._numbers = list(inputs), dict[int, float]()
        self._graph = torch.cuda.CUDAGraph()
        pool = shares_memory_with._graph.pool() if shares_memory_with else None
        was_collecting = gc.isenabled()
        gc.disable()  # destroying some old graph would spoil this capture
        try:
            # In the default mode, the loader's pinning thread would spoil it too.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.outputs: tuple[Any, ...] = function(*inputs)
            except BaseException:
                with suppress(RuntimeError):  # the first error says more
                    self._graph.capture_end()
                raise
            self._graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()

    def __call__(self, *arguments: Tensor | float) -> tuple[Any, ...]:
        """A number fills its input, which costs a launch only when it has changed."""
        for position, (static, argument) in enumerate(zip(self.inputs, arguments, strict=True)):
            if isinstance(argument, Tensor):
                static.copy_(argument.detach(), non_blocking=True)
                self._numbers.pop(position, None)
            elif self._numbers.get(position) != argument:
                static.fill_(argument)
                self._numbers[position] = argument
        return self.replay()

    def replay(self) -> tuple[Any, ...]:
        self._graph.replay()
        return self.outputs
