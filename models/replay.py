"""Running a forward pass a second time exactly as the first: the same dropout, precision and statistics."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from heads.snapshot import Snapshot
from utils.errors import UserError


def random_states(devices: Sequence[torch.device]) -> list[Tensor]:
    """The host's, then each GPU's. They live on the host, so reading them costs no wait."""
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda")]


def set_random_states(devices: Sequence[torch.device], states: Sequence[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for device, state in zip((device for device in devices if device.type == "cuda"), states[1:], strict=True):
        torch.cuda.set_rng_state(state, device)


class Rewind:
    """Remembers every random generator's state: torch's on the host and on the GPUs, Python's and NumPy's."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._torch, self._python, self._numpy = random_states(devices), random.getstate(), np.random.get_state()

    def __call__(self) -> None:
        set_random_states(self._devices, self._torch)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


@contextmanager
def keeping_modes(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards each layer is in the mode that it had. `train()` would also thaw those that a user has frozen."""
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


class Replay:
    """Remembers the generators, the buffers and autocast as they were before the micro-batches' first pass."""

    def __init__(self, devices: Sequence[torch.device], buffers: Callable[[], list[Tensor]]) -> None:
        kind = devices[0].type
        self.autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._devices, self._rewind, self._buffers = devices, Rewind(devices), buffers
        self._at_first = Snapshot(buffers)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Afterwards the buffers and the generators are as they were before the block."""
        return_to_now, now = Rewind(self._devices), Snapshot(self._buffers)
        self._rewind()
        self._at_first.restore()
        try:
            yield
        finally:
            return_to_now()
            now.restore()


def keeping_no_activations() -> AbstractContextManager[object]:
    """It saves memory as `no_grad` does. But a loss on a tensor from inside the block is refused, and not constant."""

    def refuse(_: None) -> Tensor:
        raise UserError(
            "the loss uses a tensor that the backbone's forward kept, which has no gradient with --micro_batches "
            "(running out of memory turns those on): return it from forward in a dict, and read it from "
            "replicas.outputs; or pass --micro_batches 1 with a --batch_size that fits"
        )

    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, refuse)
