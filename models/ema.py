"""`--ema`: an exponential moving average of the backbone's weights and BatchNorm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from heads.snapshot import Snapshot, copy_all

from .flat import flat_with_views
from .replicas import Replicas


class MovingAverage(nn.Module):
    """It follows the first replica, on that replica's GPU. Its state dict has the backbone's keys.

    The decay is 0 in the first step, so that nothing of the initial weights stays, and then rises to `decay`. Until it
    gets there, the average is mostly of the run's last eighth.
    """

    def __init__(self, replicas: Replicas, decay: float) -> None:
        super().__init__()
        self.replicas, self.decay = replicas, decay
        self._live = replicas.backbones[0].state_dict()
        self._floats = {key: tensor for key, tensor in self._live.items() if tensor.is_floating_point()}
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in self._floats.values()), torch.float32)
        self._average, views = flat_with_views(list(self._floats.values()), dtype)
        self._views = dict(zip(self._floats, views, strict=True))
        self._latest, self._latest_views = flat_with_views(list(self._floats.values()), dtype)
        self.restart()

    def restart(self) -> None:
        """The average equals the present weights, until the next step replaces them."""
        self.steps = 0  # a checkpoint keeps it apart from the state dict
        copy_all(list(self._views.values()), list(self._floats.values()))

    def update(self, found_inf: Tensor) -> None:
        """average = decay * average + (1 - decay) * weights, unless the step was skipped."""
        decay = min(self.decay, self.steps / (self.steps + 8))
        self.steps += 1
        torch._foreach_copy_(self._latest_views, list(self._floats.values()))
        self._average.lerp_(self._latest, (1 - found_inf) * (1 - decay))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, every replica on every node holds the average."""
        replicas, average = self.replicas, {key: tensor.clone() for key, tensor in self.state_dict().items()}
        replicas.nodes.broadcast(list(average.values()))  # BatchNorm's statistics differ from node to node
        weights, buffers = replicas.state_dict(), Snapshot(replicas.flat_buffers)
        try:
            replicas.load_state_dict(average)
            yield
        finally:
            replicas.load_state_dict(weights)
            buffers.restore()  # in which the replicas differ

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        return {key: tensor.contiguous() for key, tensor in (self._live | self._views).items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> Any:  # type: ignore[override]
        for key, view in self._views.items():
            view.copy_(state[key])
