"""From any batch sampler to the images of each step, in a way that resumes exactly."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from utils.errors import UserError
from utils.randomness import keeping_generators, seed_all

from .sampler import BatchSampler


class Sampler(Protocol):
    """As torch's batch samplers are. It may also have a method `set_epoch`."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Sequence[int]]: ...


class Order:
    """Which images each step gets. That depends only on the seed and the step's number."""

    def __init__(self, sampler: Sampler, num_images: int, batch_size: int, seed: int) -> None:
        self.sampler, self.num_images, self.batch_size, self.seed = sampler, num_images, batch_size, seed
        self.steps_per_epoch = len(sampler)
        if not self.steps_per_epoch:
            raise self._refusal("has no batches: lower --batch_size, or mend its __len__")
        self.default_sampler = sampler if type(sampler) is BatchSampler and sampler.batch_size == batch_size else None
        self._epochs_drawn = 0

    def stretches(self, steps: range) -> list[range]:
        """The runs of steps within which the loader may read ahead. A user's sampler may change with each epoch."""
        if self.default_sampler or not steps:
            return [steps]
        length = self.steps_per_epoch
        firsts = range(steps.start - (steps.start - 1) % length, steps.stop, length)
        return [range(max(first, steps.start), min(first + length, steps.stop)) for first in firsts]

    def batches(self, steps: range) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each step, counted from 1: its epoch, its images' places [B] in the epoch, and their indices [B]."""
        epoch = -1
        # Ours has its epoch as one array already, and lists of 100 million indices would stall the GPUs for seconds.
        draw, rows = self._draw, np.arange(self.batch_size)
        if self.default_sampler:
            draw, rows = self.default_sampler.epoch_batches, self.default_sampler.interleaved_rows
        for step in steps:
            step_epoch, batch = divmod(step - 1, self.steps_per_epoch)
            if step_epoch != epoch:
                batches = np.empty(0)  # frees the last epoch's before the next is made
                epoch, batches = step_epoch, draw(step_epoch)
            yield epoch, batch * self.batch_size + rows, batches[batch][rows].astype(np.int64)

    @keeping_generators()
    def _draw(self, epoch: int) -> np.ndarray:
        """That epoch's batches [steps, B]. A sampler without `set_epoch` first goes through the earlier epochs."""
        set_epoch = getattr(self.sampler, "set_epoch", None)
        for each in [epoch] if set_epoch else range(min(self._epochs_drawn, epoch), epoch + 1):
            seed_all(f"epoch {each} of seed {self.seed}")
            if set_epoch:
                set_epoch(each)
            batches = self._one_pass()
        self._epochs_drawn = epoch + 1
        return batches

    def _one_pass(self) -> np.ndarray:
        batches, count = np.empty((self.steps_per_epoch, self.batch_size), np.min_scalar_type(self.num_images)), 0
        for count, batch in enumerate(self.sampler, 1):
            if count > len(batches):
                raise self._refusal(f"yields more than the {len(batches):,} batches of its length: make them agree")
            batches[count - 1] = self._checked(np.asarray(batch), count)
        if count < len(batches):
            raise self._refusal(f"yields {count:,} batches, but its length is {len(batches):,}: make them agree")
        return batches

    def _checked(self, batch: np.ndarray, number: int) -> np.ndarray:
        if batch.ndim != 1:
            raise self._refusal("must yield lists of indices: wrap it in torch.utils.data.BatchSampler")
        if len(batch) != self.batch_size:
            raise self._refusal(
                f"yields {len(batch):,} images as batch {number:,} of {self.steps_per_epoch:,}, but each batch must "
                f"have the --batch_size of {self.batch_size:,}: give them all that size, as drop_last=True does"
            )
        if batch.dtype.kind not in "iu" or batch.min() < 0 or batch.max() >= self.num_images:
            found = f"{batch.dtype} from {batch.min()} to {batch.max()}" if batch.dtype.kind in "iuf" else batch.dtype
            raise self._refusal(f"yields {found}: yield whole numbers from 0 to {self.num_images - 1}")
        return batch

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"the {type(self.sampler).__name__} that build_sampler returns {cause}")
