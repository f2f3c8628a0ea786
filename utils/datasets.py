"""From the options to the data of a run."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from pathlib import Path

import torch

import data
from utils.cluster import Cluster
from utils.options import Options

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
    val_paths = list(options.val_path) or [
        path for path in options.data_paths if data.has_query_and_gallery(Path(path))
    ]
    with data.rebuilding_indices(options.rebuild_index):
        validation = open_validation_sets(val_paths, options.class_depth)
        sets = [data.open_training_set(Path(path), options.class_depth) for path in options.data_paths]
    warnings = [text for each in sets for named in validation.items() for text in data.overlap_warnings(each, *named)]
    if sets:
        train, held_out = shape_training_set(sets, options)
        warnings += data.label_warnings(train)
        validation = {HELD_OUT: held_out} | validation if held_out else validation
        train = data.with_flipped_classes(train) if options.flipped_classes else train
    else:
        train = data.builtin_training_set(options.num_classes)
        validation = validation or {"builtin": data.builtin_validation_set()}
    num_classes = max(options.num_classes, len(train.class_names))
    sampler = data.BatchSampler(train.labels, options.batch_size, options.seed, options.images_per_identity)
    names = (field.name for field in fields(data.Augmentation) if field.name not in ("size", "transform"))
    strengths = {name: getattr(options, name) for name in names if hasattr(options, name)}
    return Datasets(
        train,
        validation,
        sampler,
        data.Augmentation(options.size, **strengths),
        num_classes,
        val_paths,
        options.max_damaged,
        warnings,
    )


def shape_training_set(sets: list[data.Labelled], options: Options) -> tuple[data.Labelled, data.Labelled | None]:
    """From the sets of --data_path: what is trained on, and what --hold_out keeps for validation."""
    train = data.join_sets(sets, [Path(path) for path in options.data_paths])
    if len(train.class_names) < 2:
        names = f", {str(train.class_names[0])!r}" if len(train.class_names) else " at most"
        raise data.DataError(
            f"{options.data_path}: all its {len(train.images):,} images are of one class{names}, "
            "which can teach nothing: check the labels, and for folders --class_depth"
        )
    train = data.without_small_classes(train, options.min_images)
    return data.hold_out(train, options.hold_out) if options.hold_out else (train, None)


def open_held_out(options: Options) -> data.ValidationSet:
    sets = [data.open_training_set(Path(path), options.class_depth) for path in options.data_paths]
    _, held_out = shape_training_set(sets, options)
    assert held_out is not None
    return held_out


def open_validation_sets(paths: list[str], class_depth: int) -> dict[str, data.ValidationSet]:
    """Each under its file's or folder's name, made safe for a TensorBoard tag."""
    sets: dict[str, data.ValidationSet] = {}
    for path in (Path(os.path.abspath(path)) for path in paths):
        name = re.sub(r"[^\w.-]+", "_", path.name if path.is_dir() else path.stem)
        sets[f"{name}-{len(sets) + 1}" if name in (*sets, HELD_OUT) else name] = data.open_validation_set(
            path, class_depth
        )
    return sets


def loader_workers(count: int, devices: list[torch.device], start_method: str | None = None) -> data.Workers:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return data.Workers(max(0, min(count, cores)), start_method, pin_memory=devices[0].type == "cuda")
