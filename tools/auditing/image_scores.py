"""How well each image fits its label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data import progress

from .features import Features
from .nearest import ClassSearch


@dataclass
class ImageScores:
    """Each is [M], in the order of `Features`."""

    cosine: np.ndarray  # to the centre of the image's label
    nearest: np.ndarray  # the nearest other class
    nearest_cosine: np.ndarray

    def worst_first(self) -> np.ndarray:
        return np.argsort(self.cosine, kind="stable")


def dominant_centers(features: Features, centers: Tensor) -> Tensor:
    """[C, D] from [C, K, D]: the sub-centre that is nearest to most of a class's images.

    The others are there to soak up wrong images, which would therefore look right beside them (Deng et al., 2020).
    """
    if centers.shape[1] == 1:
        return centers[:, 0]
    votes = torch.zeros(centers.shape[:2])
    for _, rows, labels in features.blocks():
        choices = torch.einsum("nd,nkd->nk", rows, centers[labels]).argmax(1)
        votes.index_put_((labels, choices), torch.ones(()), accumulate=True)
    return centers[torch.arange(len(centers)), votes.argmax(1)]


def score_images(features: Features, centers: Tensor, devices: Sequence[torch.device]) -> ImageScores:
    """`centers` is [C, D]."""
    search, count = ClassSearch(centers, devices), len(features.labels)
    scores = ImageScores(np.empty(count, np.float32), np.empty(count, np.int32), np.empty(count, np.float32))
    with progress(desc="comparing with all classes", total=count, unit=" images") as bar:
        for places, rows, labels in features.blocks():
            cosines, classes = search.nearest_others(rows, labels, k=1)
            scores.nearest[places], scores.nearest_cosine[places] = classes[:, 0], cosines[:, 0]
            scores.cosine[places] = torch.linalg.vecdot(rows, centers[labels])
            bar.update(len(rows))
    return scores
