"""The images' features, sorted by class. They wait in a nameless file, because a large set's don't fit into memory."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import Dataset

from data import Augmentation, DataError, Images, Workers, progress
from data.messages import note
from models import Replicas
from utils.config.options import Options
from utils.errors import UserError, may_be_out_of_memory

BLOCK_ROWS = 16384
_MOST_NAMED = 20  # damaged images, on the terminal


@dataclass
class Features:
    """Row i belongs to image `indices[i]` of the data."""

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
