"""`--ema`: an exponential moving average of the backbone's weights and BatchNorm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from heads.snapshot import Snapshot

from .flat import flat_with_views, flatten_into
from .replicas import Replicas

_GROWTH = 1 / 8  # of the window, in each step


class MovingAverage(nn.Module):
    """It follows the first replica, on that replica's GPU. Its state dict has the backbone's keys.

    Each step's weights get the share 1 / window. The window is 1 in the first step, so that nothing of the initial
    weights stays, and grows to 1 / (1 - decay). Until then the average is mostly of the run's last eighth.
    """

    def __init__(self, replicas: Replicas, decay: float) -> None:
        super().__init__()
        self.replicas, self.decay = replicas, decay
        self._live = replicas.backbones[0].state_dict()
        self._floats = {key: tensor for key, tensor in self._live.items() if tensor.is_floating_point()}
        self._average, views = flat_with_views(list(self._floats.values()))
        self._views = dict(zip(self._floats, views, strict=True))
        self._latest = torch.empty_like(self._average)
        self._window = self._average.new_zeros(())
        self.restart()

    @property
    def window(self) -> Tensor:
        """A checkpoint keeps it apart from the state dict."""
        return self._window

    def restart(self) -> None:
        """The average equals the present weights, until the next step replaces them."""
        self._window.fill_(1 - _GROWTH)
        flatten_into(self._average, list(self._floats.values()))

    def update(self, found_inf: Tensor) -> None:
        """A skipped step changes nothing."""
        flatten_into(self._latest, list(self._floats.values()))
        taken = 1 - found_inf
        self._window.add_(taken, alpha=_GROWTH).clamp_(max=1 / (1 - self.decay))
        self._average.lerp_(self._latest, taken / self._window)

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
