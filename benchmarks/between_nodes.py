"""The bytes that a step exchanges between nodes. Run it under torchrun in place of train.py, with the same flags."""

import os
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor

import train
from data import Batch
from utils.errors import run_script

from .measure import markdown


def loopback_bytes() -> int:
    """All that this machine has sent to itself: with every process on it, that is the traffic between them."""
    counters = dict(line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return int(next(fields for name, fields in counters.items() if name.strip() == "lo").split()[0])


def main() -> None:
    shapes: list[Counter[tuple[tuple[int, ...], int]]] = [Counter()]  # for each step, its tensors' shapes and bytes
    on_the_wire: list[int] = []
    all_reduce = dist.all_reduce

    def counted(tensor: Tensor, **settings: Any) -> None:
        shapes[-1][tuple(tensor.shape), tensor.nbytes] += 1
        all_reduce(tensor, **settings)

    class Counting(train.Trainer):
        def train_step(self, batch: Batch) -> None:
            shapes.append(Counter())
            on_the_wire.append(loopback_bytes())
            super().train_step(batch)

    with patch.object(dist, "all_reduce", counted):
        train.main(trainer=Counting)
    if os.environ.get("RANK") != "0":
        return
    if len(on_the_wire) < 3:
        raise SystemExit("error: this counts the second step, so pass --max_steps 3")
    rows = [{"summed tensor": list(shape), "times": n, "bytes": n * size} for (shape, size), n in shapes[2].items()]
    print(markdown(rows), f"on loopback, all processes together: {on_the_wire[2] - on_the_wire[1]:,} bytes", sep="\n")


if __name__ == "__main__":
    run_script(main)
