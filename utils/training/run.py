"""A run from its first step to its last: its folder, its batches, and what happens between steps."""

import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from data import Batch, DataError, training_batches
from utils.checkpoint.run_folder import (
    checkpoint_steps,
    locked,
    new_run_folder,
    options_record,
    require_same_classes,
    write_class_names,
    write_options,
)
from utils.checkpoint.series import Checkpoints
from utils.config.options import Options
from utils.distributed.cluster import Cluster
from utils.distributed.devices import seed_devices
from utils.errors import UserError
from utils.evaluation.embedding import Embedder, FeaturesOverflow
from utils.evaluation.validation import validate
from utils.reporting.logger import Logger
from utils.reporting.profiling import step_profiler

from .datasets import Datasets, loader_workers
from .learner import Learner
from .nonfinite import SkipGuard
from .stop_signals import caught_stop_signals


class Run:
    """A context manager. Entering it claims the folder, and loads the checkpoint of a run that continues."""

    def __init__(self, options: Options, datasets: Datasets, learner: Learner, skips: SkipGuard, cluster: Cluster):
        self._options, self._datasets, self._cluster = options, datasets, cluster
        self._learner, self._skips = learner, skips
        self._workers = loader_workers(options.num_workers, learner.replicas.devices, options.worker_start)
        self._epoch = datasets.sampler.steps_per_epoch
        self.total_steps = options.num_epochs * self._epoch
        self._last_step = self.total_steps if options.max_steps is None else min(options.max_steps, self.total_steps)
        self._step, self._owes_a_save = 0, False
        self._score: float | None = None  # of this step, if it was validated
        self._logger: Logger | None = None

    def __enter__(self) -> "Run":
        options, cluster, devices = self._options, self._cluster, self._learner.replicas.devices
        with ExitStack() as stack:
            self.folder = cluster.together(lambda: self._claim_folder(stack))[0]
            options.out_dir = str(self.folder)
            self._checkpoints = Checkpoints(
                self.folder, self._learner, options, len(self._datasets.train.images), cluster
            )
            seed_devices(devices, options.seed, cluster.nodes)
            if options.resume:
                self._resume()
            self._steps = range(self._step + 1, self._last_step + 1)
            print(f"run:        {self.folder}; watch it with: tensorboard --logdir {self.folder}", flush=True)
            cluster.together(lambda: self._open_logs(stack))
            self._signals = stack.enter_context(caught_stop_signals())
            self._profiler = None
            if options.profile and cluster.is_main:
                self._profiler = step_profiler(self.folder, len(self._steps))
            if not options.resume:  # a baseline, and a damaged validation set fails now and not hours in
                self.validate()
                self._end_step()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._stack:
            if error[1] is None:
                self._save_now()
        if error[1] is None:
            print(f"done at step {self._step}: the checkpoints are in {self.folder / 'checkpoints'}")

    def batches(self) -> Iterator[tuple[int, Batch]]:
        """Each remaining step with this process's part of its batch. A stop signal saves and exits from here."""
        options, datasets = self._options, self._datasets
        batches = self._stack.enter_context(
            training_batches(
                datasets.train, datasets.sampler, datasets.augmentation, self._steps, self._workers,
                max_damaged=options.max_damaged, rows=self._cluster.nodes.mine(options.batch_size),
            )
        )  # fmt: skip
        if self._profiler:
            self._stack.enter_context(self._profiler)
        if self._logger:
            self._logger.restart_clock()
        try:
            for batch in self._logger.timed(batches) if self._logger else batches:
                self._step, self._score = self._step + 1, None
                yield self._step, batch
                self._between_steps()
        except DataError:
            if self._cluster.count == 1 and self._step > 0:  # other nodes would be inside the next step
                self._save_now()
            raise

    def is_due(self, every: int) -> bool:
        """Every so many steps, or each epoch for 0; and at the last step."""
        return self._step % (every or self._epoch) == 0 or self._step == self._last_step

    def log(self, scalars: Mapping[str, Any], vectors: Mapping[str, Tensor], batch: Batch) -> None:
        counts = {"train/skipped_steps": self._skips.skipped()[0], "data/damaged_images": batch.damaged}
        if self._logger:
            self._logger.training(self._step, {**scalars, **counts}, vectors, batch.images)

    def validate(self) -> None:
        """A new best score is saved at once."""
        if not self._datasets.validation:
            return
        replicas, options, cluster = self._learner.replicas, self._options, self._cluster
        batch_size = max(1, options.batch_size // cluster.count // replicas.micro_batches)
        embedder = Embedder(replicas, options, self._workers, cluster)
        try:
            results = validate(embedder, self._datasets.validation, batch_size)
        except FeaturesOverflow:
            cause = "as in a deep backbone whose BatchNorm statistics are still untrained"
            tqdm.write(f"step {self._step}: no scores, because the features are NaN or overflow, {cause}")
            return
        self._score = results[0].headline
        if self._logger:
            self._logger.validation(self._step, results, final=self._step == self._last_step)
            self._logger.restart_clock()
        if self._step > 0 and self._checkpoints.is_best(self._score):
            self.save()

    def save(self) -> None:
        """Put off while steps are being skipped: these weights may be the cause, and must not oust sound ones."""
        self._owes_a_save = self._skips.skipped()[1] > 0
        if not self._owes_a_save:
            self._save_now()

    def _between_steps(self) -> None:
        self._end_step()
        if self._owes_a_save:
            self.save()
        if self._profiler:
            self._profiler.step()
        if self._cluster.anyone(bool(self._signals)) and self._step < self._last_step:
            self._save_now()
            print(f"\nstopped and saved at step {self._step}; continue with --resume {self.folder}", file=sys.stderr)
            sys.exit(128 + next(iter(self._signals), signal.SIGTERM))

    def _save_now(self) -> None:
        if self._checkpoints.saved_step == self._step:
            return
        skipped = self._skips.skipped()
        self._end_step()  # the logs go first: a resumed run drops their surplus, but could not fill a gap
        if self._logger:
            self._logger.flush()
        self._checkpoints.save(self._step, self._score, skipped)
        if self._logger:
            self._logger.restart_clock()

    def _end_step(self) -> None:
        if self._logger:
            self._logger.end_step(self._step, final=self._step == self._last_step)

    def _claim_folder(self, stack: ExitStack) -> Path:
        if not self._cluster.is_main:
            return Path()
        folder = Path(self._options.out_dir) if self._options.out_dir else new_run_folder()
        stack.enter_context(locked(folder))
        if not self._options.resume and checkpoint_steps(folder):  # another run came and went since the flags were read
            raise UserError(f"--out_dir {folder} holds a run: choose another, or continue with --resume auto")
        return folder

    def _resume(self) -> None:
        require_same_classes(self.folder, self._datasets.train.class_names)
        manifest = self._checkpoints.resume()
        self._step, saved = manifest["step"], manifest["options"]
        self._skips.resume(manifest["skipped"])
        print(f"resumed:    after step {self._step} of {self.total_steps}")
        if saved["num_images"] // saved["batch_size"] != self._epoch:
            print(f"note: an epoch now has {self._epoch} steps, so the schedule and the order go on from another place")
        if self._step >= self._last_step:
            limit = "--num_epochs" if self._step >= self.total_steps else "--max_steps"
            print(f"note: no step is left, and the run keeps its options; raise {limit} to train on")

    def _open_logs(self, stack: ExitStack) -> None:
        if not self._cluster.is_main:
            return
        record = options_record(self._options, len(self._datasets.train.images))
        try:
            if not self._options.resume:
                write_class_names(self.folder, self._datasets.train.class_names)
            if self._steps or not self._options.resume:
                write_options(self.folder, record)
        except OSError as error:
            raise UserError(f"--out_dir {self.folder} can't be written ({error.strerror}): make room") from None
        self._logger = Logger(self.folder, self._options, record, self._steps, self._learner.replicas.devices)
        stack.callback(self._logger.close)
