"""Random validation sets, and retrieval scores computed literally from their definitions."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from utils.evaluation.retrieval import Embedded

CPUS = [torch.device("cpu")] * 2


def literal_retrieval(queries, gallery):
    rows = []
    for feature, identity, camera in zip(*queries, strict=True):
        order = (gallery.features @ feature).argsort(descending=True)
        identities, cameras = gallery.identities[order], gallery.cameras[order]
        counted = identities[(identities != -1) & ~((identities == identity) & (cameras == camera))]
        if ranks := [rank for rank, other in enumerate(counted.tolist(), 1) if other == identity]:
            precisions = [i / rank for i, rank in enumerate(ranks, 1)]
            before = [(i - 1) / (rank - 1) if rank > 1 else 1 for i, rank in enumerate(ranks, 1)]
            cmc = [ranks[0] <= k for k in (1, 5, 10)]
            rows.append([*cmc, np.mean(precisions), np.mean(precisions + before), len(ranks) / ranks[-1]])
    return [*np.mean(rows, 0), len(rows), len(queries.features) - len(rows)]


def random_set(count, centers):
    identities = torch.randint(-1, len(centers), (count,))
    return Embedded(F.normalize(centers[identities] + torch.randn(count, 8)), identities, torch.randint(3, (count,)))


class Largest(TorchDispatchMode):
    """The number of elements in the largest tensor that the block made."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result
