"""A validation's scores by TensorBoard's tag, with a trainer's own metrics, and the one that makes the best."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from data import Labelled, ValidationSet
from utils.errors import UserError
from utils.evaluation.validation import Result

Scores = dict[str, float | None]
ComputeMetrics = Callable[[Tensor, ValidationSet], Mapping[str, Any]]


def add_metrics(results: list[Result], compute_metrics: ComputeMetrics, train: Labelled) -> None:
    """Calls a trainer's `compute_metrics` on a copy of each set, whose columns have the training set's indices."""
    kinds = {title: train.columns.names.get(title) for title in train.columns}
    for result in results:
        copies = {name: value.copy() for name, value in vars(result.data).items() if isinstance(value, np.ndarray)}
        data = replace(result.data, **copies, columns=result.data.columns.like(kinds).map(np.copy))  # type: ignore[arg-type]
        for name, value in compute_metrics(result.features.clone(), data).items():
            if name in result.scores:
                raise UserError(f"compute_metrics returns {name!r}, which is one of our scores: choose another name")
            result.metrics[name] = None if value is None else as_number(value)


def as_number(value: Any) -> float:
    return value.item() if isinstance(value, Tensor | np.ndarray | np.generic) else value + 0


def prefixes(results: list[Result]) -> list[str]:
    return ["val" if len(results) == 1 else f"val/{result.name}" for result in results]


def by_tag(results: list[Result]) -> Scores:
    tagged: Scores = {}
    for prefix, result in zip(prefixes(results), results, strict=True):
        scores = {key: value for key, value in result.scores.items() if not key.startswith("queries")}
        tagged |= {f"{prefix}/{key}": value for key, value in (scores | result.metrics).items()}
    return tagged


def best_by(flag: str | None, results: list[Result]) -> tuple[float | None, str]:
    """The score that --best_by names, or None if it is NaN; and a text that is equal wherever such scores compare."""
    first = results[0]
    if flag is None:
        return first.headline, first.checksum
    choices = {name: (first, name) for name in first.scores | first.metrics}
    choices |= {f"{each.name}/{name}": (each, name) for each in results for name in each.scores | each.metrics}
    result, name = choices.get(flag) or choices.get(flag.removeprefix("val/")) or (first, "")
    score = (result.scores | result.metrics).get(name)
    if score is None:
        defined = [tag.removeprefix("val/") for tag, value in by_tag(results).items() if value is not None]
        cause = "is undefined on this validation set" if name else "is no score of this run"
        raise UserError(f"--best_by {flag} {cause}: choose from {', '.join(defined)}")
    scored_on = result.checksum if name == result.headline_name else f"{result.checksum} by {name}"
    return score if math.isfinite(score) else None, scored_on
