"""The batch-hard triplet loss (Hermans et al., 2017, https://arxiv.org/abs/1703.07737)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def batch_hard_triplet(features: Tensor, labels: Tensor, margin: float) -> Tensor:  # [B, D], [B]
    """Each sample's farthest positive should be nearer than its nearest negative. A margin of 0 is the soft margin."""
    with torch.autocast(features.device.type, enabled=False):
        features = features - features.detach().mean(0)  # no distance changes, and the product loses fewer digits
        squares = features.square().sum(1)
        squared_distances = torch.addmm(squares[:, None] + squares, features, features.T, alpha=-2)  # [B, B]
        distances = squared_distances.clamp(min=1e-12).sqrt()
        same = labels[:, None] == labels
        hardest_positive = (distances * same).amax(1)
        hardest_negative = distances.masked_fill(same, torch.inf).amin(1)
        excess = hardest_positive - hardest_negative
        return ((excess + margin).relu() if margin else F.softplus(excess)).mean()
