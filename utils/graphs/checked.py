"""Capturing some work, and showing that its graphs compute what it does. That leaves no trace in the run."""

import random
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from operator import attrgetter, countOf
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from heads.snapshot import Snapshot
from models.replay import keeping_no_activations
from utils.errors import first_sentence

from .graph import AllGraphs, Backward, CannotCapture, Graph, NotYet, Outputs, Work, fill_with_waves
from .python_state import PythonState
from .reach import GRADIENT_SETTINGS
from .trace import HOST_RANDOMNESS, Backup, Trace

# Some kernels add in any order, and rounding turns that into flips of a last bit. Even float32 products are
# rounded like fp16, as TF32. So a difference is allowed: ten times that of two eager runs, between these bounds.
FLOOR, FLOOR_IN_BF16, CEILING = 1e-3, 1e-2, 0.1
_WHOLE, _ROW = 4096, 1024  # a tensor larger than the first is compared by a weighted sum of each such row


@dataclass(eq=False)
class Findings:
    """What a check has learnt of some work. It holds for every later capture, until something in `reads` changes."""

    reads: PythonState
    written: list[Tensor]  # what the work changes in place, such as BatchNorm's statistics
    backward_runs_python: bool  # of the user's: a hook, or an autograd.Function
    backward_draws_again: bool  # the forward pass's random numbers, because checkpointing computes a block again
    tolerance: float = FLOOR


class Captured:
    """The graph of some work, and that of its backward pass if it has one."""

    def __init__(self, work: Work, findings: Findings, all_graphs: AllGraphs) -> None:
        self.work, self.findings, self._all_graphs = work, findings, all_graphs
        self._gradient_settings = self._present_gradient_settings()
        self._generator = torch.cuda.default_generators[work.device.index]
        self.graphs: list[Graph] = []
        self._before_forward = Snapshot()  # of `findings.written`, which the forward graph makes

    @property
    def is_destroyed(self) -> bool:
        return self.graphs[0].is_destroyed

    def __call__(self, *arguments: Tensor | float) -> Outputs:
        """The next call overwrites the outputs."""
        if self.work.trains is not None:
            self._generator_state = self._generator.get_state()
        return self.graphs[0](*arguments)

    def backward(self, *gradients: Tensor | float) -> Outputs:
        """If what it reads has changed since the forward pass, both run again eagerly, each with its own values."""
        graph, findings = self.graphs[1], self.findings
        is_stale = self.is_destroyed or self._present_gradient_settings() != self._gradient_settings
        if not is_stale and not (findings.backward_runs_python and findings.reads.change()):
            with self._drawing_again(findings.backward_draws_again or self.work.recomputes):
                return graph(*gradients)
        self._all_graphs.destroy()  # the eager pass needs their memory
        now = Backup(self.work.device, findings.written)
        self._generator.set_state(self._generator_state)
        self._before_forward.restore()
        with findings.reads.as_it_was():
            _, backward = self.work.forward(*self.work.inputs)
        now.restore()
        assert backward is not None
        pairs = zip(graph.inputs, gradients, strict=True)
        return backward(*(static.copy_(torch.as_tensor(gradient)) for static, gradient in pairs))

    def compare_with_eager(self) -> None:
        """Its forward pass on the latest batch, in case it reads something that was not seen. This waits."""
        device, written = self.work.device, self.findings.written
        backup, at_first = Backup(device, written), Results((), written, device)
        try:
            with nullcontext() if self.work.trains is None else keeping_no_activations():
                eager = Results(self.work.forward(*self.work.inputs)[0], written, device)
            backup.restore()
            replay = Results(self.graphs[0].replay(), written, device)
        finally:
            backup.restore()
        Reference(eager, at_first).require_agreement(replay, self.findings.tolerance)

    def record(self, gradients: Sequence[Tensor]) -> None:
        """The two graphs share a memory pool with each other only, since other graphs are replayed between them."""
        work = self.work
        backward: Backward | None = None

        def forward(*inputs: Tensor) -> Outputs:
            nonlocal backward
            if work.trains is not None:
                self._before_forward = Snapshot(self.findings.written)
            outputs, backward = work.forward(*inputs)
            return outputs

        def backward_with_a_seed(*gradients: Tensor) -> Outputs:
            assert backward is not None
            if self.findings.backward_draws_again:
                # PyTorch gives a replay no seed if its capture has left the generator where it was.
                torch.rand(1, device=work.device)
            return backward(*gradients)

        spare = self._generator.clone_state()
        torch.cuda.synchronize(work.device)
        torch.cuda.empty_cache()  # the pool can't use what the eager runs have left in the cache
        self.graphs = [self._all_graphs.new(work.inputs)]
        try:
            self.graphs[0].capture(forward)
            if backward is not None:
                self.graphs.append(self._all_graphs.new(gradients))
                self.graphs[1].capture(backward_with_a_seed, shares_memory_with=self.graphs[0])
        except Exception as error:
            self._generator.graphsafe_set_state(spare)  # a failed capture can leave the generator in capturing mode
            raise CannotCapture(f"can't be captured ({first_sentence(error)})") from None

    def replay_all(self) -> Outputs:
        self._generator_state = self._generator.get_state()
        outputs = tuple(self.graphs[0].replay())
        if len(self.graphs) == 1:
            return outputs
        with self._drawing_again(self.findings.backward_draws_again):
            return (*outputs, *self.graphs[1].replay())

    @contextmanager
    def _drawing_again(self, enabled: bool) -> Iterator[None]:
        """A graph counts its random numbers from where its replay starts, so this one starts where the forward did."""
        if not enabled:
            yield
            return
        now = self._generator.get_state()
        self._generator.set_state(self._generator_state)
        try:
            yield
        finally:
            self._generator.set_state(now)

    def _present_gradient_settings(self) -> list[Any]:
        read, trains = attrgetter(*GRADIENT_SETTINGS), self.work.trains or ()
        if countOf(map(read, trains), (True, None, None)) == len(trains):  # as usual, and with no Python loop
            return []
        settings = map(read, trains)
        return [(requires_grad, bool(hooks), bool(later_hooks)) for requires_grad, hooks, later_hooks in settings]


