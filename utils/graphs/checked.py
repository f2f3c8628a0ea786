"""Capturing functions, and showing that their graphs compute what they do. It leaves no trace in the run."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from models.replay import Rewind

from .graph import Graph
from .python_state import ModuleState, host_generators

# A function, and an example of its inputs, or a function that makes one. None stands for gradients of the stage before.
Stage = tuple[Callable[..., tuple], Any]


class CannotCapture(Exception):
    """Its message says why."""


def capture_and_check(
    stages: Sequence[Stage], state: Sequence[Tensor], watched: Callable[[], ModuleState], stream: torch.cuda.Stream
) -> list[Graph] | None:
    """The stages run in turn, and may change the tensors in `state`. None means: try again in the next step.

    They run twice eagerly, which also lets cuDNN tune and Inductor compile, and then twice as graphs,
    each time from the same inputs, state and random numbers. An error of the eager runs is raised as it is.
    """
    device, at_first = stream.device, watched()
    if at_first.has_hooks:
        raise CannotCapture("has hooks, which a replay would not call")
    saved, rewind_generators = [tensor.detach().to("cpu", copy=True) for tensor in state], Rewind([device])
    inputs: list[list[Tensor]] = []

    @torch.no_grad()
    def rewind() -> None:
        rewind_generators()
        for tensor, values in zip(state, saved, strict=True):
            tensor.copy_(values)

    def results(functions: Sequence[Callable[..., tuple]]) -> list[Tensor]:
        outputs: list[tuple] = []
        for index, function in enumerate(functions):
            if index == len(inputs):
                inputs.append(_static_inputs(stages[index][1], outputs, device))
            outputs.append(function(*inputs[index]))
        tensors = [*(output for stage in outputs for output in stage if isinstance(output, Tensor)), *state]
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    functions = [function for function, _ in stages]
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        try:
            generators = host_generators()
            first = results(functions)
            if host_generators() != generators:
                raise CannotCapture("draws random numbers on the host, which a replay would not draw again")
            after_first = watched()
            rewind()
            second = results([_refusing_waits()(function) for function in functions])
            if after_first.has_changed():
                raise CannotCapture("changes an attribute each time that it runs, which a replay would not do")
            if at_first.has_changed():  # it sets something up on its first call, which must happen in a real step
                return None
            rewind()
            graphs = _capture(functions, inputs, device)
            replays = []
            for _ in range(2):
                rewind()
                replays.append(results([lambda *_, graph=graph: graph.replay() for graph in graphs]))  # type: ignore[misc]
        finally:
            at_first.restore()
            rewind()
            torch.cuda.synchronize(device)
    for results_of_one_tensor in zip(first, second, *replays, strict=True):
        _require_agreement(*results_of_one_tensor)
    return graphs


def _static_inputs(example: Any, earlier_outputs: Sequence[tuple], device: torch.device) -> list[Tensor]:
    if example is None:  # any values will do, but no generator may move
        waves = (torch.arange(output.numel(), device=device).sin() / 64 for output in earlier_outputs[-1])
        return [
            wave.view(output.shape).to(output.dtype) for wave, output in zip(waves, earlier_outputs[-1], strict=True)
        ]
    return [
        value.detach().to(device, copy=True) if isinstance(value, Tensor) else torch.full((), value, device=device)
        for value in (example() if callable(example) else example)
    ]


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait would spoil the capture, from which PyTorch does not recover well. So it is found beforehand."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise CannotCapture("makes the host wait for the GPU, as .item() does") from None
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _capture(functions: Sequence[Callable], inputs: Sequence[list[Tensor]], device: torch.device) -> list[Graph]:
    """The stages share a memory pool with each other only, since other graphs are replayed between them."""
    generator = torch.cuda.default_generators[device.index]
    spare, graphs = generator.clone_state(), list[Graph]()
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()  # the pool can't use what the eager runs have left in the cache
    try:
        for function, static in zip(functions, inputs, strict=True):
            graphs.append(Graph(function, static, graphs[0] if graphs else None))
    except Exception as error:
        generator.graphsafe_set_state(spare)  # a failed capture can leave the generator in capturing mode
        raise CannotCapture(f"can't be captured ({str(error).splitlines()[0].split('. ')[0]})") from None
    return graphs


def _require_agreement(eager: Tensor, eager_again: Tensor, replay: Tensor, replay_again: Tensor) -> None:
    """Some kernels add in any order, and the two replays show how much that matters."""

    def difference(one: Tensor, other: Tensor) -> float:
        if torch.equal(one, other):
            return 0.0
        one, other = (tensor.double().nan_to_num(0, 0, 0) for tensor in (one, other))
        return float((one - other).norm() / other.norm().clamp(min=1e-30))

    noise = 10 * difference(replay, replay_again)
    if difference(eager, eager_again) > max(noise, 1e-6):
        raise CannotCapture("gives another result each time that it runs, so its Python must change")
    if (error := difference(replay, eager_again)) > max(noise, 1e-4):
        raise CannotCapture(f"gives another result as a graph, by {error:.1e} of its size")
