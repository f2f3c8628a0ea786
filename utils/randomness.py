"""Seeding, saving and rewinding Python's, NumPy's and torch's generators, so that a run repeats and resumes exactly."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def seed_all(purpose: str) -> None:
    """Seeds the three generators on the host, as a user's transform or sampler may draw from any."""
    random.seed(purpose)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))


def seed_python(seed: int, step: int, before_step: bool = False) -> None:
    """Python's and NumPy's generators start anew in each step. So they resume exactly, and agree on all nodes.

    Draws that come before the step, as in mixup, have a stream of their own.
    """
    random.seed(f"before step {step} of seed {seed}" if before_step else f"step {step} of seed {seed}")
    np.random.seed([seed, step, 1] if before_step else [seed, step])


def seed_devices(devices: Sequence[torch.device], seed: int, rank: int, num_nodes: int) -> None:
    """Gives each device a stream of its own, or all replicas would drop the same units and all shards sample alike."""
    first = (seed * num_nodes + rank) * (len(devices) + 1)
    torch.default_generator.manual_seed(first + 1)
    for position, device in enumerate(devices):
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(first + 2 + position)


def random_states(devices: Sequence[torch.device]) -> list[Tensor]:
    """The states of torch's generators: the host's, then each GPU's. Reading them costs no wait."""
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda")]


def set_random_states(devices: Sequence[torch.device], states: Sequence[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for device, state in zip((device for device in devices if device.type == "cuda"), states[1:], strict=True):
        torch.cuda.set_rng_state(state, device)


class Rewind:
    """Remembers every generator's state, on the host and on those devices. Calling it goes back to that state."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._torch, self._python, self._numpy = random_states(devices), random.getstate(), np.random.get_state()

    def __call__(self) -> None:
        set_random_states(self._devices, self._torch)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


@contextmanager
def keeping_generators(devices: Sequence[torch.device] = ()) -> Iterator[None]:
    """What the block seeds or draws leaves no trace in the generators."""
    rewind = Rewind(devices)
    try:
        yield
    finally:
        rewind()
