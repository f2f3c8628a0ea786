"""A sampler whose batches have equally many images from each camera. It resumes exactly, like any other.

python -m examples.camera_sampler --gpus 0,1,2,3 --data_path Market-1501
"""

import sys
from collections.abc import Iterator

import numpy as np

from train import Trainer, main


class CameraBalanced:
    def __init__(self, cameras: np.ndarray, batch_size: int) -> None:  # cameras [N]
        self.images_by_camera = [np.flatnonzero(cameras == camera) for camera in np.unique(cameras)]
        self.batch_size, self.batches = batch_size, len(cameras) // batch_size

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:  # once an epoch, with the global generators seeded
        for _ in range(self.batches):
            turns = np.resize(np.random.permutation(len(self.images_by_camera)), self.batch_size)
            yield [int(np.random.choice(self.images_by_camera[camera])) for camera in turns]


class WithBalancedCameras(Trainer):
    def build_sampler(self) -> CameraBalanced:
        return CameraBalanced(self.datasets.train.columns["cameras"], self.options.batch_size)


if __name__ == "__main__":
    main(sys.argv[1:], trainer=WithBalancedCameras)
