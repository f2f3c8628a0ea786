"""From the options to the data of a run."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import data
from data.formats.description import describe
from models.pretrained import file_of
from utils.checkpoint.history import History, history_of, trained_identities
from utils.checkpoint.run_folder import read_class_names, read_column_names
from utils.checkpoint.storage import DamagedCheckpoint, all_damaged
from utils.checkpoint.trained import stored_backbone
from utils.errors import UserError
from utils.messages import note
from utils.nodes import Nodes
from utils.options import DEFAULTS, Options

HELD_OUT = "hold_out"  # the name of that validation set
_MAY_DIFFER = (
    "data_path", "val_path", "pretrained", "recipe", "recipe_values", "gpus", "num_workers", "worker_start", "flags",
)  # fmt: skip


@dataclass
class Datasets:
    train: data.Labelled
    validation: dict[str, data.ValidationSet]
    augmentation: data.Augmentation
    num_classes: int  # of the head: the data's, or --num_classes if that is more
    val_paths: list[str]
    max_damaged: float
    warnings: list[str]  # for the plan
    unflipped: data.Labelled  # `train`, without the classes that --flipped_classes adds
    earlier: History  # whom the weights had seen before this start, and who is held out

    @cached_property
    def history(self) -> History:
        """With this run's training set too, as a checkpoint stores it."""
        return self.earlier.after(self.unflipped)

    def batches(
        self, order: data.Order, augmentation: data.Augmentation, steps: range, workers: data.Workers, nodes: Nodes
    ) -> AbstractContextManager[Iterator[data.Batch]]:
        """This process's share of each step's batch."""
        rows = nodes.mine(order.batch_size)
        return data.training_batches(
            self.train, order, augmentation, steps, workers, max_damaged=self.max_damaged, rows=rows
        )

    def require_same_on_all(self, nodes: Nodes, options: Options, num_devices: int) -> None:
        """Refuses nodes that differ in their data, flags or GPUs. Each may keep the data at a path of its own."""
        if nodes.count == 1:
            return
        names = zlib.crc32(b"")
        for name in self.train.class_names:
            names = zlib.crc32(os.fsencode(f"{name}/"), names)
        facts = {
            "the number of images": len(self.train.images),
            "the checksum of the labels": zlib.crc32(self.train.labels.tobytes()),
            "the checksum of the class names": names,
            "the checksum of the columns": [zlib.crc32(each.tobytes()) for each in self.train.columns.values()],
            "the size of each validation set": [len(each.images) for each in self.validation.values()],
            **{f"--{name}": value for name, value in asdict(options).items() if name not in _MAY_DIFFER},
            "the number of --gpus": num_devices,
        }
        nodes.require_same(facts)


def open_datasets(options: Options) -> Datasets:
    rules = {"shared_names": options.shared_names, "lenient": "data_path" in options.lenient_reading}
    with data.reading(rebuild_index=options.rebuild_index, **rules):
        return _opened(options)


def _opened(options: Options) -> Datasets:
    paths = options.data_paths
    val_paths = list(options.val_path) or [path for path in paths if data.has_query_and_gallery(Path(path))]
    with data.reading(lenient="val_path" in options.lenient_reading):
        validation = open_validation_sets(val_paths, options.class_depth)
    sets = open_training_sets(paths, options.class_depth)
    if sets:
        unflipped = join_training_sets(sets, paths, options.min_images, options.resume)
        if not (options.resume or options.keep_centers) and len(unflipped.labels) == len(unflipped.class_names):
            cause = f"no class has two images, by {unflipped.source}"
            raise UserError(f"{' and '.join(paths)}: {cause}; check the labels, and for folders --class_depth")
    else:
        unflipped = data.builtin_training_set(options.num_classes)
        validation = validation or {"builtin": data.builtin_validation_set()}
    data.image_checksums(unflipped.images)  # read now, and not at the first save

    earlier, split = _resumed(options, unflipped) if options.resume else _begun(options, unflipped, sets)
    if split:
        unflipped = split.train
    if split and options.hold_out and len(split.held_out.class_names) > 1:
        validation = {HELD_OUT: split.held_out} | validation
    warnings = list(data.label_warnings(unflipped)) if sets else []
    unflipped = replace(unflipped, columns=_with_lasting_indices(unflipped.columns, options))
    train = data.with_flipped_classes(unflipped) if options.flipped_classes else unflipped
    strengths = {each.name: getattr(options, each.name) for each in fields(data.Augmentation) if each.name in DEFAULTS}
    datasets = Datasets(
        train,
        validation,
        data.Augmentation(options.size, **strengths),
        max(options.num_classes, len(train.class_names)),
        val_paths,
        options.max_damaged,
        warnings,
        unflipped,
        earlier,
    )
    if val_paths:
        trained = (datasets.history if sets else earlier).trained
        is_allowed = options.allow_overlap or "val_path" in options.lenient_reading
        data.require_unseen(validation, trained, is_allowed, options.shared_names)
    return datasets


