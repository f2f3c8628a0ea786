"""Random validation sets, and retrieval scores computed literally from their definitions."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from utils.evaluation.retrieval import Embedded

CPUS = [torch.device("cpu")] * 2


def left_out(queries, query, gallery):
    """[G] the images of the query's identity that share its camera or its sighting."""
    same_view = gallery.cameras == queries.cameras[query]
    if queries.sightings is not None:
        same_view |= gallery.sightings == queries.sightings[query]
    return same_view & (gallery.identities == queries.identities[query])


def literal_retrieval(queries, gallery):
    rows = []
    for query, (feature, identity) in enumerate(zip(queries.features, queries.identities, strict=True)):
        order = (gallery.features @ feature).argsort(descending=True)
        counted = gallery.identities[order][((gallery.identities != -1) & ~left_out(queries, query, gallery))[order]]
        if ranks := [rank for rank, other in enumerate(counted.tolist(), 1) if other == identity]:
            precisions = [i / rank for i, rank in enumerate(ranks, 1)]
            before = [(i - 1) / (rank - 1) if rank > 1 else 1 for i, rank in enumerate(ranks, 1)]
            cmc = [ranks[0] <= k for k in (1, 5, 10)]
            rows.append([*cmc, np.mean(precisions), np.mean(precisions + before), len(ranks) / ranks[-1]])
    return [*np.mean(rows, 0), len(rows), len(queries.features) - len(rows)]


def random_set(count, centers, sightings=0):
    identities = torch.randint(-1, len(centers), (count,))
    found = Embedded(F.normalize(centers[identities] + torch.randn(count, 8)), identities, torch.randint(3, (count,)))
    return found._replace(sightings=torch.randint(sightings, (count,))) if sightings else found


class Largest(TorchDispatchMode):
    """The number of elements in the largest tensor that the block made."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result
