"""A run's series of checkpoints: saving the next, keeping the best, and resuming from the latest sound one."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models import Probe, Replicas
from models.flat import FlatBuffers
from models.replay import random_states, set_random_states
from utils.checkpoint import history
from utils.checkpoint.run_folder import (
    checkpoint_path,
    checkpoint_steps,
    describe_changes,
    options_record,
    require_same_classes,
    without_nan,
    write_column_names,
    write_image_index,
    write_names,
    write_options,
)
from utils.checkpoint.storage import (
    Checkpoint,
    DamagedCheckpoint,
    all_damaged,
    amend_manifest,
    is_best,
    last_sound_checkpoint,
    note_a_new_set,
    prune_checkpoints,
    rivalry,
    set_aside,
    write_checkpoint,
)
from utils.checkpoint.trained import another_network
from utils.cluster import Cluster
from utils.datasets import Datasets
from utils.devices import default_gpus, seed_devices
from utils.errors import UserError, may_be_out_of_memory
from utils.evaluation.validation import Result
from utils.files import write_durably
from utils.messages import note, warn
from utils.options import DEFAULTS, Options
from utils.outputs import record_in

from .components import Components
from .guards import SkipGuard
from .origin import class_name, describe_start
from .schedule import Schedule
from .scores import Scores, by_tag, standing

_UNSCORED: dict[str, Any] = {"score": None, "scored_on": None, "scores": {}}
_FIXED_FOR_A_RUN = "backbone", "backbone_args", "mean", "std", "feature_dim", "num_classes", "sub_centers", "optimizer"

MOST_SKIPS_IN_A_ROW = 50  # fp16 can need 24 to find its loss scale
OWN_FILES = {"backbone": "backbone.pt", "ema": "ema.pt"}  # so that evaluating and exporting read nothing else


class Checkpoints:
    def __init__(
        self,
        run: Path,
        components: Components,
        options: Options,
        data: Datasets,
        schedule: Schedule,
        cluster: Cluster,
        trainer: type,
    ) -> None:
        self._run, self._components, self._cluster = run, components, cluster
        self._options, self._data, self._schedule, self._trainer = options, data, schedule, trainer
        self._starts: list[dict[str, Any]] = record_in(run / "run.json").get("starts", []) if options.resume else []
        self._saved_step: int | None = None
        self._scored: dict[int, dict[str, Any]] = {}  # the latest validation, by its step
        self.save_is_overdue = False

    def resume(self, skips: SkipGuard) -> tuple[int, Scores]:
        """Returns the step, and its scores if it was validated. Each damaged checkpoint is named and set aside."""
        self._cluster.in_unison(require_same_classes, self._run, self._data.train.class_names)
        manifest, schedule = self._load_latest(), self._schedule
        step, saved = manifest["step"], manifest["options"]
        self._saved_step = step
        skips.resume(manifest["skipped"][0])
        print(f"resumed:    after step {step} of {schedule.total_steps}")
        changes = describe_changes(self._run, self._data.train, saved["num_images"]) if self._cluster.is_main else ""
        if changes:
            warn(f"the training set has changed since the run was saved: {changes}")
        if manifest.get("steps_per_epoch", saved["num_images"] // saved["batch_size"]) != schedule.steps_per_epoch:
            place = "so the schedule and the order go on from another place"
            note(f"an epoch now has {schedule.steps_per_epoch} steps, {place}")
        if step >= schedule.last_step:
            limit = "--num_epochs" if step >= schedule.total_steps else "--max_steps"
            note(f"no step is left, and the run keeps its options; raise {limit} to train on")
        return step, manifest.get("scores", {})

    def describe_run(self, steps: range) -> dict[str, Any]:
        """Writes the files beside the checkpoints, and returns the options as run.json has them."""
        record, run, data = self._record(), self._run, self._data

        def write() -> None:
            try:
                if steps or not self._options.resume:
                    start, changes = describe_start(self._trainer, self._options, steps.start - 1)
                    earlier = record_in(run / "run.json") if self._options.resume else record
                    start["changed"] = {
                        name: earlier[name] for name in record if earlier.get(name, record[name]) != record[name]
                    }
                    self._starts.append(start)
                    self._write_record(record)  # first, because it marks the folder as a run's
                    for name, patch in changes.items():
                        write_durably(run / name, [patch])
                    write_image_index(run, data.train)
                    write_column_names(run, data.train.columns.names)
                if not self._options.resume:
                    write_names(run / "classes.jsonl", data.train.class_names)
                    (run / "held_out.jsonl").unlink(missing_ok=True)  # of a start that saved nothing
                if data.earlier.held_out:
                    write_names(run / "held_out.jsonl", data.earlier.held_out.names)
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
        shared = shared_files(components, cluster) | self._facts_of_the_model()
        files = chain(shared.items(), own_files(components, cluster))
        facts |= {"steps_per_epoch": self._schedule.steps_per_epoch, **self._scored.get(step, _UNSCORED)}
        write_checkpoint(self._run, facts, files, cluster)
        self._saved_step = step

        def tidy() -> None:
            try:
                self._write_record(record)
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
        if outcome and isinstance(error, UserError):
            error.args = (f"{error} ({outcome})",)
        elif outcome:
            error.add_note(outcome)

    def note_scores(self, step: int, results: list[Result]) -> bool:
        """Returns whether this step is the best so far, and has yet to be saved."""
        run, cluster, best_by = self._run, self._cluster, self._options.best_by
        score, scored_on = cluster.in_unison(standing, results, best_by)
        if step == 0:  # the baseline has only shown that --best_by names a score
            return False
        if score is None and cluster.is_main:
            warn(f"{best_by}, which --best_by names, is NaN or inf at step {step}, so that step can't be the best")
        facts: dict[str, Any] = {"score": score, "scored_on": scored_on, "scores": without_nan(by_tag(results))}
        facts["checksums"] = [result.checksum for result in results]
        self._scored, path = {step: facts}, rivalry(self._data.val_paths, best_by)
        cluster.on_main(lambda: note_a_new_set(run, scored_on, path))
        if self._saved_step != step:
            return cluster.on_main(lambda: score is not None and is_best(run, score, scored_on, path))

        def amend() -> None:
            amend_manifest(checkpoint_path(self._run, step), facts)
            prune_checkpoints(self._run, self._options.keep_checkpoints)

        self._cluster.on_main(amend)
        return False

    def require_no_divergence(self, step: int, skips: SkipGuard, at_the_end: bool = False) -> None:
        """One skipped step may be one bad batch, and fp16 skips several while it looks for its loss scale."""
        counts = skips.counts()
        if counts.in_a_row >= MOST_SKIPS_IN_A_ROW or (at_the_end and counts.hopeless and counts.in_a_row > 1):
            sound = self._cluster.on_main(lambda: last_sound_checkpoint(self._run, step - counts.in_a_row))
            gaps = [title for title, values in self._data.train.columns.items() if np.isnan(values).any()]
            hint = (
                f"; but the column {gaps[0]!r} has missing numbers, so first see that your code masks NaN"
                if gaps
                else ""
            )
            raise Diverged(
                f"the run diverged: the last {counts.in_a_row} steps all gave NaN or inf, and were skipped; {sound} "
                f"with a lower --lr, with --clip_grad_norm or with --precision bf16{hint}"
            )
        if at_the_end and counts.hopeless:
            warn(f"step {step}, the last, gave NaN or inf, and was skipped")

    def _facts_of_the_model(self) -> dict[str, object]:
        """What the weights compute, and whom they have seen. All processes must call this."""
        replicas, ema = self._components.replicas()[0], self._components.by_name.get("ema")

        def probe() -> dict[str, Any]:
            backbone, size = replicas.backbones[0], self._options.size
            for _ in range(2):
                try:
                    return asdict(Probe.of(backbone, size))
                except Exception as error:  # it must not cost the checkpoint
                    if not (isinstance(error, RuntimeError) and may_be_out_of_memory(error)):
                        break
                self._components.free_memory()
            return asdict(Probe.without_features(backbone, size))

        def files() -> dict[str, object]:
            probes = {"backbone.pt": probe()}
            if ema:
                with ema.module.applied(ema.module.state_dict()):
                    probes["ema.pt"] = probe()
            return {"probe.pt": probes, history.FILE: self._data.history.state()}

        with replicas.averaged():
            return self._cluster.in_unison(files if self._cluster.is_main else dict)

    def _write_record(self, record: dict[str, Any]) -> None:
        write_options(self._run, record | {"has_saved": self._saved_step is not None, "starts": self._starts})

    def _record(self) -> dict[str, Any]:
        """The options, with what the run has learnt in place of those that were left open."""
        options, replicas = self._options, self._components.replicas()[0]
        margin = self._components.by_name["head"].module.margin
        # Not the loss's present values, which the trainer may be scheduling.
        defaults = {"margin": None if options.margin_by_size else margin.default_margin, "scale": margin.default_scale}
        learnt = {name: value for name, value in defaults.items() if getattr(options, name) is None}
        return options_record(options) | {
            **(learnt if type(margin) is options.margin_type else {}),
            "out_dir": str(self._run),
            "gpus": options.gpus or default_gpus(),
            "val_path": self._data.val_paths,
            "num_classes": self._data.num_classes,
            "pretrained": options.pretrained or replicas.backbones[0].default_weights,
            "micro_batches": replicas.micro_batches,  # a resumed run starts with what fits
            "num_images": len(self._data.train.images),
            "trainer": class_name(self._trainer),
        }

    def _load_latest(self) -> dict[str, Any]:
        damaged: list[Path] = []
        for step in reversed(self._cluster.on_main(lambda: checkpoint_steps(self._run))):
            folder = checkpoint_path(self._run, step)
            try:
                manifest = self._cluster.in_unison(self._load, folder)
            except DamagedCheckpoint as error:
                warn(f"{error.cause}; trying the checkpoint before it")
                damaged.append(folder)
                continue
            if self._cluster.is_main:
                for folder in damaged:
                    set_aside(folder)
            return manifest
        raise all_damaged(self._run)

    def _load(self, folder: Path) -> dict[str, Any]:
        checkpoint, present = Checkpoint(folder), self._record()
        trainer = checkpoint.manifest["options"].get("trainer", present["trainer"])  # formats 1 and 2 don't say
        if trainer != present["trainer"]:
            raise UserError(
                f"{self._run} was trained by the class {trainer}, and this is {present['trainer']}: resume with the "
                f"script that made the run, or start a new run with --pretrained {self._run}"
            )
        for name in _FIXED_FOR_A_RUN:
            saved = checkpoint.manifest["options"].get(name, DEFAULTS[name])
            if saved != present[name]:
                raise UserError(
                    f"{folder} has --{name} {saved}, but this run has {present[name]}: "
                    f"resume with the same, or start a new run from its backbone with --pretrained {folder}"
                )
        load_checkpoint(checkpoint, self._components, self._options, self._cluster)
        return checkpoint.manifest


class Diverged(UserError):
    """The weights may be its cause, so it is the one error after which nothing is saved."""


def shared_files(components: Components, cluster: Cluster) -> dict[str, object]:
    """What all processes have in common. All must call this, and only the main one gets the files."""
    files: dict[str, object] = {}
    training: dict[str, Any] = {}
    for component in components:
        state = component.save()
        if cluster.is_main:
            training[component.name] = on_host(state, component.name)
    if not cluster.is_main:
        return {}
    for name, file in OWN_FILES.items():
        if name in training:
            files[file] = training[name].pop("module")
    return files | {"training.pt": training}


def own_files(components: Components, cluster: Cluster) -> Iterator[tuple[str, object]]:
    """This process's files, each made only when it is asked for."""
    statistics = [buffers.packed() for component in components for buffers in component.own_buffers()]
    process = {"statistics": on_host(statistics, "backbone"), "random": random_states(components.devices)}
    yield f"process-{cluster.rank}.pt", process
    for component in components:
        yield from component.pieces()


