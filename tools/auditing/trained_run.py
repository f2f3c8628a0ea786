"""What an audit needs of a run: its backbone, its centres, and the data under the run's class numbers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

import data
from heads.links import all_reduce, move
from models import Replicas, build_backbone
from utils.checkpoint.centers import read_centers
from utils.checkpoint.trained import latest_checkpoint, read_trained
from utils.config.options import Options
from utils.errors import UserError, explained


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
