"""Which images make up each step's batch. It depends on the seed and the epoch, and on nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .messages import DataError


@dataclass
class BatchSampler:
    """Batches are all of one size. The few images left over sit out that epoch, and differ in the next."""

    labels: np.ndarray  # [N]
    batch_size: int
    seed: int
    images_per_identity: int = 0  # K of a batch of P identities by K images; 0 shuffles freely

    def __post_init__(self) -> None:
        if len(self.labels) < self.batch_size:
            raise DataError(f"--batch_size {self.batch_size} is more than the {len(self.labels)} images: lower it")
        if self.images_per_identity:
            wanted, present = self.batch_size // self.images_per_identity, int(self.labels.max()) + 1
            if present < wanted:
                raise DataError(
                    f"--images_per_identity: a batch needs {wanted} identities, of only {present}: raise it"
                )

    @property
    def steps_per_epoch(self) -> int:
        return len(self.labels) // self.batch_size

    def batches(self, steps: range) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each step, counted from 1: its epoch, its first sample's place in the epoch, and its images."""
        epoch = -1
        for step in steps:
            step_epoch, batch = divmod(step - 1, self.steps_per_epoch)
            if step_epoch != epoch:
                epoch, draw = step_epoch, np.random.default_rng([self.seed, step_epoch])
                order = self._by_identity(draw) if self.images_per_identity else draw.permutation(len(self.labels))
            start = batch * self.batch_size
            yield epoch, start, order[start : start + self.batch_size]

    def _by_identity(self, draw: np.random.Generator) -> np.ndarray:
        """Rounds over all identities in turn. Each visit takes an identity's next K images, wrapping around."""
        per_batch, counts = self.batch_size // self.images_per_identity, np.bincount(self.labels)
        shuffled = draw.permutation(len(self.labels))
        by_identity = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        firsts, used = np.cumsum(counts) - counts, np.zeros_like(counts)
        rounds, missing = [], self.steps_per_epoch * per_batch
        while missing:
            whole_batches = len(counts) - len(counts) % per_batch  # so that no batch spans two rounds
            identities = draw.permutation(len(counts))[: min(missing, whole_batches), None]
            turns = (used[identities] + np.arange(self.images_per_identity)) % counts[identities]
            rounds.append(by_identity[firsts[identities] + turns].ravel())
            used[identities] += self.images_per_identity
            missing -= len(identities)
        return np.concatenate(rounds)