def layout(components: Components, cluster: Cluster) -> list[object]:
    """Where this is the same, each replica gets back its own statistics and random state."""
    return [cluster.count, len(components.devices), components.devices[0].type]


@torch.no_grad()
def load_checkpoint(checkpoint: Checkpoint, components: Components, options: Options, cluster: Cluster) -> None:
    saved = checkpoint.training_state()
    for name in sorted(saved.keys() - components.by_name.keys()):
        if name != "ema":
            raise UserError(
                f'{checkpoint.folder} holds "{name}", which this trainer never adds, so it would be lost: resume with '
                f"the script that made the run, or start a new run with --pretrained {checkpoint.folder}"
            )
        note("without --ema, the checkpoint's moving average is not carried on")
    own_buffers: list[FlatBuffers] = []  # of the replicas that were loaded
    for component in components:
        if component.name not in saved:
            component.start_afresh()
            continue
        state = saved[component.name]
        if component.name in OWN_FILES:
            state["module"] = checkpoint.read(OWN_FILES[component.name])
        component.load(checkpoint, state)
        own_buffers += component.own_buffers()
    if probe := checkpoint.probe("backbone.pt"):  # now, while every replica has the statistics of that file
        _require_same_network(checkpoint, components.replicas()[0], probe, options)

    if checkpoint.manifest["layout"] == layout(components, cluster):
        process = checkpoint.read(f"process-{cluster.rank}.pt")
        for buffers, statistics in zip(own_buffers, process["statistics"], strict=True):
            buffers.unpack(statistics)
        set_random_states(components.devices, process["random"])
    else:
        seed_devices(components.devices, options.seed + checkpoint.manifest["step"], cluster.nodes)


def _require_same_network(checkpoint: Checkpoint, replicas: Replicas, probe: Probe, options: Options) -> None:
    first = replicas.backbones[0]
    if (first.mean, first.std) != (probe.mean, probe.std):
        note(f"the pixels keep the run's mean {probe.mean} and deviation {probe.std}")
        replicas.set_pixel_statistics(probe.mean, probe.std)
    try:
        if probe.size == options.size and not probe.fits(first):
            raise another_network(checkpoint.folder, options.backbone)
    except RuntimeError as error:
        if not may_be_out_of_memory(error):  # no step fits where two images don't, and the first will say so
            raise


def on_host(state: Any, name: str) -> Any:
    """A copy that `torch.load(weights_only=True)` will accept. Of a view, torch.save would write all the storage."""
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, Mapping):
        return {key: on_host(value, name) for key, value in state.items()}
    if isinstance(state, list | tuple):
        values = [on_host(value, name) for value in state]
        return values if isinstance(state, list) else tuple(values)
    if isinstance(state, np.generic):
        return state.item()
    if state is None or isinstance(state, int | float | str | bytes | torch.dtype):
        return state
    raise UserError(f'"{name}" has state of type {type(state).__name__}, which a checkpoint can\'t hold: use a tensor')
