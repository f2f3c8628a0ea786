"""Batches of uint8 pixels, each made whole by one worker."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from utils.messages import DataError, note

from .sampler import BatchSampler
from .sets import Images, Labelled
from .transforms import Augmentation
from .workers import Workers

_MOST_DAMAGED_IN_A_ROW = 1000


class Batch(NamedTuple):
    """Under torchrun, `images` are only this process's share of the batch."""

    images: Tensor  # [B, H, W, 3] uint8, on the host
    labels: Tensor  # [B]
    indices: Tensor  # [B] each image's number in the training set
    cameras: Tensor  # [B] numbered from 0, and -1 where the data names none
    damaged: int  # images passed over so far


@contextmanager
def _preserving_global_generators() -> Iterator[None]:
    """Without workers, the samples' seeds must not reach the training code."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _seed_global_generators(sample_seed: int) -> None:
    """So that a transform which draws from Python's, NumPy's or torch's gives the same image after a resume."""
    random.seed(f"transform {sample_seed}")
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))


@dataclass
class _Reader(Dataset):
    """Reads one batch. A damaged image is reported, and the next sound one takes its place."""

    images: Images
    augmentation: Augmentation
    seed: int

    @_preserving_global_generators()
    def __getitem__(self, request: tuple[int, int, np.ndarray]) -> tuple[Tensor, list[int], list[str]]:
        epoch, first_place, indices = request
        pixels = np.zeros((len(indices), *self.augmentation.size, 3), np.uint8)
        used: list[int] = []
        complaints: list[str] = []
        for row, wanted in enumerate(indices.tolist()):
            sample_seed = (self.seed << 96) + (epoch << 64) + first_place + row
            _seed_global_generators(sample_seed)
            draw = random.Random(sample_seed)
            for index in range(wanted, wanted + min(len(self.images), _MOST_DAMAGED_IN_A_ROW)):
                try:
                    pixels[row] = self.augmentation(self.images.load(index % len(self.images)), draw)
                    used.append(index % len(self.images))
                    break
                except DataError as error:  # raised in a worker, it would arrive wrapped in a traceback
                    complaints.append(str(error))
            if len(used) <= row:
                break
        return torch.from_numpy(pixels), used, complaints


@contextmanager
def training_batches(
    data: Labelled,
    sampler: BatchSampler,
    augmentation: Augmentation,
    steps: range,
    workers: Workers,
    *,
    max_damaged: float = 0.05,
    rows: range | None = None,
) -> Iterator[Iterator[Batch]]:
    """One batch for each step. `rows` are those of the global batch that this process reads."""
    mine = rows or range(sampler.batch_size)
    requests = (
        (epoch, place + mine.start, indices[mine.start : mine.stop]) for epoch, place, indices in sampler.batches(steps)
    )

    def counting_damage(results: Iterator[tuple[Tensor, list[int], list[str]]]) -> Iterator[Batch]:
        damaged: set[str] = set()
        for pixels, used, complaints in results:
            if len(used) < len(mine):
                raise DataError(f"{complaints[-1]}, and no image near it can be read: check the data and its disk")
            for complaint in complaints:
                if complaint not in damaged:
                    damaged.add(complaint)
                    note(f"passed over ({len(damaged)} so far): {complaint}")
                if len(damaged) > math.ceil(max_damaged * len(data.images)):
                    share = f"over --max_damaged {max_damaged} of the images are damaged"
                    raise DataError(f"{complaint}, and with it {share}: replace them, or raise that share")
            cameras = np.full(len(used), -1) if data.cameras is None else data.cameras[used]
            numbers = torch.from_numpy(np.stack([data.labels[used], used, cameras])).long()  # [3, B]
            labels, indices, camera_numbers = numbers.pin_memory() if workers.pin_memory else numbers
            yield Batch(pixels, labels, indices, camera_numbers, len(damaged))

    with workers.map(_Reader(data.images, augmentation, sampler.seed), requests) as results:
        yield counting_damage(results)


@contextmanager
def evaluation_batches(
    images: Images, indices: range, size: tuple[int, int], batch_size: int, workers: Workers
) -> Iterator[Iterator[Tensor]]:
    """Those images in order, only resized. A damaged one is an error, since it would change the score."""
    requests = ((0, 0, np.array(indices[start : start + batch_size])) for start in range(0, len(indices), batch_size))

    def refusing_damage(results: Iterator[tuple[Tensor, list[int], list[str]]]) -> Iterator[Tensor]:
        for pixels, _, complaints in results:
            if complaints:
                raise DataError(f"{complaints[0]}: replace or remove it")
            yield pixels

    with workers.map(_Reader(images, Augmentation(size), 0), requests) as results:
        yield refusing_damage(results)


@contextmanager
def sound_batches(
    images: Images, size: tuple[int, int], batch_size: int, workers: Workers
) -> Iterator[Iterator[tuple[Tensor, np.ndarray]]]:
    """All images in order, only resized, with their indices. A damaged one is named and left out."""
    starts = range(0, len(images), batch_size)
    requests = [np.arange(start, min(start + batch_size, len(images))) for start in starts]

    def without_damaged(results: Iterator[tuple[Tensor, list[int], list[str]]]) -> Iterator[tuple[Tensor, np.ndarray]]:
        for wanted, (pixels, used, complaints) in zip(requests, results, strict=False):
            if len(used) < len(wanted):
                raise DataError(f"{complaints[-1]}, and no image near it can be read: check the data and its disk")
            for complaint in dict.fromkeys(complaints):
                note(f"passed over: {complaint}")
            if (is_sound := wanted == used).any():
                yield pixels if is_sound.all() else pixels[torch.from_numpy(is_sound)], wanted[is_sound]

    with workers.map(_Reader(images, Augmentation(size), 0), ((0, 0, each) for each in requests)) as results:
        yield without_damaged(results)