def _with_lasting_indices(columns: data.Columns, options: Options) -> data.Columns:
    """A name keeps the index that it had before a resume. In an input, it keeps the one that --pretrained gave it."""
    if not columns.names:
        return columns
    source = options.resume or options.pretrained or "none"
    stored = None if source in ("none", "imagenet") else stored_backbone(source)
    earlier = stored.probe.input_names if stored and stored.probe else {}
    if options.resume:
        # A run that stored no names also counted the cameras that only its held-out images had.
        as_read = {title: names[: columns[title].max() + 1] for title, names in columns.names.items()}
        earlier = as_read | read_column_names(Path(source)) | earlier
    return columns.like(columns.kinds(earlier))


def _begun(options: Options, everything: data.Labelled, sets: list[data.Labelled]) -> tuple[History, data.Split | None]:
    """A new run holds out only identities that the weights of --pretrained have not seen."""
    source, trained = options.pretrained or "none", None
    if source not in ("none", "imagenet"):
        trained = trained_identities(source)
        if trained is None and options.keep_centers and sets:  # InsightFace's centres are those of the first set
            trained = [data.Identities.of(sets[0])]
        if options.hold_out and trained is None and file_of(source).exists():
            note(f"--pretrained {source} does not say whom it was trained on, so --hold_out can't avoid them")
        if options.hold_out and trained and not len(trained[-1].names.text):
            cause = "is an export, which names nobody, so --hold_out avoids only identities with the same images"
            note(f"--pretrained {source} {cause}; its run knows their names too")
    if not options.hold_out:
        return History(trained or []), None
    split = data.hold_out(everything, options.hold_out, trained or [], options.shared_names)
    return History(trained or [], data.Identities.of(split.held_out), split.set_aside), split


def _resumed(options: Options, everything: data.Labelled) -> tuple[History, data.Split | None]:
    run = Path(options.resume or "")
    try:
        history = history_of(run, everything)
    except DamagedCheckpoint:
        raise all_damaged(run) from None
    if options.hold_out and history.held_out is None:
        raise UserError(f"--hold_out: {run} began without it, and has trained on all: drop it, or use --val_path")
    return history, history.split(everything, run, to_train=True) if history.held_out else None


def open_training_sets(paths: Sequence[str], class_depth: int) -> list[data.Labelled]:
    return [data.open_training_set(Path(path), class_depth) for path in paths]


def join_training_sets(
    sets: list[data.Labelled], paths: Sequence[str], min_images: int, run: str | Path | None = None
) -> data.Labelled:
    """Joined classes are named after their sets. In a `run`, a description that replaces a table keeps its name."""
    named = list(map(Path, paths))
    if run and len(sets) > 1 and Path(run, "classes.jsonl").exists():
        known = {part for name in read_class_names(Path(run)) for part in name.split("/")[:-1]}
        named = [path if path.name in known else describe(path).path for path in named]
    train = data.join_sets(sets, named)
    if len(train.class_names) < 2:
        names = f", {str(train.class_names[0])!r}" if len(train.class_names) else " at most"
        raise UserError(
            f"{' and '.join(paths)}: all its {len(train.images):,} images are of one class{names}, "
            "which can teach nothing: check the labels, and for folders --class_depth"
        )
    return data.without_small_classes(train, min_images)


def open_validation_sets(paths: list[str], class_depth: int) -> dict[str, data.ValidationSet]:
    """Each under its file's or folder's name, made safe for a TensorBoard tag."""
    sets: dict[str, data.ValidationSet] = {}
    for path in (Path(os.path.abspath(path)) for path in paths):
        name = re.sub(r"[^\w.-]+", "_", path.name if path.is_dir() else path.stem)
        if name in sets or name == HELD_OUT:
            name = f"{name}-{len(sets) + 1}"
        sets[name] = data.open_validation_set(path, class_depth)
    return sets