def capture_and_check(work: Work, all_graphs: AllGraphs) -> Captured:
    """It runs once to be traced, twice eagerly and twice as a graph, each time from the same state."""
    run = _EagerRun(work)
    trace = _traced(work, run)
    findings = Findings(trace.reach.state, trace.backup.tensors, trace.callbacks > 0, trace.draws_again)

    def results(function: Callable[[], Outputs]) -> Results:
        trace.backup.restore()
        work.before_check()
        return Results(function(), findings.written, work.device)

    try:
        at_first = results(tuple)
        warm_up = results(run)  # which lets cuDNN tune, and Inductor compile
        reference = Reference(results(_refusing_waits()(run)), at_first)
        tolerance = reference.tolerance(warm_up, trace.dtypes)
        captured = Captured(work, findings, all_graphs)
        captured.record(run.gradients)
        for _ in range(2):
            reference.require_agreement(results(captured.replay_all), tolerance)
        if change := findings.reads.change():
            raise CannotCapture(f"changes {change}, which a replay would not do")
    finally:
        trace.undo()
    findings.tolerance = float(tolerance.max())
    return captured


def capture_again(work: Work, findings: Findings, all_graphs: AllGraphs) -> Captured:
    """Work that has been checked already."""
    captured, run = Captured(work, findings, all_graphs), _EagerRun(work)
    if not work.is_update:
        backup = Backup(work.device, findings.written)
        try:
            run()
        finally:
            backup.restore()
    captured.record(run.gradients)
    return captured


@contextmanager
def on_side_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """An error of the work itself is left for the eager step to raise, where it may also be retried."""
    torch.cuda.synchronize(stream.device)
    try:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield
    except CannotCapture:
        raise
    except Exception as error:
        raise NotYet(f"fails while it is being checked ({first_sentence(error)})") from None
    finally:
        torch.cuda.synchronize(stream.device)


