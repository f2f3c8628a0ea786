"""Scores a validation set by the protocol of its kind."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from data import Labelled, Pairs, ValidationSet
from utils.errors import UserError

from .embedding import Embedder, FeaturesOverflow
from .retrieval import Embedded, retrieval_scores
from .verification import verification_scores


@dataclass
class Result:
    name: str
    protocol: str
    scores: dict[str, Any]
    data: ValidationSet
    features: Tensor  # [N, D]

    @property
    def headline(self) -> float:
        """The score that decides which checkpoint is the best."""
        return self.scores["accuracy" if isinstance(self.data, Pairs) else "map"]

    def __str__(self) -> str:
        def text(value: float | None) -> str:
            return "undefined" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)

        return f"{self.name} ({self.protocol}): " + ", ".join(
            f"{key} {text(value)}" for key, value in self.scores.items()
        )


def validate(embedder: Embedder, sets: dict[str, ValidationSet], batch_size: int) -> list[Result]:
    results, overflow = [], None
    with embedder.replicas.averaged():
        for name, data in sets.items():
            try:
                features = embedder(data.images, batch_size)
            except FeaturesOverflow as error:  # the other sets are still read, so that a damaged image shows now
                overflow = error
                continue
            try:
                protocol, scores = score(data, features, embedder.replicas.devices)
            except UserError as error:
                raise UserError(f"validation set {name}: {error}") from None
            mirror = "with mirror images" if embedder.options.flip > 0 else "without mirror images"
            results.append(Result(name, f"{protocol}, {mirror}", scores, data, features))
    if overflow:
        raise overflow
    return results


def score(data: ValidationSet, features: Tensor, devices: Sequence[torch.device]) -> tuple[str, dict[str, Any]]:
    """The protocol's name, and its scores."""
    if isinstance(data, Pairs):
        first, second = features[torch.from_numpy(data.pairs)].unbind(1)
        return "ten-fold verification", verification_scores(first, second, torch.from_numpy(data.same))
    if isinstance(data, Labelled):
        protocol = "each image against all others"
    else:
        protocol = "query against gallery, " + ("across cameras" if data.uses_cameras else "cameras ignored")
    with _without_tf32():
        return protocol, retrieval_scores(*queries_and_gallery(data, features), devices)


def queries_and_gallery(data: Any, features: Tensor) -> tuple[Embedded, Embedded]:
    if isinstance(data, Labelled):  # with a camera of its own, an image is no match for itself
        everything = Embedded(features, torch.from_numpy(data.labels), torch.arange(len(features)))
        return everything, everything
    everything = Embedded(features, torch.from_numpy(data.identities), torch.from_numpy(data.cameras))
    split = data.num_queries
    return everything.rows(slice(split), features.device), everything.rows(slice(split, None), features.device)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Its three digits would reorder near neighbours."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, False
    try:
        yield
    finally:
        matmul.allow_tf32 = before
