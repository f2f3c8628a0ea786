"""A new margin. It is sharded, tiled, sampled and saved like the built-in ones in heads/losses.py.

python -m examples.new_margin --gpus 0,1,2,3 --margin 0.4 --loss_args power=3
"""

import sys

from torch import Tensor

from heads import Margin, Targets, register
from train import main


@register("quadratic")
class Quadratic(Margin):
    """A margin that grows as a sample nears its centre."""

    default_margin, default_scale = 0.3, 30.0
    power = 2.0  # a setting, which --loss_args reaches

    def target(self, batch: Targets) -> Tensor:  # batch.cos, batch.norm, batch.labels: [B]
        return batch.cos - self.margin * batch.cos.abs() ** self.power


if __name__ == "__main__":
    main(["--loss", "quadratic", *sys.argv[1:]])
