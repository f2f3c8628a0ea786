"""Which images make up each step's batch. It depends on the seed and the epoch, and on nothing else."""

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
        if len(self.labels) < self.batch_size:
            raise UserError(f"--batch_size {self.batch_size} is more than the {len(self.labels)} images: lower it")
        if self.images_per_identity:
            wanted, present = self.batch_size // self.images_per_identity, int(self.labels.max()) + 1
            if present < wanted:
                raise UserError(
                    f"--images_per_identity: a batch needs {wanted} identities, of only {present}: raise it"
                )

    @property
    def steps_per_epoch(self) -> int:
        return len(self.labels) // self.batch_size

    @property
    def dealt(self) -> np.ndarray:
        """[B] the order in which a batch's images are trained on: each identity's first, then each one's second...

        Nodes, replicas and micro-batches cut a batch into runs of neighbours. With an identity's images side by side,
        BatchNorm would see only a few identities in each, and would take away what tells them apart.
        """
        return np.arange(self.batch_size).reshape(-1, self.images_per_identity or 1).T.ravel()

    def batches(self, steps: range) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each step, counted from 1: its epoch, its first sample's place in the epoch, and its images."""
        epoch = -1
        for step in steps:
            step_epoch, batch = divmod(step - 1, self.steps_per_epoch)
            if step_epoch != epoch:
                order = self.labels[:0]  # frees the last epoch's before the next is made
                epoch, draw = step_epoch, np.random.default_rng([self.seed, step_epoch])
                order = self._by_identity(draw) if self.images_per_identity else self._shuffled(draw)
            start = batch * self.batch_size
            yield epoch, start, order[start : start + self.batch_size].astype(np.int64)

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
        visits, done = np.empty((self.steps_per_epoch * per_batch, k), by_identity.dtype), 0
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
