"""Where a step's numbers go: the progress bar, metrics.jsonl and TensorBoard."""

import resource
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function
from tqdm import tqdm

from data import redraw_seconds
from utils.config.options import Options
from utils.errors import UserError
from utils.evaluation.validation import Result

from .board import Board
from .metrics_file import append_metrics, drop_steps_after

_Item = TypeVar("_Item")


class Logger:
    """Collects what a step reports, and writes it as one line at `end_step`."""

    def __init__(
        self, run: Path, options: Options, record: Mapping[str, Any], steps: range, devices: list[torch.device]
    ):
        self._run, self._options, self._devices = run, options, list(dict.fromkeys(devices))
        done = steps.start - 1
        with self._writing():
            drop_steps_after(run, done if options.resume else -1)
            self.board = Board(run, steps.start if options.resume else 0, record)
        self._bar = tqdm(
            initial=done, total=done + len(steps), unit="step", dynamic_ncols=True, mininterval=redraw_seconds(30)
        )
        self._line: dict[str, float | None] = {}
        self._skipped, self._shown_a_batch = 0, False
        self.restart_clock()

    def restart_clock(self) -> None:
        """After validating or saving, which are no part of the throughput."""
        self._since, self._waited, self._steps = time.perf_counter(), 0.0, 0

    def timed(self, batches: Iterator[_Item]) -> Iterator[_Item]:
        """Passes the batches on, and notes how long each kept the loop waiting."""
        while True:
            start = time.perf_counter()
            with record_function("data"):
                batch = next(batches, None)
            if batch is None:
                return
            self._waited, self._steps = self._waited + time.perf_counter() - start, self._steps + 1
            yield batch
            self._bar.update()

    def training(self, step: int, scalars: Mapping[str, Any], vectors: Mapping[str, Tensor], images: Tensor) -> None:
        """Reading the tensors waits for the GPUs."""
        self._line |= {tag: value.item() if isinstance(value, Tensor) else value for tag, value in scalars.items()}
        seconds = time.perf_counter() - self._since
        self._line["speed/samples_per_second"] = self._steps * self._options.batch_size / seconds
        self._line["speed/share_waiting_for_data"] = self._waited / seconds
        self._line |= {f"memory/{str(device).replace(':', '')}": _peak_gib(device) for device in self._devices}
        with self._writing():
            self.board.histograms(step, {tag: vector.detach().cpu() for tag, vector in vectors.items()})
            if not self._shown_a_batch:
                self.board.batch(step, images)
        if (skipped := scalars["train/skipped_steps"]) > self._skipped:
            self._bar.write(f"step {step}: {skipped} steps so far gave NaN or inf, and were skipped", file=sys.stderr)
        self._bar.set_postfix({name: self._line[f"train/{name}"] for name in ("loss", "accuracy")}, refresh=False)
        self._skipped, self._shown_a_batch = skipped, True
        self.restart_clock()

    def validation(self, step: int, results: list[Result], final: bool) -> None:
        for result in results:
            self._bar.write(f"step {step}: {result}")
            prefix = "val" if len(results) == 1 else f"val/{result.name}"
            self._line |= {f"{prefix}/{key}": v for key, v in result.scores.items() if not key.startswith("queries")}
            with self._writing():
                self.board.matches(step, f"{prefix}/nearest_matches", result, self._options.size)
                if final:
                    self.board.projector(step, result)
        self._shown_a_batch = False

    def end_step(self, step: int, final: bool) -> None:
        line, self._line = self._line, {}
        with self._writing():
            self.board.scalars(step, line)
            if line and step > 0:
                append_metrics(self._run, step, line)
            if line and final:
                self.board.final_scores(
                    step, {t: v for t, v in line.items() if t.startswith("val/") or t == "train/loss"}
                )

    def flush(self) -> None:
        with self._writing():
            self.board.writer.flush()

    def close(self) -> None:
        self._bar.close()
        with self._writing():
            self.board.writer.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            way_out = "the checkpoints are intact; make room, and resume"
            raise UserError(f"the logs in {self._run} can't be written ({error.strerror}): {way_out}") from None


def _peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