class _EagerRun:
    """The forward pass, and the backward pass from made-up gradients."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.gradients: list[Tensor] = []

    def __call__(self, call: Callable[..., Any] = lambda function, *arguments: function(*arguments)) -> Outputs:
        outputs, backward = call(self._work.forward, *self._work.inputs)
        if backward is None:
            return outputs
        if not self.gradients:
            waves = (fill_with_waves(torch.empty(output.shape, device=output.device)) for output in outputs)
            self.gradients = [wave.to(output.dtype) for wave, output in zip(waves, outputs, strict=True)]
        return (*outputs, *call(backward, *self.gradients))


def _traced(work: Work, run: _EagerRun) -> Trace:
    """The trace of a run that has changed no Python value. Otherwise the run is undone."""
    trace, generators = Trace(work), _host_generators()
    try:
        run(trace.run)
        if _host_generators() != generators:
            raise CannotCapture(HOST_RANDOMNESS)
        if first_change := trace.reach.state.change():
            second = Trace(work)
            try:
                run(second.run)
                change = second.reach.state.change()
            finally:
                second.undo()
            if change:
                raise CannotCapture(f"changes {change} each time that it runs, which a replay would not do")
            raise NotYet(f"changes {first_change}, which a replay would not do")  # it sets itself up, in a real step
    except BaseException:
        trace.undo()
        raise
    return trace


def _host_generators() -> tuple:
    """Equal before and after code that draws from none of them."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), bytes(keys), position, torch.get_rng_state().numpy().tobytes()  # type: ignore[arg-type]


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


class Results:
    """Of one run: its outputs, and then the tensors that it has written in place, as one vector."""

    def __init__(self, outputs: Outputs, written: Sequence[Tensor], device: torch.device) -> None:
        tensors = [output.detach() for output in outputs if isinstance(output, Tensor)]
        with torch.autocast("cuda", enabled=False):
            weights = torch.arange(_ROW, device=device).square().sin()
            sketches = [_sketch(tensor, weights) for tensor in (*tensors, *written)]
            self.values = torch.cat([weights[:0].double(), *sketches])
        self.lengths, self.num_outputs = [len(sketch) for sketch in sketches], len(tensors)


class Reference:
    """An eager run, to which a replay is compared on the GPU, with no copy of a large tensor.

    What it has written in place is measured by how far that has moved since `at_first`.
    """

    def __init__(self, eager: Results, at_first: Results) -> None:
        self._eager, values = eager, eager.values
        moves = values - F.pad(at_first.values, (len(values) - len(at_first.values), 0))
        self._sizes = self._norms(moves.nan_to_num(0, 0, 0)) + 1e-3 * self._norms(values.nan_to_num(0, 0, 0))

    def tolerance(self, eager_again: Results, dtypes: Collection[torch.dtype]) -> Tensor:
        """For each tensor. `dtypes` are those that the run has used."""
        outputs = self._eager.values.split(self._eager.lengths)[: self._eager.num_outputs]
        if any(len(output) and not output.isfinite().any() for output in outputs):  # any graph would agree with that
            raise NotYet("gives only NaN or inf, so its graph can't be checked")
        noise = self._difference(eager_again)
        if (noise > CEILING).any():
            raise CannotCapture("gives another result each time that it runs")
        return (10 * noise).clamp(FLOOR_IN_BF16 if torch.bfloat16 in dtypes else FLOOR, CEILING)

    def require_agreement(self, replay: Results, tolerance: Tensor | float) -> None:
        difference = self._difference(replay)
        if (difference > tolerance).any():
            raise CannotCapture(f"gives another result as a graph, by {float(difference.max()):.1e} of its size")

    def _difference(self, other: Results) -> Tensor:
        """For each tensor, as a share of its size. NaN equals only NaN."""
        mine, theirs = self._eager.values, other.values
        if other.lengths != self._eager.lengths:
            return torch.full_like(self._sizes, torch.inf)
        is_equal = (mine == theirs) | (mine.isnan() & theirs.isnan())
        errors = self._norms((mine - theirs).masked_fill(is_equal, 0))
        return (errors / self._sizes.clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)

    def _norms(self, values: Tensor) -> Tensor:
        """Of each tensor's part of such a vector."""
        return torch.stack(torch._foreach_norm(values.split(self._eager.lengths)))


def _sketch(tensor: Tensor, weights: Tensor) -> Tensor:
    """Linear, so that the sketches of two tensors differ by about the same share as they do."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    if len(flat) <= _WHOLE:
        return flat
    rows, rest = flat.split([len(flat) - len(flat) % _ROW, len(flat) % _ROW])
    return torch.cat([torch.mv(rows.view(-1, _ROW).float(), weights), rest])
