"""An augmentation from torchvision. The global generators are seeded for each sample, so it resumes exactly.

python -m examples.augmentation --gpus 0,1,2,3
"""

import sys

from torchvision.transforms import v2

from train import Trainer, main


class WithRandAugment(Trainer):
    def build(self) -> None:
        super().build()
        # From a PIL image to a PIL image. It runs after the resizing, and before the augmentations that flags ask for.
        self.augmentation.transform = v2.Compose([v2.RandAugment(num_ops=1, magnitude=3), v2.RandomGrayscale(0.1)])


if __name__ == "__main__":
    main(sys.argv[1:], trainer=WithRandAugment)
