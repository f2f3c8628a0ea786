"""`--ema`: an exponential moving average of the backbone's weights and BatchNorm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from heads.snapshot import Snapshot

from .flat import flat_with_views, flatten_into
from .replicas import Replicas


class MovingAverage(nn.Module):
    """It follows the first replica, on that replica's GPU. Its state dict has the backbone's keys."""

    def __init__(self, replicas: Replicas, decay: float) -> None:
        super().__init__()
        self.replicas, self.decay = replicas, decay
        self._live = replicas.backbones[0].state_dict()
        self._floats = {key: tensor for key, tensor in self._live.items() if tensor.is_floating_point()}
        self._average, views = flat_with_views(list(self._floats.values()))
        self._views = dict(zip(self._floats, views, strict=True))
        self._latest = torch.empty_like(self._average)
        self.restart()

    def restart(self) -> None:
        """Make the average equal to the present weights."""
        flatten_into(self._average, list(self._floats.values()))

    def update(self, found_inf: Tensor) -> None:
        """average = decay * average + (1 - decay) * weights, unless the step was skipped."""
        flatten_into(self._latest, list(self._floats.values()))
        self._average.lerp_(self._latest, (1 - found_inf) * (1 - self.decay))

    @contextmanager
    def applied(self, average: dict[str, Tensor]) -> Iterator[None]:
        """Inside the block, every replica holds `average`, which is a state dict of this module."""
        replicas = self.replicas
        weights = replicas.state_dict()  # the first replica's, so the others' statistics are restored after them
        with Snapshot([flat for flats in replicas.statistics for flat in flats]):
            try:
                replicas.load_state_dict(average)
                yield
            finally:
                replicas.load_state_dict(weights)

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        return {key: tensor.contiguous() for key, tensor in (self._live | self._views).items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> Any:  # type: ignore[override]
        for key, view in self._views.items():
            view.copy_(state[key])
