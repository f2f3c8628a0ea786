"""The default sampler, which says what images make up each batch. That depends only on the seed and the epoch."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from utils.errors import UserError

_CHUNK = 2**20  # images


@dataclass
class BatchSampler:
    """Batches are all of one size. The few images left over sit out that epoch, and differ in the next."""

    labels: np.ndarray  # [N]
    batch_size: int
    seed: int
    images_per_identity: int = 0  # K of a batch of P identities by K images; 0 shuffles freely

    def __post_init__(self) -> None:
        self._epoch = 0
        if len(self.labels) < self.batch_size:
            raise UserError(f"--batch_size {self.batch_size} is more than the {len(self.labels)} images: lower it")
        if self.images_per_identity:
            wanted, present = self.batch_size // self.images_per_identity, int(self.labels.max()) + 1
            if present < wanted:
                raise UserError(
                    f"--images_per_identity: a batch needs {wanted} identities, of only {present}: raise it"
                )

    def __len__(self) -> int:
        return len(self.labels) // self.batch_size

    @property
    def interleaved_rows(self) -> np.ndarray:
        """[B] the order in which a batch's images are trained on: each identity's first, then each one's second...

        Nodes, replicas and micro-batches cut a batch into runs of neighbours. With an identity's images side by side,
        BatchNorm would see only a few identities in each, and would take away what tells them apart.
        """
        return np.arange(self.batch_size).reshape(-1, self.images_per_identity or 1).T.ravel()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        """Each pass is the next epoch, so that a sampler which wraps this one need not call `set_epoch`."""
        batches, rows = self.epoch_batches(self._epoch), self.interleaved_rows
        self._epoch += 1
        return (batch[rows].tolist() for batch in batches)

    def epoch_batches(self, epoch: int) -> np.ndarray:
        """The indices [steps, B] of that epoch's images, with each identity's side by side."""
        draw = np.random.default_rng([self.seed, epoch])
        images = self._by_identity(draw) if self.images_per_identity else self._shuffled(draw)
        return images[: len(self) * self.batch_size].reshape(-1, self.batch_size)

    def _shuffled(self, draw: np.random.Generator) -> np.ndarray:
        images = np.arange(len(self.labels), dtype=np.int32 if len(self.labels) < 2**31 else np.int64)
        draw.shuffle(images)
        return images

    def _by_identity(self, draw: np.random.Generator) -> np.ndarray:
        """Rounds over all identities in turn. Each visit takes an identity's next K images, wrapping around."""
        k, counts = self.images_per_identity, np.bincount(self.labels)
        per_batch, firsts = self.batch_size // k, np.cumsum(counts) - counts
        by_identity = self._grouped(self._shuffled(draw), firsts)
        counts, firsts, used = (each.astype(by_identity.dtype) for each in (counts, firsts, 0 * counts))
        visits, done = np.empty((len(self) * per_batch, k), by_identity.dtype), 0
        while done < len(visits):
            whole_batches = len(counts) - len(counts) % per_batch  # so that no batch spans two rounds
            identities = draw.permutation(len(counts))[: min(len(visits) - done, whole_batches)]
            turns = (used[:, None] + np.arange(k, dtype=used.dtype)) % np.maximum(counts, 1)[:, None]
            next_images = by_identity.take(firsts[:, None] + turns, mode="clip")  # [identities, K]
            visits[done : done + len(identities)] = next_images.take(identities, axis=0)
            used[identities] += k
            done += len(identities)
        return visits.ravel()

    def _grouped(self, images: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        """A stable sort by label, a chunk at a time, because `argsort` needs several copies of the whole."""

        def sort(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            keys = np.sort(self.labels[chunk].astype(np.int64) << 32 | np.arange(len(chunk)))
            return chunk[keys & 0xFFFFFFFF], keys >> 32

        grouped, next_place = np.empty_like(images), firsts.copy()
        with ThreadPoolExecutor(1) as sorter:  # it sorts the next chunk while this one is put in its places
            coming = sorter.submit(sort, images[:_CHUNK])
            for stop in range(_CHUNK, len(images) + _CHUNK, _CHUNK):
                (chunk, labels), coming = coming.result(), sorter.submit(sort, images[stop : stop + _CHUNK])
                counts = np.bincount(labels, minlength=len(firsts))
                next_place += counts
                grouped[(next_place - np.cumsum(counts))[labels] + np.arange(len(chunk))] = chunk
        return grouped
