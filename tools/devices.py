"""Using the GPUs from inside someone else's program."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from utils.devices import tf32


@contextmanager
def borrowed(devices: list[torch.device]) -> Iterator[None]:
    """Sets PyTorch as `prepare_devices` does, but only inside the block."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(devices[0].type, enabled=False))
        if devices[0].type == "cuda":
            stack.enter_context(torch.cuda.device(devices[0]))
            stack.enter_context(tf32(True))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
        yield
