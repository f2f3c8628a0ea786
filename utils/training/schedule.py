"""The learning rate of a step, as a share of its peak."""

import math
from collections.abc import Callable

SCHEDULES: dict[str, Callable[[float], float]] = {  # of the progress after the warm-up, from 0 to 1
    "constant": lambda progress: 1.0,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "poly": lambda progress: (1 - progress) ** 2,
    "step": lambda progress: 0.1 ** ((progress >= 1 / 3) + (progress >= 7 / 12)),
}


def lr_factor(schedule: str, step: int, warmup_steps: int, total_steps: int) -> float:
    """`step` counts from 1."""
    if step <= warmup_steps:
        return step / warmup_steps
    return SCHEDULES[schedule]((step - 1 - warmup_steps) / (total_steps - warmup_steps))
