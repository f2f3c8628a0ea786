"""A run's series of checkpoints: saving the next, keeping the best, and resuming from the latest sound one."""

import sys
from pathlib import Path
from typing import Any

from utils.config.options import Options
from utils.distributed.cluster import Cluster
from utils.distributed.devices import default_gpus
from utils.errors import USER_ERRORS, UserError
from utils.evaluation.validation import Result
from utils.training import nonfinite
from utils.training.components import Components
from utils.training.datasets import Datasets
from utils.training.nonfinite import SkipGuard
from utils.training.schedule import Schedule

from .contents import layout, load_checkpoint, own_files, shared_files
from .data_changes import describe_changes, write_image_index
from .pruning import is_best, last_sound_checkpoint, prune_checkpoints
from .run_folder import (
    checkpoint_path,
    checkpoint_steps,
    options_record,
    require_same_classes,
    write_class_names,
    write_options,
)
from .storage import Checkpoint, DamagedCheckpoint, amend_manifest, set_aside, write_checkpoint

Scores = dict[str, float | None]
_UNSCORED: dict[str, Any] = {"score": None, "scored_on": None, "scores": {}}


class Checkpoints:
    def __init__(self, run: Path, components: Components, options: Options, data: Datasets, cluster: Cluster) -> None:
        self._run, self._components, self._cluster = run, components, cluster
        self._options, self._data = options, data
        self._saved_step: int | None = None
        self._scored: dict[int, dict[str, Any]] = {}  # the latest validation, by its step
        self.save_is_overdue = False

    def resume(self, skips: SkipGuard, schedule: Schedule) -> tuple[int, Scores]:
        """Returns the step, and its scores if it was validated. Each damaged checkpoint is named and set aside."""
        self._cluster.in_unison(lambda: require_same_classes(self._run, self._data.train.class_names))
        manifest = self._load_latest()
        step, saved = manifest["step"], manifest["options"]
        self._saved_step = step
        skips.resume(manifest["skipped"][0])
        print(f"resumed:    after step {step} of {schedule.total_steps}")
        if self._cluster.is_main and (changes := describe_changes(self._run, self._data.train, saved["num_images"])):
            print(f"warning: the training set has changed since the run was saved: {changes}", file=sys.stderr)
        if saved["num_images"] // saved["batch_size"] != schedule.steps_per_epoch:
            place = "so the schedule and the order go on from another place"
            print(f"note: an epoch now has {schedule.steps_per_epoch} steps, {place}")
        if step >= schedule.last_step:
            limit = "--num_epochs" if step >= schedule.total_steps else "--max_steps"
            print(f"note: no step is left, and the run keeps its options; raise {limit} to train on")
        return step, manifest.get("scores", {})

    def describe_run(self, steps: range) -> dict[str, Any]:
        """Writes run.json, classes.jsonl and images.npy, and returns what run.json holds."""
        record = self._record()

        def write() -> None:
            try:
                if not self._options.resume:
                    write_class_names(self._run, self._data.train.class_names)
                if steps or not self._options.resume:
                    write_options(self._run, record)
                    write_image_index(self._run, self._data.train)
            except OSError as error:
                raise UserError(f"--out_dir {self._run} can't be written ({error.strerror}): make room") from None

        self._cluster.on_main(write)
        print(f"run:        {self._run}; watch it with: tensorboard --logdir {self._run}", flush=True)
        return record

    def save(self, step: int, skips: SkipGuard, now: bool = False) -> None:
        """Put off while steps are being skipped, unless `now`: these weights may be the cause."""
        counts, components, cluster = skips.counts(), self._components, self._cluster
        self.save_is_overdue = counts.in_a_row > 0 and not now
        if self._saved_step == step or self.save_is_overdue:
            return
        record = self._record()
        facts = {"step": step, "skipped": counts[:2], "layout": layout(components, cluster), "options": record}
        files = shared_files(components, cluster).items(), own_files(components, cluster)
        facts |= self._scored.get(step, _UNSCORED)
        write_checkpoint(self._run, facts, (file for part in files for file in part), cluster)
        self._saved_step = step

        def tidy() -> None:
            try:
                write_options(self._run, record)
            except OSError as error:
                cause = f"{self._run} can't be written ({error.strerror})"
                raise UserError(f"{cause}: step {step} is saved; make room, and resume") from None
            if not counts.in_a_row:  # a doubtful checkpoint must not oust a sound one
                prune_checkpoints(self._run, self._options.keep_checkpoints)

        cluster.on_main(tidy)

    def save_after(self, error: Exception, step: int, skips: SkipGuard) -> None:
        """Saves what an error between steps would lose, and adds to that error what became of it."""
        if isinstance(error, Diverged) or not self._cluster.all_failed_with(error):
            return
        try:
            self.save(step, skips, now=True)
            outcome = f"step {step} is saved; continue with --resume {self._run}"
        except Exception as second:
            outcome = "" if str(second) == str(error) else f"nor could step {step} be saved: {second}"
        if outcome and isinstance(error, USER_ERRORS):
            error.args = (f"{error} ({outcome})",)
        elif outcome:
            error.add_note(outcome)

    def note_scores(self, step: int, result: Result, scores: Scores) -> bool:
        """Returns whether this step is the best so far, and has yet to be saved."""
        facts = {"score": result.headline, "scored_on": result.checksum, "scores": scores}
        self._scored = {step: facts}
        if self._saved_step != step:
            path = self._data.val_paths[:1]
            return self._cluster.on_main(lambda: is_best(self._run, result.headline, result.checksum, path))

        def amend() -> None:
            amend_manifest(checkpoint_path(self._run, step), facts)
            prune_checkpoints(self._run, self._options.keep_checkpoints)

        self._cluster.on_main(amend)
        return False

    def require_no_divergence(self, step: int, skips: SkipGuard, at_the_end: bool = False) -> None:
        """One skipped step may be one bad batch, and fp16 skips several while it looks for its loss scale."""
        counts = skips.counts()
        if counts.in_a_row >= nonfinite.MOST_SKIPS_IN_A_ROW or (at_the_end and counts.hopeless and counts.in_a_row > 1):
            sound = self._cluster.on_main(lambda: last_sound_checkpoint(self._run, step - counts.in_a_row))
            raise Diverged(
                f"the run diverged: the last {counts.in_a_row} steps all gave NaN or inf, and were skipped; {sound} "
                "with a lower --lr, with --clip_grad_norm or with --precision bf16"
            )
        if at_the_end and counts.hopeless:
            print(f"warning: step {step}, the last, gave NaN or inf, and was skipped", file=sys.stderr)

    def _record(self) -> dict[str, Any]:
        """The options, with what the run has learnt in place of those that were left open."""
        options, replicas = self._options, self._components.replicas()[0]
        margin = self._components.by_name["head"].module.margin
        learnt = {name: value for name in ("margin", "scale") if isinstance(value := getattr(margin, name), float)}
        return options_record(options) | {
            **(learnt if type(margin) is options.margin_type else {}),
            "out_dir": str(self._run),
            "gpus": options.gpus or default_gpus(),
            "val_path": self._data.val_paths,
            "num_classes": self._data.num_classes,
            "pretrained": options.pretrained or replicas.backbones[0].default_weights,
            "micro_batches": replicas.micro_batches,  # a resumed run starts with what fits
            "num_images": len(self._data.train.images),
        }

    def _load_latest(self) -> dict[str, Any]:
        damaged: list[Path] = []
        for step in reversed(self._cluster.on_main(lambda: checkpoint_steps(self._run))):
            folder = checkpoint_path(self._run, step)
            try:
                manifest = self._cluster.in_unison(lambda folder=folder: self._load(folder))  # type: ignore[misc]
            except DamagedCheckpoint as error:
                print(f"warning: {error}; trying the checkpoint before it", file=sys.stderr)
                damaged.append(folder)
                continue
            for folder in damaged if self._cluster.is_main else []:
                set_aside(folder)
            return manifest
        raise UserError(f"every checkpoint of {self._run} is damaged: restore one, or start anew in another --out_dir")

    def _load(self, folder: Path) -> dict[str, Any]:
        checkpoint, present = Checkpoint(folder), self._record()
        for name in ("backbone", "feature_dim", "num_classes", "sub_centers", "optimizer"):
            if (saved := checkpoint.manifest["options"][name]) != present[name]:
                raise UserError(
                    f"{folder} has --{name} {saved}, but this run has {present[name]}: "
                    f"resume with the same, or start a new run from its backbone with --pretrained {folder}"
                )
        load_checkpoint(checkpoint, self._components, self._options.seed, self._cluster)
        return checkpoint.manifest


class Diverged(UserError):
    pass
