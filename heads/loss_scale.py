"""Loss scaling for fp16. `torch.amp.GradScaler` refuses an optimiser that has no `.grad`."""

import torch
from torch import Tensor, nn


class LossScale(nn.Module):
    """Halves after a step that overflowed, and doubles after `growth_interval` that did not."""

    scale: Tensor
    good_steps: Tensor

    def __init__(self, enabled: bool = True, initial: float = 2.0**16, growth_interval: int = 2000) -> None:
        super().__init__()
        self.enabled, self.growth_interval = enabled, growth_interval
        self.register_buffer("scale", torch.tensor(initial if enabled else 1.0))
        self.register_buffer("good_steps", torch.tensor(0, dtype=torch.int32))

    def forward(self, loss: Tensor) -> Tensor:
        return loss * self.scale if self.enabled else loss

    def update(self, found_inf: Tensor) -> None:
        """Call it after the optimisers' steps. It decides on the device, so the host does not wait."""
        if not self.enabled:
            return
        # GradScaler's own kernel, which takes one launch.
        torch._amp_update_scale_(self.scale, self.good_steps, found_inf.float(), 2.0, 0.5, self.growth_interval)
        self.scale.clamp_(2.0**-8, 2.0**24)
