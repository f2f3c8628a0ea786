"""What a run writes of itself beside its checkpoints, and what a resume compares with that."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from heads import Margin
from models import Replicas
from utils.checkpoint import run_folder
from utils.checkpoint.storage import Checkpoint
from utils.datasets import Datasets
from utils.devices import default_gpus
from utils.errors import UserError
from utils.files import write_durably
from utils.messages import note, warn
from utils.options import Options

from .origin import checksums_of_inputs, class_name, describe_start
from .schedule import Schedule

_FIXED_FOR_A_RUN = "backbone", "backbone_args", "mean", "std", "feature_dim", "num_classes", "sub_centers", "optimizer"


class RunRecord:
    def __init__(
        self,
        run: Path,
        options: Options,
        data: Datasets,
        schedule: Schedule,
        replicas: Replicas,
        margin: Margin,
        trainer: type,
    ) -> None:
        self.run, self.data, self._options, self._schedule = run, data, options, schedule
        self._replicas, self._margin, self._trainer = replicas, margin, trainer
        self._earlier = run_folder.read_options(run) if options.resume else {}
        self._starts = self._earlier.get("starts", [])

    def options(self) -> dict[str, Any]:
        """The options, with what the run has learnt in place of those that were left open."""
        options, margin = self._options, self._margin
        record = {"format_version": run_folder.FORMAT_VERSION, **asdict(options)}
        del record["flags"]  # they are in `starts`
        if type(margin) is options.margin_type:  # its defaults, since the trainer may be scheduling its values
            if options.margin is None and not options.margin_by_size:
                record["margin"] = margin.default_margin
            record["scale"] = options.scale or margin.default_scale
        return record | {
            "out_dir": str(self.run),
            "gpus": options.gpus or default_gpus(),
            "val_path": self.data.val_paths,
            "num_classes": self.data.num_classes,
            "pretrained": options.pretrained or self._replicas.backbones[0].default_weights,
            "micro_batches": self._replicas.micro_batches,  # a resumed run starts with what fits
            "num_images": len(self.data.train.images),
            "trainer": class_name(self._trainer),
        }

    def for_manifest(self) -> dict[str, Any]:
        return {"options": self.options(), "steps_per_epoch": self._schedule.steps_per_epoch}

    def begin(self, steps: range) -> None:
        """Writes the files beside the checkpoints. A resume that has no step left changes none."""
        run, data, record = self.run, self.data, self.options()
        with self._writing(""):
            if steps or not self._options.resume:
                start, patches = describe_start(self._trainer, self._options, steps.start - 1)
                start["changed"] = {name: was for name, was in self._earlier.items() if record.get(name, was) != was}
                self._starts.append(start | checksums_of_inputs(data.unflipped, self._options))
                self.write(steps.start - 1 if self._options.resume else None)  # first: it marks the folder as a run's
                for name, patch in patches.items():
                    write_durably(run / name, [patch])
                run_folder.write_image_index(run, data.train)
                run_folder.write_column_names(run, data.train.columns.names)
            if not self._options.resume:
                run_folder.write_names(run / "classes.jsonl", data.train.class_names)
                (run / "held_out.jsonl").unlink(missing_ok=True)  # of a start that saved nothing
            if data.earlier.held_out:
                run_folder.write_names(run / "held_out.jsonl", data.earlier.held_out.names)
        print(f"run:        {run}; watch it with: tensorboard --logdir {run}", flush=True)

    def write(self, saved_step: int | None) -> None:
        """Writes run.json."""
        with self._writing("" if saved_step is None else f"step {saved_step} is saved; "):
            record = self.options() | {"has_saved": saved_step is not None, "starts": self._starts}
            run_folder.write_options(self.run, record)

    def require_same_run(self, checkpoint: Checkpoint) -> None:
        """Refuses to resume with other classes, another trainer, or other options that shape the weights."""
        run_folder.require_same_classes(self.run, self.data.train.class_names)
        saved, present = checkpoint.manifest["options"], self.options()
        if saved["trainer"] not in (None, present["trainer"]):
            raise UserError(
                f"{self.run} was trained by the class {saved['trainer']}, and this is {present['trainer']}: resume "
                f"with the script that made the run, or start a new run with --pretrained {self.run}"
            )
        for name in _FIXED_FOR_A_RUN:
            if saved[name] != present[name]:
                raise UserError(
                    f"{checkpoint.folder} has --{name} {saved[name]}, but this run has {present[name]}: "
                    f"resume with the same, or start a new run from its backbone with --pretrained {checkpoint.folder}"
                )

    def print_resume(self, manifest: dict[str, Any]) -> None:
        """Says where the run goes on, and what has changed in its data."""
        step, schedule, saved_images = manifest["step"], self._schedule, manifest["options"]["num_images"]
        print(f"resumed:    after step {step} of {schedule.total_steps}")
        if self._replicas.nodes.is_main and (
            changes := run_folder.describe_changes(self.run, self.data.train, saved_images)
        ):
            warn(f"the training set has changed since the run was saved: {changes}")
        if manifest["steps_per_epoch"] != schedule.steps_per_epoch:
            place = "so the schedule and the order go on from another place"
            note(f"an epoch now has {schedule.steps_per_epoch} steps, {place}")
        if step >= schedule.last_step:
            limit = "--num_epochs" if step >= schedule.total_steps else "--max_steps"
            note(f"no step is left, and the run keeps its options; raise {limit} to train on")

    @contextmanager
    def _writing(self, reassurance: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"--out_dir {self.run} can't be written ({error.strerror}): {reassurance}make room"
            ) from None
