"""The 1:1 protocol of IJB-B and IJB-C."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import Templates

from .verification import ALL_POWERS, Roc, Scores

_ROWS = 1024  # templates, or images, at a time


def template_scores(data: Templates, features: Tensor) -> tuple[Scores, Roc]:
    """`features` [N, D] are not normalised, since their length weighs an image's quality."""
    roc = Roc.of_pairs(pair_cosines(template_features(data, features), data.pairs), data.same)
    return roc.at_false_accept_rates(ALL_POWERS, nearest=True) | roc.at_best_accuracy(), roc


def template_features(data: Templates, features: Tensor) -> Tensor:  # -> [T, D]
    """Each media counts once: its images are averaged, and a template is the sum of those means."""
    media = np.unique(data.media, return_inverse=True)[1]
    _, group, sizes = np.unique(data.templates * (media.max() + 1) + media, return_inverse=True, return_counts=True)
    weights, templates = torch.from_numpy(data.weights / sizes[group]), torch.from_numpy(data.templates)
    sums = torch.zeros(int(templates.max()) + 1, features.shape[1], dtype=torch.float64)
    for rows, weight, template in zip(*(each.split(_ROWS) for each in (features, weights, templates)), strict=True):
        sums.index_add_(0, template, rows * weight[:, None])
    return F.normalize(sums).float()


def pair_cosines(templates: Tensor, pairs: np.ndarray) -> np.ndarray:  # -> [P]
    """Picked from blocks of one matrix product, which is far quicker than gathering two rows for each pair."""
    cosines, block_of = np.empty(len(pairs), np.float32), pairs[:, 0] // _ROWS
    for block in range(block_of.max() + 1):
        if len(chosen := np.flatnonzero(block_of == block)):
            products = (templates[block * _ROWS : (block + 1) * _ROWS] @ templates.T).numpy()
            cosines[chosen] = products[pairs[chosen, 0] % _ROWS, pairs[chosen, 1]]
    return cosines
