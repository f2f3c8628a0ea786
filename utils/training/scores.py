"""A validation's scores by TensorBoard's tag, with a trainer's own metrics, and the one that makes the best."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from data import Labelled, ValidationSet
from utils.errors import UserError
from utils.evaluation.validation import Result

Scores = dict[str, float | None]
ComputeMetrics = Callable[[Tensor, ValidationSet], Mapping[str, Any]]


class Standing(NamedTuple):
    score: float | None  # None if it is NaN, which is never the best
    scored_on: str  # scores compare only where this is the same


def add_metrics(results: list[Result], compute_metrics: ComputeMetrics, train: Labelled) -> None:
    """It gets copies, and sees a set's columns with the training set's indices, as `compute_loss` does."""
    kinds = {title: train.columns.names.get(title) for title in train.columns}
    for result in results:
        copies = {name: value.copy() for name, value in vars(result.data).items() if isinstance(value, np.ndarray)}
        data = replace(result.data, **copies, columns=result.data.columns.like(kinds).map(np.copy))  # type: ignore[arg-type]
        metrics = compute_metrics(result.features.clone(), data)
        if not isinstance(metrics, Mapping):
            raise UserError(
                f'compute_metrics returns a {type(metrics).__name__}: return a dict, such as {{"name": 0.5}}'
            )
        for name, value in metrics.items():
            if name in result.scores:
                raise UserError(f"compute_metrics returns {name!r}, which is one of our scores: choose another name")
            result.metrics[name] = None if value is None else as_number(value, f"{name!r} of compute_metrics")


def as_number(value: Any, what: str) -> float:
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, int | float):
        raise UserError(f"{what} is not one number: take its mean, or put it into self.histograms")
    return value


def prefixes(results: list[Result]) -> list[str]:
    return ["val" if len(results) == 1 else f"val/{result.name}" for result in results]


def by_tag(results: list[Result]) -> Scores:
    tagged: Scores = {}
    for prefix, result in zip(prefixes(results), results, strict=True):
        scores = {key: value for key, value in result.scores.items() if not key.startswith("queries")}
        tagged |= {f"{prefix}/{key}": value for key, value in (scores | result.metrics).items()}
    return tagged


def standing(results: list[Result], best_by: str | None) -> Standing:
    """`best_by` is a score of the first set, or SET/SCORE. It may have val/ in front, as its tag does."""
    first = results[0]
    if best_by is None:
        return Standing(first.headline, first.checksum)
    choices = {name: (first, name) for name in first.scores | first.metrics}
    choices |= {f"{each.name}/{name}": (each, name) for each in results for name in each.scores | each.metrics}
    result, name = choices.get(best_by) or choices.get(best_by.removeprefix("val/")) or (first, "")
    score = (result.scores | result.metrics).get(name)
    if score is None:
        defined = [tag.removeprefix("val/") for tag, value in by_tag(results).items() if value is not None]
        cause = "is undefined on this validation set" if name else "is no score of this run"
        raise UserError(f"--best_by {best_by} {cause}: choose from {', '.join(defined)}")
    scored_on = result.checksum if name == result.headline_name else f"{result.checksum} by {name}"
    return Standing(score if math.isfinite(score) else None, scored_on)
