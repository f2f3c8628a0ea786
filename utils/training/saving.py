"""A run's series of checkpoints: when to save the next, and resuming from the latest sound one."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from utils.checkpoint import history
from utils.checkpoint.keeping import best_checkpoints, link_the_best, prune
from utils.checkpoint.run_folder import checkpoint_path, checkpoint_steps, without_nan
from utils.checkpoint.state import TrainingState
from utils.checkpoint.storage import Checkpoint, DamagedCheckpoint, add_to_manifest, all_damaged, write_checkpoint
from utils.errors import UserError
from utils.evaluation.validation import Result
from utils.messages import warn

from .record import RunRecord
from .scores import Scores, best_by, by_tag
from .skipping import SkipCounter

MOST_SKIPS_IN_A_ROW = 50  # fp16 can need 24 to find its loss scale


class Diverged(UserError):
    """The weights may be its cause, so it is the one error after which nothing is saved."""


class Checkpoints:
    def __init__(self, record: RunRecord, state: TrainingState, skips: SkipCounter) -> None:
        self._record, self._state, self._skips = record, state, skips
        self._run, self._nodes, self._options = record.run, state.nodes, state.options
        self._scores: dict[int, dict[str, Any]] = {}  # of the last validation, by its step
        self._scored_on: str | None = None  # the present validation set, which unscored checkpoints name too
        self._baseline: dict[str, float | None] = {}  # the score before the first step, by its validation set
        self._saved_step = self._tried_step = self._best_step = -1
        self.wants_save = False  # because this step is the best so far, or because a save was put off

    def resume(self) -> tuple[int, Scores]:
        """Returns the step, and its scores if it was validated. Each damaged checkpoint is named and set aside."""
        damaged: list[Path] = []
        for step in reversed(self._nodes.on_main(lambda: checkpoint_steps(self._run))):
            try:
                with self._nodes.together():
                    checkpoint = Checkpoint(checkpoint_path(self._run, step))
                    self._record.require_same_run(checkpoint)
                    self._state.load(checkpoint)
                break
            except DamagedCheckpoint as error:
                warn(f"{error.cause}; trying the checkpoint before it")
                damaged.append(checkpoint_path(self._run, step))
        else:
            raise all_damaged(self._run)
        for folder in damaged if self._nodes.is_main else ():
            earlier = len(list(folder.parent.glob(f"{folder.name}.damaged*")))
            folder.rename(folder.with_name(f"{folder.name}.damaged{earlier or ''}"))
        manifest = checkpoint.manifest
        self._saved_step, self._baseline, self._skips.counts[0] = step, manifest["baseline"], manifest["skipped"][0]
        self._scored_on = manifest["scored_on"]
        self._record.print_resume(manifest)
        return step, manifest["scores"]

    def note_scores(self, step: int, results: list[Result]) -> None:
        """Keeps the scores for that step's checkpoint, and sets `wants_save` if they are the best so far."""
        with self._nodes.together():
            score, scored_on = best_by(self._options.best_by, results)
        self._scored_on = scored_on
        if step == 0:  # the weights that the run began with are its baseline, and never its best
            self._baseline, score = {scored_on: score}, None
        facts = {"score": score, "scored_on": scored_on, "scores": without_nan(by_tag(results))}
        self._scores = {step: facts | {"checksums": [result.checksum for result in results]}}

        def is_best() -> bool:
            if score is None:
                warn(f"the score that --best_by names is NaN or inf at step {step}, so that step can't be the best")
                return False
            rivals = (each.manifest for each in best_checkpoints(self._run))
            return all(score > rival["score"] for rival in rivals if rival["scored_on"] == scored_on)

        if step == self._saved_step:  # a resume has repeated a validation that failed
            self._nodes.on_main(lambda: add_to_manifest(checkpoint_path(self._run, step), self._scores[step]))
            self._nodes.on_main(lambda: link_the_best(self._run))
        elif step > 0 and self._nodes.on_main(is_best):
            self._best_step, self.wants_save = step, True

    def save(self, step: int, now: bool = False) -> None:
        """If that step was skipped, its weights may be to blame. The save is then put off, unless `now` or best."""
        skipped = self._skips.read()
        self.wants_save = skipped.in_a_row > 0 and not now and step != self._best_step
        if self.wants_save or step == self._saved_step:
            return
        self._tried_step = step
        facts = {"step": step, "skipped": skipped[:2], "layout": self._state.layout, "baseline": self._baseline}
        facts |= {"score": None, "scored_on": self._scored_on, "scores": {}} | self._scores.get(step, {})
        facts |= self._record.for_manifest()
        shared = self._state.shared_files()
        shared = shared | {history.FILE: self._record.data.history.state()} if self._nodes.is_main else {}
        write_checkpoint(self._run, facts, chain(shared.items(), self._state.own_files()), self._nodes)
        self._saved_step = step

        def tidy() -> None:
            link_the_best(self._run)
            self._record.write(saved_step=step)
            if not skipped.in_a_row:  # a doubtful checkpoint must not oust a sound one
                prune(self._run, self._options.keep_checkpoints)

        self._nodes.on_main(tidy)

    @contextmanager
    def saving_on_error(self, step: int) -> Iterator[None]:
        """For the work between two steps. If it fails, the step is saved, and the error says what became of it."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            is_from_saving = step == self._tried_step != self._saved_step
            if not step or is_from_saving or isinstance(error, Diverged) or not self._nodes.failed_together(error):
                raise
            try:
                self.save(step, now=True)
                outcome = f"step {step} is saved; continue with --resume {self._run}"
            except Exception as second:
                outcome = f"nor could step {step} be saved: {second}"
            if isinstance(error, UserError):
                error.args = (f"{error} ({outcome})",)
            else:
                error.add_note(outcome)
            raise

    def require_no_divergence(self, step: int, at_the_end: bool = False) -> None:
        """Raises after many skipped steps in a row, or if the run ends on several that no loss scale explains."""
        _, in_a_row, is_hopeless = self._skips.read()
        if in_a_row >= MOST_SKIPS_IN_A_ROW or (at_the_end and is_hopeless and in_a_row > 1):
            steps = self._nodes.on_main(lambda: checkpoint_steps(self._run))
            way_out = "no checkpoint is from before the update that led there, so start anew"
            if sound := [each for each in steps if each < step - in_a_row]:
                first = "move the later ones out of checkpoints/, and " if sound != steps else ""
                way_out = f"the last sound checkpoint is {checkpoint_path(self._run, sound[-1])}: {first}resume"
            way_out += " with a lower --lr, with --clip_grad_norm or with --precision bf16"
            if gaps := [title for title, values in self._record.data.train.columns.items() if np.isnan(values).any()]:
                way_out += f"; but the column {gaps[0]!r} has missing numbers, so first see that your code masks NaN"
            raise Diverged(
                f"the run diverged: the last {in_a_row} steps all gave NaN or inf, and were skipped; {way_out}"
            )
        if at_the_end and is_hopeless:
            warn(f"step {step}, the last, gave NaN or inf, and was skipped")

    def warn_if_worse_than_the_start(self) -> None:
        for best in best_checkpoints(self._run)[-1:] if self._nodes.is_main else ():
            score, baseline = best.manifest["score"], self._baseline.get(best.manifest["scored_on"])
            if baseline is not None and score < baseline:
                warn(
                    f"the best checkpoint scores {score:.4f}, which is below the {baseline:.4f} of the weights that "
                    "the run began with: use those weights, or train again with a lower --lr"
                )
