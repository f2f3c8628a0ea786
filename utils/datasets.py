"""From the options to the data of a run."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from pathlib import Path

import data
from utils.cluster import Cluster
from utils.errors import UserError
from utils.options import DEFAULTS, Options

HELD_OUT = "hold_out"  # the name of that validation set


@dataclass
class Datasets:
    train: data.Labelled
    validation: dict[str, data.ValidationSet]
    sampler: data.BatchSampler
    augmentation: data.Augmentation
    num_classes: int  # of the head: the data's, or --num_classes if that is more
    val_paths: list[str]
    max_damaged: float
    warnings: list[str]  # for the plan

    def batches(
        self, augmentation: data.Augmentation, steps: range, workers: data.Workers, cluster: Cluster
    ) -> AbstractContextManager[Iterator[data.Batch]]:
        """This process's share of each step's batch."""
        rows = cluster.nodes.mine(self.sampler.batch_size)
        return data.training_batches(
            self.train, self.sampler, augmentation, steps, workers, max_damaged=self.max_damaged, rows=rows
        )

    def fingerprint(self) -> dict[str, object]:
        """What nodes must agree on. Each may keep its copy of the data at a path of its own."""
        names = zlib.crc32(b"")
        for name in self.train.class_names:
            names = zlib.crc32(os.fsencode(f"{name}/"), names)
        return {
            "the number of images": len(self.train.images),
            "the checksum of the labels": zlib.crc32(self.train.labels.tobytes()),
            "the checksum of the class names": names,
            "the size of each validation set": [len(each.images) for each in self.validation.values()],
        }


def open_datasets(options: Options) -> Datasets:
    paths = options.data_paths
    val_paths = list(options.val_path) or [path for path in paths if data.has_query_and_gallery(Path(path))]
    with data.rebuilding_indices(options.rebuild_index):
        validation = open_validation_sets(val_paths, options.class_depth)
        sets = open_training_sets(paths, options.class_depth)
    warnings = [text for each in sets for named in validation.items() for text in data.overlap_warnings(each, *named)]
    if sets:
        train, held_out = shape_training_set(sets, paths, options.min_images, options.hold_out)
        warnings += data.label_warnings(train)
        if held_out:
            validation = {HELD_OUT: held_out} | validation
        if options.flipped_classes:
            train = data.with_flipped_classes(train)
    else:
        train = data.builtin_training_set(options.num_classes)
        validation = validation or {"builtin": data.builtin_validation_set()}
    strengths = {each.name: getattr(options, each.name) for each in fields(data.Augmentation) if each.name in DEFAULTS}
    return Datasets(
        train,
        validation,
        data.BatchSampler(train.labels, options.batch_size, options.seed, options.images_per_identity),
        data.Augmentation(options.size, **strengths),
        max(options.num_classes, len(train.class_names)),
        val_paths,
        options.max_damaged,
        warnings,
    )


def open_training_sets(paths: Sequence[str], class_depth: int) -> list[data.Labelled]:
    return [data.open_training_set(Path(path), class_depth) for path in paths]


def shape_training_set(
    sets: list[data.Labelled], paths: Sequence[str], min_images: int, hold_out: int
) -> tuple[data.Labelled, data.Labelled | None]:
    """From the sets of --data_path: what is trained on, and what --hold_out keeps for validation."""
    train = data.join_sets(sets, [Path(path) for path in paths])
    if len(train.class_names) < 2:
        names = f", {str(train.class_names[0])!r}" if len(train.class_names) else " at most"
        raise UserError(
            f"{' and '.join(paths)}: all its {len(train.images):,} images are of one class{names}, "
            "which can teach nothing: check the labels, and for folders --class_depth"
        )
    train = data.without_small_classes(train, min_images)
    return data.hold_out(train, hold_out) if hold_out else (train, None)


def open_validation_sets(paths: list[str], class_depth: int) -> dict[str, data.ValidationSet]:
    """Each under its file's or folder's name, made safe for a TensorBoard tag."""
    sets: dict[str, data.ValidationSet] = {}
    for path in (Path(os.path.abspath(path)) for path in paths):
        name = re.sub(r"[^\w.-]+", "_", path.name if path.is_dir() else path.stem)
        if name in sets or name == HELD_OUT:
            name = f"{name}-{len(sets) + 1}"
        sets[name] = data.open_validation_set(path, class_depth)
    return sets
