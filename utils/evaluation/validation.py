"""Scores a validation set by the protocol of its kind."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data import Labelled, Pairs, QueryGallery, Templates, ValidationSet, Workers
from data.columns import SIGHTINGS, VIEWS
from data.sets import sightings_in
from models import MovingAverage, Replicas
from utils.devices import tf32
from utils.errors import UserError
from utils.messages import say
from utils.options import Options

from .embedding import Embedder, FeaturesOverflow
from .open_set import open_set_scores
from .retrieval import Curve, Embedded, retrieve
from .verification import ALL_POWERS, roc_of_all_pairs, template_scores, verify

# From queries, a gallery and devices to the `distances` that `retrieve` takes. As text, it says what it does.
Reranking = Callable[[Embedded, Embedded, Sequence[torch.device]], Callable[[Tensor], Tensor]]


@dataclass
class Result:
    name: str
    protocol: str
    scores: dict[str, Any]
    curves: dict[str, Curve]  # "roc" and "cmc", where the protocol has them
    data: ValidationSet
    features: Tensor  # [N, D]
    checksum: str  # of the set's content: scores compare only where it is the same
    metrics: dict[str, float | None] = field(default_factory=dict)  # from a trainer's compute_metrics

    @property
    def headline(self) -> float:
        """The score that decides which checkpoint is the best, unless --best_by names another."""
        return self.scores[self.headline_name]

    @property
    def headline_name(self) -> str:
        return next(key for key in ("accuracy", "map", "tar_at_far_1e-4") if key in self.scores)

    def __str__(self) -> str:
        hidden = ("threshold", "best", "tar", "tpir") if "map" in self.scores else ("threshold", "best")
        scores = {key: value for key, value in self.scores.items() if not key.startswith(hidden)}
        shown = (f"{key} {_text(value)}" for key, value in (scores | self.metrics).items())
        return f"{self.name} ({self.protocol}): {', '.join(shown)}"


def _text(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def validate(embedder: Embedder, sets: dict[str, ValidationSet], rerank: Reranking | None = None) -> list[Result]:
    """The model must be in evaluation mode."""
    results, overflow = [], None
    for name, data in sets.items():
        try:
            features, pixels = embedder.whole_set(data.images, data.columns, unit=not isinstance(data, Templates))
        except FeaturesOverflow as error:  # the other sets are still read, so that a damaged image shows now
            overflow = error
            continue
        with embedder.nodes.together():
            try:
                protocol, scores, curves = score(data, features, embedder.network.devices, rerank)
            except UserError as error:
                raise UserError(f"validation set {name}: {error}") from None
        mirror = "with mirror images" if embedder.mirror else "without mirror images"
        results.append(Result(name, f"{protocol}, {mirror}", scores, curves, data, features, _checksum(data, pixels)))
    if overflow:
        raise overflow
    return results


def validate_during_training(
    replicas: Replicas,
    ema: MovingAverage | None,
    sets: dict[str, ValidationSet],
    options: Options,
    workers: Workers,
    step: int,
) -> list[Result]:
    """With the moving average if there is one. Features that overflow cost this validation, and not the run."""
    if not sets:
        return []
    nodes = replicas.nodes
    batch_size = max(1, options.batch_size // nodes.count // replicas.micro_batches)
    with ema.applied() if ema else nullcontext(), replicas.averaged():
        with nodes.together():
            embedder = Embedder(replicas, options.size, options.mirror, batch_size, workers, nodes)
        try:
            return validate(embedder, sets)
        except FeaturesOverflow:
            cause = "as in a deep backbone whose BatchNorm statistics are still untrained"
            say(f"step {step}: no scores, because the features are NaN or overflow, {cause}")
            return []


def _checksum(data: ValidationSet, pixels: int) -> str:
    answers = [array for array in vars(data).values() if isinstance(array, np.ndarray)]
    titles = VIEWS if isinstance(data, Labelled) else [SIGHTINGS]  # a QueryGallery's cameras are among its arrays
    answers += [data.columns[title] for title in titles if title in data.columns]
    return f"{pixels:08x}{zlib.crc32(b''.join(array.tobytes() for array in answers)):08x}"


def score(
    data: ValidationSet, features: Tensor, devices: Sequence[torch.device], rerank: Reranking | None = None
) -> tuple[str, dict[str, Any], dict[str, Curve]]:
    """The protocol's name, its scores and its curves."""
    if isinstance(data, Pairs):
        first, second = features[torch.from_numpy(data.pairs)].unbind(1)
        scores, roc = verify(first, second, torch.from_numpy(data.same))
        return "ten-fold verification", scores, roc.curves()
    if isinstance(data, Templates):
        scores, roc = template_scores(data, features)
        return "1:1 verification of templates", scores, roc.curves()
    if isinstance(data, Labelled):
        protocol = "each image against all others" + ("" if data.ranking_cameras() is None else ", across cameras")
    else:
        protocol = "query against gallery, " + ("across cameras" if data.uses_cameras else "cameras ignored")
    protocol += ", across sightings" * (SIGHTINGS in data.columns)
    queries, gallery = queries_and_gallery(data, features)
    with tf32(False):  # its three digits would reorder near neighbours
        plain = retrieve(queries, gallery, devices)
        ranked = retrieve(queries, gallery, devices, rerank(queries, gallery, devices)) if rerank else plain
        roc = roc_of_all_pairs(queries, gallery, devices)
    scores = {
        **ranked.scores,
        **roc.at_false_accept_rates(ALL_POWERS),
        **roc.at_best_accuracy(),
        **open_set_scores(plain),
    }
    if rerank:
        protocol += f", {rerank}"
    return protocol, scores, roc.curves() | {"cmc": ranked.cmc}


def queries_and_gallery(data: Labelled | QueryGallery, features: Tensor) -> tuple[Embedded, Embedded]:
    cameras = data.ranking_cameras() if isinstance(data, Labelled) else data.cameras
    cameras = np.arange(len(features)) if cameras is None else cameras  # so that an image is no match for itself
    arrays = data.labels, cameras, sightings_in(data.columns)
    everything = Embedded(features, *(torch.from_numpy(array) for array in arrays if array is not None))
    if isinstance(data, Labelled):
        return everything, everything
    split = data.num_queries
    return everything.rows(slice(split), features.device), everything.rows(slice(split, None), features.device)
