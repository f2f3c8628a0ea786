"""A run's series of checkpoints: saving the next, and resuming from the latest sound one."""

import sys
from pathlib import Path
from typing import Any

from utils.config.options import Options
from utils.distributed.cluster import Cluster
from utils.errors import UserError
from utils.training.learner import Learner

from .contents import checkpoint_contents, layout, load_checkpoint
from .run_folder import checkpoint_path, checkpoint_steps, options_record, write_options
from .storage import (
    Checkpoint,
    DamagedCheckpoint,
    prune_checkpoints,
    scores_by_step,
    set_aside,
    write_checkpoint,
)


class Checkpoints:
    def __init__(self, run: Path, learner: Learner, options: Options, num_images: int, cluster: Cluster) -> None:
        self._run, self._learner, self._cluster = run, learner, cluster
        self._options, self._num_images = options, num_images
        self._scored_on = [Path(path).name for path in options.val_path[:1]]  # scores on other sets don't compare
        self.saved_step: int | None = None

    def resume(self) -> dict[str, Any]:
        """Load the latest that is sound, and return its manifest. Each damaged one is named and set aside."""
        damaged: list[Path] = []
        for step in reversed(self._cluster.exchange(checkpoint_steps(self._run))[0]):
            folder = checkpoint_path(self._run, step)
            try:
                manifest = self._cluster.together(lambda folder=folder: self._load(folder))[0]  # type: ignore[misc]
            except DamagedCheckpoint as error:
                print(f"warning: {error}; trying the checkpoint before it", file=sys.stderr)
                damaged.append(folder)
                continue
            for folder in damaged if self._cluster.is_main else []:
                set_aside(folder)
            self.saved_step = step
            return manifest
        raise UserError(f"every checkpoint of {self._run} is damaged: restore one, or start anew in another --out_dir")

    def is_best(self, score: float | None) -> bool:
        if score is None:
            return False
        scores = scores_by_step(self._run, self._scored_on) if self._cluster.is_main else {}
        return self._cluster.exchange(all(score > other for other in scores.values()))[0]

    def save(self, step: int, score: float | None, skipped: list[int]) -> None:
        learner, options, cluster = self._learner, self._options, self._cluster
        options.micro_batches = learner.replicas.micro_batches  # a resumed run starts with what fits
        record = options_record(options, self._num_images)
        with learner.replicas.averaged():
            backbone = learner.replicas.state_dict()
        facts: dict[str, Any] = {"step": step, "score": score, "scored_on": self._scored_on, "skipped": skipped}
        facts |= {"layout": layout(learner, cluster), "options": record}
        write_checkpoint(self._run, facts, checkpoint_contents(learner, backbone, options, cluster), cluster)
        self.saved_step = step
        try:
            if cluster.is_main:
                prune_checkpoints(self._run, options.keep_checkpoints, self._scored_on)
                write_options(self._run, record)
        except OSError as error:
            raise UserError(
                f"{self._run} can't be written ({error.strerror}): step {step} is saved; resume it"
            ) from None

    def _load(self, folder: Path) -> dict[str, Any]:
        checkpoint = Checkpoint(folder)
        load_checkpoint(checkpoint, self._learner, self._options, self._cluster)
        return checkpoint.manifest
