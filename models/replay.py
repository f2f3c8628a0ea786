"""Running a forward pass a second time exactly as the first: the same dropout, precision and statistics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from heads.snapshot import Snapshot
from utils.errors import UserError
from utils.randomness import Rewind, keeping_generators


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Evaluation mode. Afterwards each layer has the mode that it had, whereas `train()` would thaw frozen ones."""
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    try:
        for module in modules:
            module.eval()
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
        now = Snapshot(self._buffers)
        with keeping_generators(self._devices):
            self._rewind()
            self._at_first.restore()
            yield
        now.restore()


def keeping_no_activations() -> AbstractContextManager[object]:
    """Discards activations, as `no_grad` would, but raises if a backward pass later needs one."""

    def refuse(_: None) -> Tensor:
        raise UserError(
            "the loss uses a tensor that the backbone's forward kept, which has no gradient with --micro_batches "
            "(running out of memory turns those on): return it from forward in a dict, and read it from "
            "replicas.outputs; or pass --micro_batches 1 with a --batch_size that fits"
        )

    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, refuse)
