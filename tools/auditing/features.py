"""What an audit compares: a run's centres, and the features of the images, both by the run's class numbers."""

import os
import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import Dataset

import data
from data import Augmentation, DataError, Images, Workers, progress
from heads.links import all_reduce, move
from models import Replicas, build_backbone
from utils.checkpoint.trained import latest_checkpoint, read_centers, read_trained
from utils.errors import UserError, explained, may_be_out_of_memory
from utils.messages import note
from utils.options import Options

BLOCK_ROWS = 16384
_MOST_NAMED = 20  # damaged images, on the terminal


@dataclass
class TrainedRun:
    folder: Path  # of the checkpoint
    options: Options
    weights: dict[str, Tensor]
    names: list[str]
    centers: Tensor  # [C, K, D] of unit length, on the host

    def replicas(self, devices: list[torch.device]) -> Replicas:
        layout = self.options.backbone, self.options.feature_dim, self.options.size
        with explained("the backbone"):
            replicas = Replicas(lambda: build_backbone(*layout), devices, move, all_reduce, freeze_bn=True)
        replicas.load_state_dict(self.weights)
        replicas.train(False)
        return replicas

    def open_data(self, paths: Sequence[str] | None, class_depth: int | None) -> data.Labelled:
        """The run's own by default. Classes that --min_images or --hold_out dropped stay, so that they are counted."""
        if not paths and (lost := [path for path in self.options.data_paths if not Path(path).exists()]):
            raise UserError(f"the run's data, {lost[0]}, is no longer there: name it by --data_path")
        sources = [Path(os.path.abspath(path)) for path in paths or self.options.data_paths]
        if not sources:
            return data.builtin_training_set(len(self.names))
        sets = [data.open_training_set(path, class_depth or self.options.class_depth) for path in sources]
        return data.join_sets(sets, sources)

    def labels_of(self, dataset: data.Labelled) -> np.ndarray:
        """[N] each image's class in the run, matched by name, and -1 where the run has no such class."""
        numbers = {name: number for number, name in enumerate(self.names)}
        classes = np.array([numbers.get(str(name), -1) for name in dataset.class_names])
        if (classes < 0).all():
            way_out = "name the data that it was trained on"
            if len(paths := self.options.data_paths) > 1:
                way_out = f"name all its sets together, as in --data_path {' '.join(paths)}"
            raise UserError(
                f"--data_path has classes such as {str(dataset.class_names[0])!r}, and the run knows none of them; "
                f"its own are such as {self.names[0]!r}: {way_out}"
            )
        return classes[dataset.labels]


def read_run(path: Path) -> TrainedRun:
    folder = latest_checkpoint(path).folder
    options, weights = read_trained(folder, averaged=False)  # the centres were trained with these, not with --ema's
    saved = read_centers(folder)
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
    return TrainedRun(folder, options, weights, names, centers.unflatten(0, (len(names), -1)))


@dataclass
class Features:
    """Sorted by class: row i belongs to image `indices[i]` of the data.

    The rows wait in a nameless file, because a large set's don't fit into memory.
    """

    rows: np.ndarray  # [M, D] of unit length, in float16, mapped from the disk
    indices: np.ndarray  # [M]
    labels: np.ndarray  # [M] the run's class numbers, ascending
    damaged: dict[int, str]  # what is wrong with each image that has no row

    def blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Whole classes at a time: their places, their features [n, D] and their labels [n]."""
        start = 0
        while start < len(self.labels):
            last_class = self.labels[min(start + BLOCK_ROWS, len(self.labels)) - 1]
            places = slice(start, start := int(np.searchsorted(self.labels, last_class, side="right")))
            yield places, torch.tensor(self.rows[places]).float(), torch.from_numpy(self.labels[places])


@dataclass
class _Reader(Dataset):
    images: Images
    resize: Augmentation

    def __getitem__(self, indices: np.ndarray) -> tuple[Tensor, dict[int, str]]:
        """The sound images' pixels [B, H, W, 3], and what is wrong with the others."""
        pixels, damaged, unused = [], {}, random.Random(0)
        for index in indices.tolist():
            try:
                pixels.append(self.resize(self.images.load(index), unused))
            except DataError as error:
                damaged[index] = str(error)
        return torch.from_numpy(np.array(pixels, np.uint8)), damaged


def compute_features(
    images: Images,
    labels: np.ndarray,
    replicas: Replicas,
    options: Options,
    batch_size: int,
    workers: Workers,
    folder: Path,
) -> Features:
    """Of the sound images whose label is not -1. `folder` lends the room."""
    order = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
    requests = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
    damaged: dict[int, str] = {}
    with (
        tempfile.TemporaryFile(dir=folder) as file,
        workers.map(_Reader(images, Augmentation(options.size)), requests) as batches,
        progress(desc="embedding", total=len(order), unit=" images") as bar,
    ):
        for pixels, complaints in batches:
            for index, complaint in complaints.items():
                damaged[index] = complaint
                if len(damaged) <= _MOST_NAMED:
                    note(f"not audited: {complaint}")
            if len(pixels):
                file.write(_embed(replicas, pixels, mirror=options.flip > 0).half().numpy().tobytes())
            bar.update(len(pixels) + len(complaints))
        indices = order[~np.isin(order, list(damaged))]
        if not len(indices):
            raise DataError(f"{damaged[order[0]]}, and no other image can be read: check --data_path and its disk")
        file.flush()
        rows = np.memmap(file, np.float16, "r", shape=(len(indices), options.feature_dim))
    return Features(rows, indices, labels[indices], damaged)


def _embed(replicas: Replicas, pixels: Tensor, mirror: bool) -> Tensor:
    try:
        features = replicas.embed(pixels, mirror)
    except RuntimeError as error:
        if not may_be_out_of_memory(error):
            raise
        cause = f"a batch of {len(pixels):,} images fails on the GPUs ({str(error).split('. ')[0]})"
        raise UserError(f"{cause}: lower --batch_size, or free their memory") from None
    if not features.norm(dim=1).isfinite().all():
        raise UserError("the backbone's features are NaN or overflow: use another checkpoint")
    return normalize(features.float())
