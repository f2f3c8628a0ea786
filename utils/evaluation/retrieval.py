"""CMC, mAP and mINP of queries against a gallery, in bounded memory and without sorting the gallery.

Only the ranks of a query's matches matter. A match's rank is one more than the number of images
ahead of it, and those are counted block by block. A tie counts against the match.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heads.links import move
from models.on_cpu import matrix_product
from utils.errors import UserError

BLOCK = 2**21  # similarities held at a time
_QUERIES_AT_ONCE = 512


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Embedded(NamedTuple):
    features: Tensor  # [N, D] of unit length
    identities: Tensor  # [N]; -1 is junk
    cameras: Tensor  # [N]
    sightings: Tensor | None = None  # [N]

    def rows(self, index: Tensor | slice, device: torch.device) -> "Embedded":
        return Embedded(*(move(field[index], device) for field in self if field is not None))

    def in_another_view(self, others: "Embedded") -> Tensor:
        """[N, M] whether two images differ in their camera and their sighting. Only then does a match count."""
        apart = self.cameras[:, None] != others.cameras
        return apart if self.sightings is None else apart & (self.sightings[:, None] != others.sightings)


class Retrieved(NamedTuple):
    scores: dict[str, float]
    cmc: Curve
    # Each query's best similarity, or -inf, in no order and without junk. These are cosines, unless re-ranked.
    nearest_match: Tensor
    nearest_other: Tensor  # of any other identity


def retrieve(
    queries: Embedded,
    gallery: Embedded,
    devices: Sequence[torch.device],
    distances: Callable[[Tensor], Tensor] | None = None,
) -> Retrieved:
    """Scores the queries. Gallery images with a query's identity and its camera or sighting don't count.

    `distances` maps indices of queries to [q, G] on the host, to rank by those and not by the cosines.
    """
    at_once = max(1, min(_QUERIES_AT_ONCE, 8 * BLOCK // len(gallery.features))) if distances else _QUERIES_AT_ONCE
    blocks = zip(_query_blocks(queries, gallery, at_once), cycle(devices))
    # Each device takes a block in turn, and no result is fetched until all are under way.
    results = [
        _score_block(queries.rows(block, device), gallery, same_identity, distances(block) if distances else None)
        for (block, same_identity), device in blocks
    ]
    scores = torch.cat([torch.zeros(0, 6), *(move(result, torch.device("cpu")) for result in results)]).double()
    nearest_match, nearest_other = -scores[:, 4:].T
    scores = scores[scores[:, 0].isfinite(), :4]
    if not len(scores):
        cause = "an identity needs a second image, from another camera and sighting if there are any"
        raise UserError(f"no query has a match: {cause}")
    first_rank, *means = scores.T
    cmc = {f"rank{k}": float((first_rank <= k).double().mean()) for k in (1, 5, 10)}
    averages = {
        name: float(values.mean()) for name, values in zip(("map", "map_trapezoid", "minp"), means, strict=True)
    }
    counts = {"queries": len(scores), "queries_without_match": len(queries.features) - len(scores)}
    ranks = torch.arange(1, 51)
    curve = Curve(ranks.numpy(), (first_rank <= ranks[:, None]).double().mean(1).numpy())
    return Retrieved(cmc | averages | counts, curve, nearest_match, nearest_other)


def _query_blocks(queries: Embedded, gallery: Embedded, at_once: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Indices of some queries, and of all the gallery images that share an identity with one of them."""
    order = queries.identities.argsort(stable=True)
    waiting = list(order[queries.identities[order] >= 0].split(at_once))
    while waiting:
        block = waiting.pop()
        same_identity = torch.isin(gallery.identities, queries.identities[block]).nonzero()[:, 0]
        if len(block) > 1 and len(block) * len(same_identity) > BLOCK:
            waiting += block.chunk(2)
        elif len(block):
            yield block, same_identity


def _score_block(queries: Embedded, gallery: Embedded, same_identity: Tensor, given: Tensor | None) -> Tensor:
    """Six numbers for each query [q, 6].

    They are the first match's rank (infinite if there is none), AP, trapezoid AP, INP, and the distances to the first
    match and to the nearest wrong image.
    """
    device, step = queries.features.device, BLOCK // max(queries.features.shape)

    def distances_to(index: Tensor | slice) -> tuple[Embedded, Tensor]:
        part = gallery.rows(index, device)
        if given is None:
            return part, matrix_product(queries.features, part.features).neg_()
        return part, move(given[:, index].contiguous(), device)

    nowhere = torch.full([len(queries.features)], torch.inf, device=device)
    candidates = [nowhere[:, None]]  # so that there is a column even if no query has a match
    for part, to_part in map(distances_to, same_identity.split(step)):
        is_match = (queries.identities[:, None] == part.identities) & queries.in_another_view(part)
        candidates.append(torch.where(is_match, to_part, torch.inf))
    most_matches = max(gallery.identities[same_identity].unique(return_counts=True)[1].tolist(), default=1)
    distances = torch.cat(candidates, 1).topk(most_matches, largest=False).values  # [q, M], nearest first

    ahead = torch.zeros(len(distances), most_matches + 1, dtype=torch.long, device=device)
    nearest_wrong = nowhere
    for start in range(0, len(gallery.features), step):
        part, to_part = distances_to(slice(start, start + step))
        is_wrong = (queries.identities[:, None] != part.identities) & (part.identities >= 0)
        first_match_behind = torch.searchsorted(distances, to_part)
        ahead.scatter_add_(1, first_match_behind, is_wrong.long())
        nearest_wrong = nearest_wrong.minimum(torch.where(is_wrong, to_part, torch.inf).amin(1))

    hits = torch.arange(1, most_matches + 1, device=device)
    ranks, exists = (ahead[:, :-1].cumsum(1) + hits).double(), distances.isfinite()  # [q, M]
    precision, precision_before = hits / ranks, torch.where(ranks > 1, (hits - 1) / (ranks - 1), 1)
    matches = exists.sum(1)
    first_rank = torch.where(matches > 0, ranks[:, 0], torch.inf)
    average, trapezoid = (
        (terms * exists).sum(1) / matches for terms in (precision, (precision + precision_before) / 2)
    )
    return torch.stack(
        [first_rank, average, trapezoid, matches / (ranks * exists).amax(1), distances[:, 0], nearest_wrong], 1
    )
