"""What an audit compares: a run's centres, and the features of the images, both by the run's class numbers."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

import data
from utils.checkpoint.trained import RunOptions, centers_of, latest_checkpoint
from utils.datasets import open_training_sets
from utils.errors import UserError
from utils.evaluation.embedding import Embedder, to_unit_length

BLOCK_ROWS = 16384
_MOST_NAMED = 20  # damaged images, on the terminal


@dataclass
class TrainedRun:
    folder: Path  # of the checkpoint
    options: RunOptions
    names: list[str]
    centers: Tensor  # [C, K, D] of unit length, on the host

    def open_data(self, paths: Sequence[str] | None, class_depth: int | None) -> data.Labelled:
        """The sets at `paths`, or the run's own, with the classes that --min_images or --hold_out dropped."""
        lost = [path for path in self.options.data_paths if not Path(path).exists()]
        if lost and not paths:
            raise UserError(f"the run's data, {lost[0]}, is no longer there: name it by --data_path")
        sources = [os.path.abspath(path) for path in paths or self.options.data_paths]
        if not sources:
            return data.builtin_training_set(len(self.names))
        sets = open_training_sets(sources, class_depth or self.options.class_depth)
        return data.join_sets(sets, [Path(path) for path in sources])

    def labels_of(self, dataset: data.Labelled) -> tuple[np.ndarray, list[str]]:
        """[N] each image's class, matched by name; and the names, in which those that the run lacks come last."""
        numbers = {name: number for number, name in enumerate(self.names)}
        classes = np.array([numbers.setdefault(str(name), len(numbers)) for name in dataset.class_names])
        if (classes >= len(self.names)).all():
            way_out = "name the data that it was trained on"
            if len(self.options.data_paths) > 1:
                way_out = f"name all its sets together, as in --data_path {' '.join(self.options.data_paths)}"
            raise UserError(
                f"--data_path has classes such as {str(dataset.class_names[0])!r}, and the run knows none of them; "
                f"its own are such as {self.names[0]!r}: {way_out}"
            )
        return classes[dataset.labels], list(numbers)


def read_run(path: Path) -> TrainedRun:
    if str(path).startswith("timm:") or path.is_file():
        raise UserError(f"--checkpoint {path} has no centres to compare the images with: name a run on this data")
    checkpoint = latest_checkpoint(path)
    folder, options = checkpoint.folder, RunOptions.of(checkpoint.manifest["options"])
    saved = centers_of(checkpoint)
    names = saved.names
    if options.flipped_classes and options.data_paths:  # the data's own classes come first, and only they are labels
        names = names[: len(names) // 4]
    if len(names) < 2:
        raise UserError(f"{path} knows only one class, so no label can be wrong: audit a run with more")
    centers = torch.empty(len(names) * saved.sub_centers, saved.feature_dim)
    for first, rows in saved.pieces():
        wanted = centers[first : first + len(rows)]  # --num_classes adds rows that have no name
        wanted.copy_(normalize(rows[: len(wanted)].float()))
        if not wanted.isfinite().all():
            raise UserError(f"the centres of {folder} are NaN or overflow: use another checkpoint")
    return TrainedRun(folder, options, names, centers.unflatten(0, (len(names), -1)))


@dataclass
class Features:
    """The images' features, sorted by class: row i belongs to image `indices[i]` of the data.

    The rows wait in a nameless file, because a large set's don't fit into memory.
    """

    rows: np.ndarray  # [M, D] of unit length, in float16, mapped from the disk
    indices: np.ndarray  # [M]
    labels: np.ndarray  # [M] ascending
    damaged: dict[Any, str]  # what is wrong with each image that has no row

    def part(self, rows: slice) -> "Features":
        return Features(self.rows[rows], self.indices[rows], self.labels[rows], self.damaged)

    def blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Whole classes at a time: their places, their features [n, D] and their labels [n]."""
        start = 0
        while start < len(self.labels):
            last_class = self.labels[min(start + BLOCK_ROWS, len(self.labels)) - 1]
            places = slice(start, int(np.searchsorted(self.labels, last_class, side="right")))
            yield places, torch.tensor(self.rows[places]).float(), torch.from_numpy(self.labels[places])
            start = places.stop


def compute_features(dataset: data.Labelled, labels: np.ndarray, embedder: Embedder, folder: Path) -> Features:
    """Embeds the readable images into a temporary file in `folder`."""
    order = np.argsort(labels, kind="stable")
    damaged = data.DamagedImages("audited", most_named=_MOST_NAMED)
    embedded = embedder.batches(dataset.images, dataset.columns, order, damaged)
    with tempfile.TemporaryFile(dir=folder) as file, embedded as batches:
        for batch in batches:
            file.write(to_unit_length(batch.features).half().numpy().tobytes())
        indices = order[~np.isin(order, list(damaged.complaints))]
        if not len(indices):
            first = damaged.complaints[order[0]]
            raise UserError(f"{first}, and no other image can be read: check --data_path and its disk")
        file.flush()
        rows = np.memmap(file, np.float16, "r", shape=(len(indices), embedder.feature_dim))
    return Features(rows, indices, labels[indices], damaged.complaints)
