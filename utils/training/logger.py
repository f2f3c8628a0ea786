"""Where a step's numbers go: the progress bar, metrics.jsonl and TensorBoard."""

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.profiler import profile, record_function, schedule

from utils.checkpoint.keeping import best_checkpoints
from utils.checkpoint.run_folder import append_metrics, drop_steps_after
from utils.errors import UserError
from utils.evaluation.validation import Result
from utils.messages import note, progress, say, warn
from utils.nodes import Nodes
from utils.options import Options

from .board import Board
from .scores import Scores, as_number, by_tag, prefixes

_Item = TypeVar("_Item")


class Logger:
    """A context manager. Under torchrun all processes call it, only the main one writes, and an error reaches all."""

    def __init__(
        self,
        run: Path,
        options: Options,
        record: Mapping[str, Any],
        steps: range,
        devices: list[torch.device],
        nodes: Nodes,
    ) -> None:
        self._run, self._options, self._record, self._all_steps = run, options, record, steps
        self._devices, self._nodes = list(dict.fromkeys(devices)), nodes
        self._stack = ExitStack()
        self._final: dict[str, float | None] = {}  # what the last step logged
        self._skipped, self._shown_a_batch = 0, False
        self._failed_pictures: set[str] = set()
        self.restart_clock()

    def __enter__(self) -> "Logger":
        self._write(self._open)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            with self._writing(), self._stack:
                if self._final:
                    best = [each.manifest["scores"] for each in best_checkpoints(self._run)]
                    self._board.final_scores(self._all_steps.stop - 1, self._final, best[-1] if best else {})
        except UserError:
            if kind is None:  # otherwise the first error says more
                raise

    def restart_clock(self) -> None:
        """Call it after validating or saving, which count neither for the throughput nor for the peak of memory."""
        self._since, self._waited, self._steps = time.perf_counter(), 0.0, 0
        for device in self._devices:
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)

    def timed(self, batches: Iterator[_Item]) -> Iterator[_Item]:
        """Passes the batches on, and notes how long each kept the loop waiting."""
        profiler = None
        if self._options.profile and self._nodes.is_main:
            profiler = self._stack.enter_context(step_profiler(self._run, len(self._all_steps)))
        self.restart_clock()
        for step in self._all_steps:
            start = time.perf_counter()
            with record_function("data"):
                batch = next(batches)
            self._waited, self._steps = self._waited + time.perf_counter() - start, self._steps + 1
            if self._nodes.is_main:
                self._bar.update()
            yield batch
            if step == self._all_steps.start:  # it compiles, and cuDNN's tuning takes what memory it can get
                self.restart_clock()
            if profiler:
                profiler.step()

    def training(self, step: int, scalars: Mapping[str, Any], vectors: Mapping[str, Tensor], images: Tensor) -> None:
        """Logs a step. Reading its tensors waits for the GPUs."""

        def write() -> None:
            line = {tag: as_number(value) for tag, value in scalars.items()}
            seconds = time.perf_counter() - self._since
            line["speed/samples_per_second"] = self._steps * self._options.batch_size / seconds
            line["speed/share_waiting_for_data"] = self._waited / seconds
            line |= {f"memory/{str(device).replace(':', '')}": gib for device, gib in _peaks_gib(self._devices).items()}
            self._scalars(step, line)
            for tag, vector in vectors.items():
                with self._drawing(tag):
                    self._board.histogram(step, tag, vector.detach().cpu())
            if not self._shown_a_batch:
                with self._drawing("train/batch"):
                    self._board.batch(step, images)
            skipped = scalars["train/skipped_steps"]
            if skipped > self._skipped:
                note(f"{skipped} of the first {step} steps gave NaN or inf, and were skipped")
            shown = {name: line[f"train/{name}"] for name in ("loss", "accuracy") if f"train/{name}" in line}
            self._bar.set_postfix(shown, refresh=False)
            self._skipped, self._shown_a_batch = skipped, True

        self._write(write)
        self.restart_clock()

    def validation(self, step: int, results: list[Result]) -> Scores:
        """Logs a validation, and returns its scores by tag."""
        scores = by_tag(results)

        def write() -> None:
            self._scalars(step, scores)
            for prefix, result in zip(prefixes(results), results, strict=True):
                say(f"step {step}: {result}")
                with self._drawing(f"{prefix}/nearest_matches"):
                    self._board.matches(step, f"{prefix}/nearest_matches", result, self._options.size)
                with self._drawing(f"{prefix}/curves"):
                    self._board.curves(step, f"{prefix}/curves", result)
                if step == self._all_steps.stop - 1:
                    with self._drawing("the projector"):
                        self._board.projector(step, result)
            self._board.writer.flush()

        self._write(write)
        self._shown_a_batch = False
        self.restart_clock()
        return scores

    def flush(self) -> None:
        self._write(lambda: self._board.writer.flush())

    def _open(self) -> None:
        done, resumed = self._all_steps.start - 1, bool(self._options.resume)
        drop_steps_after(self._run, done if resumed else -1)
        self._board = self._stack.enter_context(closing(Board(self._run, done + 1 if resumed else 0, self._record)))
        total = done + len(self._all_steps)
        bar = progress(stays=True, initial=done, total=total, unit="step", dynamic_ncols=True)
        self._bar = self._stack.enter_context(bar)

    def _scalars(self, step: int, line: Mapping[str, float | None]) -> None:
        append_metrics(self._run, step, line)
        self._board.scalars(step, line)
        if step == self._all_steps.stop - 1:
            self._final |= {tag: value for tag, value in line.items() if tag.startswith("val/") or tag == "train/loss"}

    def _write(self, work: Callable[[], None]) -> None:
        with self._nodes.together(), self._writing():
            if self._nodes.is_main:
                work()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            way_out = "the checkpoints are intact; make room, and resume"
            raise UserError(f"the logs in {self._run} can't be written ({error.strerror}): {way_out}") from None

    @contextmanager
    def _drawing(self, what: str) -> Iterator[None]:
        """A picture that fails is only a warning. If the disk is the cause, writing the next scalars will say so."""
        try:
            yield
        except Exception as error:
            if what not in self._failed_pictures:
                warn(f"{what} can't be drawn ({error}), so it is left out")
            self._failed_pictures.add(what)


def _peaks_gib(devices: list[torch.device]) -> dict[torch.device, float]:
    if devices[0].type != "cuda":
        unit = 2**30 if sys.platform == "darwin" else 2**20
        return {devices[0]: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit}
    held = Counter({device.index: torch.cuda.memory_allocated(device) for device in devices})
    for segment in torch.cuda.memory_snapshot():
        if any(segment["segment_pool_id"]):  # a CUDA graph's replay allocates nothing, but its pool holds this much
            held[segment["device"]] += segment["total_size"] - segment["allocated_size"]
    return {device: max(torch.cuda.max_memory_allocated(device), held[device.index]) / 2**30 for device in devices}


def step_profiler(run: Path, steps: int) -> profile:
    """`--profile`: a trace to open at ui.perfetto.dev. It leaves out the first steps, which allocate and tune."""

    def write(profiler: profile) -> None:
        profiler.export_chrome_trace(str(run / "trace.json"))
        say(f"profile: wrote {run / 'trace.json'}")

    plan = schedule(wait=0, warmup=min(5, max(0, steps - 3)), active=3, repeat=1)
    return profile(schedule=plan, on_trace_ready=write, acc_events=True)
