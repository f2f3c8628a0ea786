"""Batches of uint8 pixels, each made whole by one worker."""

import math
import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from utils.errors import UserError
from utils.messages import note
from utils.randomness import keeping_generators, seed_all

from .columns import CAMERAS, Columns
from .images import load_for_resizing
from .order import Order
from .sets import DataError, Images, Labelled
from .transforms import Augmentation
from .workers import Workers, empty_pixels

_MOST_DAMAGED_IN_A_ROW = 1000


class Batch(NamedTuple):
    """One step's images and labels. Under torchrun, `images` are only this process's share of the batch."""

    images: Tensor  # [B, H, W, 3] uint8, on the host
    labels: Tensor  # [B]
    indices: Tensor  # [B] each image's number in the training set
    columns: Columns  # [B] each, by title
    damaged: int  # images passed over so far

    @property
    def cameras(self) -> Tensor:
        """[B] numbered from 0, and -1 where the data names none."""
        return self.columns[CAMERAS] if CAMERAS in self.columns else torch.full_like(self.labels, -1)

    def map_labels(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """With the function applied to the labels, the indices and each column, but not to the images."""
        labels, indices = function(self.labels), function(self.indices)
        return self._replace(labels=labels, indices=indices, columns=(Columns() | self.columns).map(function))


@dataclass
class DamagedImages:
    """Counts and names the images that are passed over, and refuses too many of them."""

    use: str  # for the message "can't be ...", such as "packed"
    max_share: float = 1.0  # --max_damaged
    most_named: float = math.inf  # on the terminal, if a file will name them all
    complaints: dict[Any, str] = field(default_factory=dict)  # what is wrong with each image, by its index or its name

    def __len__(self) -> int:
        return len(self.complaints)

    def add(self, image: Hashable, complaint: str) -> None:
        if image not in self.complaints:
            self.complaints[image] = complaint
            if len(self) <= self.most_named:
                note(f"passed over ({len(self)} so far): {complaint}")

    def require_few(self, total: int, round_up: bool = True) -> None:
        allowed = self.max_share * total
        if len(self) > (math.ceil(allowed) if round_up else allowed):
            first = next(iter(self.complaints.values()))
            raise UserError(
                f"{len(self):,} of {total:,} images can't be {self.use}, which is over "
                f"--max_damaged {self.max_share:g}; the first: {first}; mend them, or raise that share"
            )


def pass_over(index: int, complaint: str, damaged: DamagedImages | None, total: int) -> None:
    if damaged is None:
        raise UserError(f"{complaint}: replace or remove it")
    damaged.add(index, complaint)
    damaged.require_few(total)


_Request = tuple[int, np.ndarray, np.ndarray]  # the epoch, the images' places in it, and their indices
_Read = tuple[Tensor, list[int], dict[int, str]]  # pixels, their images' indices, and what is wrong with other images


@dataclass
class _Reader(Dataset):
    """Reads one batch, in a worker."""

    images: Images
    augmentation: Augmentation
    seed: int = 0
    replaces_damaged: bool = False  # by the next sound image; otherwise the batch is shorter

    @keeping_generators()
    def __getitem__(self, request: _Request) -> _Read:
        epoch, places, indices = request
        batch = empty_pixels(len(indices), *self.augmentation.size, 3)
        pixels = batch.numpy()
        used: list[int] = []
        complaints: dict[int, str] = {}
        tries = min(len(self.images), _MOST_DAMAGED_IN_A_ROW) if self.replaces_damaged else 1
        seeds = [(self.seed << 96) + (epoch << 64) + place for place in places.tolist()]
        draws = list(map(random.Random, seeds))
        uses_global_generators = self.augmentation.transform or self.augmentation.auto_augment
        for row, wanted in enumerate(indices.tolist()):
            if row == 0 or uses_global_generators:  # seeding them for each image takes a twentieth of the time
                seed_all(f"transform {seeds[row]}")
            for offset in range(tries):
                index = (wanted + offset) % len(self.images)
                try:
                    image = load_for_resizing(self.images, index, self.augmentation.size)
                    pixels[len(used)] = self.augmentation(image, draws[row])
                    used.append(index)
                    break
                except DataError as error:  # raised in a worker, it would arrive wrapped in a traceback
                    complaints[index] = str(error)
            if self.replaces_damaged and len(used) <= row:
                break
        return batch[: len(used)], used, complaints


@contextmanager
def training_batches(
    data: Labelled,
    order: Order,
    augmentation: Augmentation,
    steps: range,
    workers: Workers,
    *,
    max_damaged: float = 0.05,
    rows: range | None = None,
) -> Iterator[Iterator[Batch]]:
    """One batch for each step. `rows` are those of the global batch that this process reads."""
    mine = np.array(rows or range(order.batch_size))
    reader, running = _Reader(data.images, augmentation, order.seed, replaces_damaged=True), ExitStack()

    def read(stretch: range) -> Iterator[_Read]:
        running.close()  # stops the previous stretch's workers
        requests = ((epoch, places[mine], indices[mine]) for epoch, places, indices in order.batches(stretch))
        first = list(islice(requests, 1))  # a sampler that fails does so before any worker starts
        return running.enter_context(workers.map(reader, chain(first, requests)))

    def batches(results: Iterator[_Read]) -> Iterator[Batch]:
        damaged = DamagedImages("trained on", max_damaged)
        for pixels, used, complaints in results:
            if len(used) < len(mine):
                last = list(complaints.values())[-1]
                raise UserError(f"{last}, and no image near it can be read: check the data and its disk")
            for complaint in complaints.values():
                damaged.add(complaint, complaint)  # not by index, since flipped copies share their file
                damaged.require_few(len(data.images))
            numbers = torch.from_numpy(np.stack([data.labels[used], used])).long()  # [2, B]
            columns = data.columns.rows(used).tensors()
            if workers.pin_memory:
                numbers, columns = numbers.pin_memory(), columns.map(Tensor.pin_memory)
            yield Batch(pixels, numbers[0], numbers[1], columns, len(damaged))

    with running:
        now, *later = order.stretches(steps)
        yield batches(chain(read(now), chain.from_iterable(map(read, later))))


@contextmanager
def plain_batches(
    images: Images,
    indices: range | np.ndarray,
    size: tuple[int, int],
    batch_size: int,
    workers: Workers,
    damaged: DamagedImages | None,
) -> Iterator[Iterator[tuple[Tensor, list[int]]]]:
    """Batches of the images at `indices`, in order and only resized, each with its images' indices.

    An image that can't be read goes into `damaged`, or is an error if that is None.
    """
    parts = (np.array(indices[start : start + batch_size]) for start in range(0, len(indices), batch_size))
    requests = ((0, part, part) for part in parts)

    def batches(results: Iterator[_Read]) -> Iterator[tuple[Tensor, list[int]]]:
        for pixels, used, complaints in results:
            for index, complaint in complaints.items():
                pass_over(index, complaint, damaged, len(images))
            if used:
                yield pixels, used

    with workers.map(_Reader(images, Augmentation(size)), requests) as results:
        yield batches(results)
