"""Scores a validation set by the protocol of its kind."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from data import Labelled, Pairs, ValidationSet, Workers
from models import MovingAverage, Replicas
from utils.config.options import Options
from utils.distributed.cluster import Cluster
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
    checksum: str  # of the set's content: scores compare only where it is the same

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
                features, pixels = embedder.with_checksum(data.images, batch_size)
            except FeaturesOverflow as error:  # the other sets are still read, so that a damaged image shows now
                overflow = error
                continue
            try:
                protocol, scores = score(data, features, embedder.replicas.devices)
            except UserError as error:
                raise UserError(f"validation set {name}: {error}") from None
            mirror = "with mirror images" if embedder.options.flip > 0 else "without mirror images"
            results.append(Result(name, f"{protocol}, {mirror}", scores, data, features, _checksum(data, pixels)))
    if overflow:
        raise overflow
    return results


def validate_during_training(
    replicas: Replicas,
    ema: MovingAverage | None,
    sets: dict[str, ValidationSet],
    options: Options,
    workers: Workers,
    cluster: Cluster,
    step: int,
) -> list[Result]:
    """With the moving average if there is one. Features that overflow cost this validation, and not the run."""
    if not sets:
        return []
    batch_size = max(1, options.batch_size // cluster.count // replicas.micro_batches)
    with ExitStack() as stack:
        if ema:
            average = {key: tensor.clone() for key, tensor in ema.state_dict().items()}
            cluster.nodes.broadcast(list(average.values()))  # BatchNorm's statistics differ from node to node
            stack.enter_context(ema.applied(average))
        try:
            return validate(Embedder(replicas, options, workers, cluster), sets, batch_size)
        except FeaturesOverflow:
            cause = "as in a deep backbone whose BatchNorm statistics are still untrained"
            tqdm.write(f"step {step}: no scores, because the features are NaN or overflow, {cause}")
            return []


def _checksum(data: ValidationSet, pixels: int) -> str:
    answers = [array for array in vars(data).values() if isinstance(array, np.ndarray)]
    return f"{pixels:08x}{zlib.crc32(b''.join(array.tobytes() for array in answers)):08x}"


def score(data: ValidationSet, features: Tensor, devices: Sequence[torch.device]) -> tuple[str, dict[str, Any]]:
    """The protocol's name, and its scores."""
    if isinstance(data, Pairs):
        first, second = features[torch.from_numpy(data.pairs)].unbind(1)
        return "ten-fold verification", verification_scores(first, second, torch.from_numpy(data.same))
    if isinstance(data, Labelled):
        protocol = "each image against all others" + ", across cameras" * _is_across_cameras(data)
    else:
        protocol = "query against gallery, " + ("across cameras" if data.uses_cameras else "cameras ignored")
    with _without_tf32():
        return protocol, retrieval_scores(*queries_and_gallery(data, features), devices)


def queries_and_gallery(data: Any, features: Tensor) -> tuple[Embedded, Embedded]:
    if isinstance(data, Labelled):  # with a camera of its own, an image is no match for itself
        everything = Embedded(features, torch.from_numpy(data.labels), torch.arange(len(features)))
        if _is_across_cameras(data):
            everything = everything._replace(cameras=torch.from_numpy(data.cameras))
        return everything, everything
    everything = Embedded(features, torch.from_numpy(data.identities), torch.from_numpy(data.cameras))
    split = data.num_queries
    return everything.rows(slice(split), features.device), everything.rows(slice(split, None), features.device)


def _is_across_cameras(data: Labelled) -> bool:
    """Only if every image has a camera, and some identity has been seen by two."""
    if not data.across_cameras or data.cameras is None or data.cameras.min() < 0:
        return False
    return len(np.unique(np.stack([data.labels, data.cameras]), axis=1).T) > len(np.unique(data.labels))


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Its three digits would reorder near neighbours."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, False
    try:
        yield
    finally:
        matmul.allow_tf32 = before
