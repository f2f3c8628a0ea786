"""Seeds Python's, NumPy's and torch's generators, so that a user's transform or sampler resumes exactly."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def preserving_global_generators() -> Iterator[None]:
    """Restores the generators afterwards, so that draws inside the block don't affect training."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed_global_generators(purpose: str) -> None:
    random.seed(purpose)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))
